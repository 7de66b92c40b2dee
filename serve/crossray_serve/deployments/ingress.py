"""The ingress deployment: it runs the HTTP application and keeps its router on the published routing state."""

import asyncio
import sys

from fastapi import FastAPI
from prometheus_client.metrics_core import Metric
from ray import serve

from crossray.logs import log_error, log_suppressed
from crossray_cluster.ray_compat import configure_replica
from crossray_serve.api.app import create_app
from crossray_serve.api.middleware import AccessPolicy
from crossray_serve.deployments.serve_status import list_release_applications
from crossray_serve.errors import RoutingStateError
from crossray_serve.metrics import MergedCollector, Metrics
from crossray_serve.routing.router import READY_TIMEOUT_SECONDS, ReleaseRouter
from crossray_serve.routing.routing_state import INGRESS_NAME, RoutingState
from crossray_serve.routing.state_store import RoutingStateStore
from crossray_serve.settings import ServingSettings

_POLL_SECONDS = 1
_MAX_INTEGER_DIGITS = 640  # Python's minimum; parsing an integer takes time quadratic in its length


class Ingress:
    """A replica that validates each request and passes it to the encoders of one release.

    `controller` is the controller deployment of a deployed service. The ingress never calls it, but Ray Serve starts
    only those deployments that are bound as arguments.
    """

    async def __init__(  # type: ignore[misc]
        self, service_name: str, policy: AccessPolicy, settings: ServingSettings, controller: object = None
    ) -> None:
        configure_replica()
        sys.set_int_max_str_digits(_MAX_INTEGER_DIGITS)
        self._service_name = service_name
        self._policy = policy
        self._is_deployed = controller is not None
        self._metrics = Metrics()
        self._router = ReleaseRouter(self._metrics, settings.queue_seconds)
        self._store = RoutingStateStore(service_name)
        while not await self._load_initial_state():
            await asyncio.sleep(_POLL_SECONDS)
        self._polling_task = asyncio.create_task(self._poll_state())

    async def _load_initial_state(self) -> bool:
        """Apply the stored routing state, and return whether this replica may start taking requests.

        It may not if the state is unreadable, or if a deployed service has encoders but no state. Both happen when
        Crossray is upgraded, where the previous version's ingress replicas can still route requests and this one
        cannot. Ray Serve keeps those replicas until this one's constructor returns.
        """
        try:
            state = await asyncio.to_thread(self._store.read_state)
            await self._router.apply_state(state)
        except Exception as error:
            log_error("Cannot apply the routing state", error)
            return not isinstance(error, RoutingStateError)
        if state.deployment or not self._is_deployed:
            return True
        with log_suppressed("Cannot list the service's applications", Exception):
            return not await asyncio.to_thread(list_release_applications, self._service_name)
        return False

    async def _poll_state(self) -> None:
        """Call `_synchronize_state` every second, for as long as the replica runs."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with log_suppressed("Cannot apply the routing state", Exception):
                await self._synchronize_state()

    async def _synchronize_state(self) -> None:
        """Apply the stored routing state. If the store has lost it, write this replica's copy back instead.

        The controller also restores the state, but it may have died with the store, and its successor needs the state.
        """
        stored_state = await asyncio.to_thread(self._store.read_state)
        if self._router.state.deployment and not stored_state.deployment:
            await asyncio.to_thread(self._store.write_state, self._router.state)
        else:
            await self._router.apply_state(stored_state)

    async def apply_state(self, serialized_state: bytes) -> None:
        """Switch to a routing state, and wait until no request uses an earlier release. The controller calls this."""
        await self._router.apply_state(RoutingState.from_json(serialized_state))

    async def collect_metrics(self) -> list[Metric]:
        """Return this replica's metrics, labeled with its id, to the replica that is answering `/metrics`."""
        return self._metrics.collect_with_label(serve.get_replica_context().replica_id.unique_id)

    async def _gather_metrics(self) -> MergedCollector:
        """Return the metrics of all ingress replicas that respond in time."""
        handle = await asyncio.to_thread(serve.get_deployment_handle, INGRESS_NAME, self._service_name)
        responses = handle.broadcast("collect_metrics")
        results = await responses.results_async(timeout_s=READY_TIMEOUT_SECONDS, return_exceptions=True)
        return MergedCollector([result for result in results if isinstance(result, list)])

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Return the HTTP application. Ray Serve calls this after the constructor."""
        gather_metrics = self._gather_metrics if self._is_deployed else None
        return create_app(self._router, self._metrics, self._policy, gather_metrics)
