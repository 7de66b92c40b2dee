"""Blue-green rollouts: a release is loaded next to the active one, and then every ingress replica switches to it."""

import threading
import time
from dataclasses import replace
from typing import Any

from ray import serve

from crossray.logs import log_suppressed
from crossray.modality import Modality
from crossray.release.release import Release
from crossray.retries import retry_until_timeout
from crossray.storage import require_shared_lock
from crossray_cluster.ray_compat import delete_application_in_background, get_threadsafe_handle
from crossray_cluster.resources import get_cluster_resources
from crossray_serve.controller.applications import build_run_targets
from crossray_serve.deployments.serve_status import (
    count_running_replicas,
    get_application_statuses,
    list_release_applications,
    serve_config_lock,
    wait_for_applications,
    wait_for_ingress,
)
from crossray_serve.errors import RoutingStateError
from crossray_serve.routing.router import DRAIN_TIMEOUT_SECONDS, WARMUP_TIMEOUT_SECONDS
from crossray_serve.routing.routing_state import (
    ENCODER_NAMES,
    INGRESS_NAME,
    RegistryMetadata,
    ReleaseDeployment,
    RoutingState,
    compute_config_hash,
)
from crossray_serve.routing.state_store import RoutingStateStore
from crossray_serve.settings import ServingSettings

_SWITCH_TIMEOUT_SECONDS = 2 * WARMUP_TIMEOUT_SECONDS + DRAIN_TIMEOUT_SECONDS
_INGRESS_ROLLOUT_TIMEOUT_SECONDS = 300
_REFRESH_SECONDS = 2
_STOP_TIMEOUT_SECONDS = 15
_STATE_RECOVERY_SECONDS = 10
_STATE_RECOVERY_POLL_SECONDS = 0.5


