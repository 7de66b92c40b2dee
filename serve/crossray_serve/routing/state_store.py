"""A named actor that holds a service's routing state, for ingress replicas and controllers that start later."""

from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from crossray_cluster.ray_compat import HEAD_NODE_RESOURCE
from crossray_serve.errors import RoutingStateError
from crossray_serve.routing.routing_state import RoutingState

_NAMESPACE = "crossray"
_TIMEOUT_SECONDS = 5
_MAX_WRITE_TIMEOUTS = 12  # enough that an actor which starts slowly on an overloaded node is not taken for hung


@ray.remote
class _RoutingStateActor:
    """Holds the serialized state with the highest sequence number.

    The actor outlives `crossray deploy` of a newer Crossray, so its methods must stay compatible. It uses no name from
    this package, so that its process imports nothing but Ray.
    """

    def __init__(self) -> None:
        self._sequence_number = -1
        self._data: bytes | None = None

    def write_state(self, sequence_number: int, data: bytes) -> None:
        """Store `data`, unless a state with the same or a higher `sequence_number` is stored."""
        if sequence_number > self._sequence_number:
            self._sequence_number, self._data = sequence_number, data

    def read_state(self) -> bytes | None:
        """Return the stored data, or None if nothing was written since the actor started."""
        return self._data


class RoutingStateStore:
    """Reads and writes the routing state of the service `service_name`.

    The actor is detached and runs on the head node, so it survives the loss of any client, replica or worker node.
    If it dies or hangs, it is restarted empty, and the controller or any ingress replica writes the state back.
    """

    def __init__(self, service_name: str) -> None:
        self._actor_name = f"routing-state/{service_name}"
        self._actor: Any = None
        self._write_timeout_count = 0  # consecutive

    def start_actor(self) -> Any:
        """Return the actor, and create it if it does not exist. Does not wait for its process to start."""
        if actor := self._actor:
            return actor
        self._actor = actor = _RoutingStateActor.options(  # type: ignore[attr-defined]
            name=self._actor_name,
            namespace=_NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            resources={HEAD_NODE_RESOURCE: 0.001},
            max_restarts=-1,
            max_task_retries=-1,
        ).remote()
        return actor

    def write_state(self, state: RoutingState) -> None:
        """Store `state`, unless a later one is stored. Raises `RoutingStateError` if the actor does not respond.

        After `_MAX_WRITE_TIMEOUTS` timeouts in a row, this also restarts the actor.
        """
        actor = self.start_actor()
        try:
            self._get_result(actor.write_state.remote(state.sequence_number, state.to_json()))
        except RoutingStateError as error:
            if isinstance(error.__cause__, GetTimeoutError):
                self._write_timeout_count += 1
            if self._write_timeout_count >= _MAX_WRITE_TIMEOUTS:
                self._write_timeout_count = 0
                ray.kill(actor, no_restart=False)
            raise
        self._write_timeout_count = 0

    def read_state(self) -> RoutingState:
        """Return the stored state, or the default state if there is none.

        Raises `RoutingStateError` if the actor does not respond or the state cannot be parsed.
        """
        actor = self._find_actor()
        data = self._get_result(actor.read_state.remote()) if actor else None
        return RoutingState() if data is None else RoutingState.from_json(data)

    def delete_state(self) -> None:
        """Kill the actor, if it exists."""
        if actor := self._find_actor():
            ray.kill(actor)
        self._actor = None

    def _find_actor(self) -> Any:
        """Return the actor, or None if it does not exist."""
        try:
            self._actor = actor = self._actor or ray.get_actor(self._actor_name, _NAMESPACE)
        except ValueError:  # no actor has this name
            return None
        return actor

    def _get_result(self, reference: Any) -> Any:
        """Return the result of the actor call `reference`. Raises `RoutingStateError` on a failure or a timeout."""
        try:
            return ray.get(reference, timeout=_TIMEOUT_SECONDS)
        except RayError as error:
            self._actor = None  # the next call looks it up again, in case another actor now has the name
            raise RoutingStateError(f"The actor {self._actor_name} did not respond: {error}") from error
