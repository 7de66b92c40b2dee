"""The controller as a Ray Serve deployment, for a service that runs without a client."""

import asyncio
import logging
import threading
import time
from typing import NamedTuple

from crossray.release.release import Release
from crossray.workspace import Workspace
from crossray_cluster.ray_compat import configure_replica
from crossray_serve.controller.rollout import RolloutController
from crossray_serve.controller.watcher import RegistryWatcher, read_registry_metadata, summarize_error
from crossray_serve.settings import ServingSettings

# The deployment's name since version 0.1.0. Under one name, Ray Serve stops the old controller before it starts the
# new one, so that an upgrade never runs two.
CONTROLLER_NAME = "Keeper"
_CHAMPION_POLL_SECONDS = 10

_replica_logger = logging.getLogger("ray.serve")  # writes to the replica's log file, from the level WARNING


class ControllerStatus(NamedTuple):
    """Whether the active release runs with the controller's settings and code, and the watcher's current error."""

    has_current_config: bool
    error: str | None


class ControllerDeployment:
    """A replica that keeps a service on the champion of `model_name`. If it dies, the next reuses its encoders."""

    async def __init__(  # type: ignore[misc]
        self, workspace: Workspace, model_name: str, settings: ServingSettings
    ) -> None:
        configure_replica()
        self._controller = RolloutController(model_name, settings, use_gpus=True)
        await asyncio.to_thread(self._start_watching, workspace, model_name)

    def _start_watching(self, workspace: Workspace, model_name: str) -> None:
        """Start serving the champion of the registered model `model_name`, and follow it in a background thread.

        Encoders that an earlier controller left running are reused. Otherwise, this blocks until a champion is loaded.
        """
        if not self._controller.attach_to_running_service():
            release = _wait_for_champion(workspace, model_name)
            self._controller.start_service(release, read_registry_metadata(workspace, release.version, model_name))
        watcher = RegistryWatcher(self._controller, workspace, model_name, _replica_logger.warning)
        self._watcher_thread = threading.Thread(target=watcher.watch_until_stopped, daemon=True)
        self._watcher_thread.start()

    async def get_status(self) -> ControllerStatus:
        """Return the status that `crossray deploy` waits on."""
        return ControllerStatus(self._controller.has_current_config, self._controller.state.error)

    def check_health(self) -> None:
        """Raise if the watcher's thread has ended, so that Ray Serve replaces this replica."""
        assert self._watcher_thread.is_alive(), "The registry watcher has stopped."

    def __del__(self) -> None:
        """Stop the controller's and the watcher's threads. Ray Serve calls this when it stops the replica."""
        self._controller.stop_event.set()


def _wait_for_champion(workspace: Workspace, model_name: str) -> Release:
    """Return the champion release of `model_name`, and wait indefinitely until there is one.

    A Serve config may be applied together with MLflow and the first job, and Ray Serve never retries a failed start.
    """
    while True:
        try:
            return Release.from_reference(workspace, model_name)
        except Exception as error:
            _replica_logger.warning("Waiting for a champion of %s: %s", model_name, summarize_error(error))
            time.sleep(_CHAMPION_POLL_SECONDS)