class RolloutController:
    """Starts and deletes the applications of the service `service_name`, and is the only writer of its routing state.

    Setting `stop_event` ends its background thread and its writes. `stop_refreshing` also waits for that thread.
    """

    def __init__(self, service_name: str, settings: ServingSettings, use_gpus: bool) -> None:
        self.service_name = service_name
        self.state = RoutingState()
        self.stop_event = threading.Event()
        self._settings = settings
        self._use_gpus = use_gpus and settings.gpus_per_replica > 0
        self._state_lock = threading.Lock()
        self._store = RoutingStateStore(service_name)
        self._is_publishing = True
        self._refresh_thread: threading.Thread | None = None
        # Applications that an earlier controller left. An ingress may still route to them until the next switch.
        self._inherited_applications: set[str] = set()

    @property
    def url(self) -> str:
        """The service's base URL."""
        host = self._settings.host
        return f"http://{f'[{host}]' if ':' in host else host}:{self._settings.port}"

    @property
    def release(self) -> Release:
        """The active release. There is one once `start_service` or `attach_to_running_service` has succeeded."""
        assert self.state.deployment
        return self.state.deployment.release

    @property
    def has_current_config(self) -> bool:
        """Whether the active release runs with this controller's settings and code. After a redeploy, it may not."""
        deployment = self.state.deployment
        return deployment is not None and deployment.config_hash == compute_config_hash(self._settings)

    def start_service(self, release: Release, metadata: RegistryMetadata, defer_publishing: bool = False) -> None:
        """Roll out the first release. Encoders that are already running are deleted only after the switch.

        With `defer_publishing`, the state store's process starts only after the rollout, which shortens the start on a
        small machine. The ingress then gets its first state from the switch, so it must not wait for a stored one.
        """
        self._is_publishing = not defer_publishing
        if self._is_publishing:
            self._store.start_actor()  # now, so that its process starts while the encoders load
        self._inherited_applications = list_release_applications(self.service_name)
        self._start_refresh_thread()
        try:
            self.roll_out_release(release, metadata)
        finally:
            self._is_publishing = True

    def attach_to_running_service(self) -> bool:
        """Become the controller of the encoders that an earlier controller left running, without reloading them.

        Returns True on success. Returns False, and changes nothing, if the stored routing state is missing or
        unreadable, or names an application that no longer exists. The caller must then call `start_service`.
        """
        stored_state = self._read_stored_state()
        deployment = stored_state.deployment
        existing = {name for name, status in get_application_statuses().items() if status.status != "DELETING"}
        if not (deployment and existing.issuperset(deployment.applications)):
            return False
        require_shared_lock(deployment.release.snapshot.directory)
        self.state = stored_state
        self.update_state(error=None)
        self._start_refresh_thread()
        self._inherited_applications = list_release_applications(self.service_name) - set(deployment.applications)
        if self._inherited_applications:  # the earlier controller died during a rollout
            self._switch_ingresses()
        self._delete_unused_applications()
        return True

    def roll_out_release(self, release: Release, metadata: RegistryMetadata) -> None:
        """Load `release`, switch all ingress replicas to it, and delete the previous release's applications.

        If that fails, the previous release stays active and the error is raised.
        """
        previous_state = self.state
        deployment = ReleaseDeployment.from_release(release, self._settings)
        try:
            self._start_applications(deployment)
            self.update_state(deployment=deployment, metadata=metadata, data_timestamp=release.snapshot.manifest.as_of)
            self._switch_ingresses()
        except Exception:
            # A first release stays published: there is none to return to, and some ingresses may have switched.
            if previous_state.deployment:
                self._restore_release(previous_state)
            raise
        finally:
            self._delete_unused_applications()

    def update_state(self, **changes: Any) -> None:
        """Set the fields `changes` of the routing state, and publish it. Every ingress reads it within a second."""
        with self._state_lock:
            state = replace(self.state, **changes)
            if state == self.state or self.stop_event.is_set():
                return
            # The number follows the clock, so that it also exceeds that of a state which could not be read.
            self.state = replace(state, sequence_number=max(state.sequence_number + 1, time.time_ns() // 1000))
            self._publish_state()

    def stop_refreshing(self) -> None:
        """Set `stop_event` and wait for the background thread to end.

        Call this before Ray shuts down: a later call of `serve.status` would start a new Ray with default settings.
        """
        self.stop_event.set()
        if self._refresh_thread:
            self._refresh_thread.join(_STOP_TIMEOUT_SECONDS)

    def _read_stored_state(self) -> RoutingState:
        """Return the routing state that an earlier controller stored, or the default state if none can be read.

        While encoders are running, this retries briefly, since an ingress writes its copy back to a restarted store.
        """
        deadline = time.monotonic() + _STATE_RECOVERY_SECONDS
        while True:
            with log_suppressed("Cannot read the previous controller's routing state", RoutingStateError):
                state = self._store.read_state()
                if state.deployment:
                    return state
            if time.monotonic() >= deadline or not list_release_applications(self.service_name):
                return RoutingState()
            time.sleep(_STATE_RECOVERY_POLL_SECONDS)

    def _publish_state(self) -> None:
        """Write the routing state to the store. A failure is only logged, since the refresh thread writes again."""
        if not self._is_publishing:
            return
        with log_suppressed("Cannot publish the routing state; retrying", RoutingStateError):
            self._store.write_state(self.state)

    def _start_applications(self, deployment: ReleaseDeployment) -> None:
        """Validate the release of `deployment`, start its applications, and wait until they are running."""
        release = deployment.release
        require_shared_lock(release.snapshot.directory)
        release.validate_snapshot()
        resources = get_cluster_resources(self._use_gpus and not release.engine.graphs)
        with serve_config_lock:
            targets = build_run_targets(deployment, self._settings, resources, self._count_replicas())
            serve.run_many(targets, wait_for_applications_running=False)
        wait_for_applications(deployment.applications)

    def _restore_release(self, previous_state: RoutingState) -> None:
        """Make the release of `previous_state` active again after a failed rollout, and count the failure."""
        self.update_state(
            deployment=previous_state.deployment,
            metadata=previous_state.metadata,
            data_timestamp=previous_state.data_timestamp,
            load_failure_count=previous_state.load_failure_count + 1,
        )
        with log_suppressed("An ingress did not respond, and will read the published routing state", Exception):
            self._broadcast_state()

    def _switch_ingresses(self) -> None:
        """Switch every ingress replica to the current state.

        After an upgrade of Crossray, the old version's replicas reject the state, so this retries until Ray Serve has
        replaced them.
        """
        wait_for_ingress(self.service_name)
        timeout = _INGRESS_ROLLOUT_TIMEOUT_SECONDS if self._inherited_applications else 0
        retry_until_timeout(self._broadcast_state, lambda _: True, timeout, "Waiting for every ingress to switch")
        self._inherited_applications = set()

    def _broadcast_state(self) -> None:
        """Send the state to every ingress replica, and wait until each has finished its requests to older releases."""
        handle = get_threadsafe_handle(INGRESS_NAME, self.service_name)
        handle.broadcast("apply_state", self.state.to_json()).results(timeout_s=_SWITCH_TIMEOUT_SECONDS)

    def _count_replicas(self) -> dict[Modality, int]:
        """Return the number of running replicas of each encoder of the active release."""
        deployment = self.state.deployment
        if not deployment:
            return {}
        statuses = get_application_statuses()
        return {
            modality: count_running_replicas(statuses[name], ENCODER_NAMES[modality])
            for modality, name in deployment.encoder_applications.items()
            if name in statuses
        }

    def _start_refresh_thread(self) -> None:
        """Run `_refresh_until_stopped` in a background thread."""
        self._refresh_thread = threading.Thread(target=self._refresh_until_stopped, daemon=True)
        self._refresh_thread.start()

    def _refresh_until_stopped(self) -> None:
        """Keep the replica counts current, and republish the state in case the store lost it or a write failed."""
        while not self.stop_event.wait(_REFRESH_SECONDS):
            with log_suppressed("Cannot refresh the routing state", Exception):
                if self.state.deployment:
                    self._publish_state()
                    self.update_state(replica_counts=self._count_replicas())

    def _delete_unused_applications(self) -> None:
        """Start deleting this service's encoders and shards, except the active and the inherited ones."""
        active = set(self.state.deployment.applications) if self.state.deployment else set()
        for name in list_release_applications(self.service_name) - active - self._inherited_applications:
            delete_application_in_background(name)
