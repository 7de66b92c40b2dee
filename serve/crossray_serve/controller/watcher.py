"""Keeps a service on the release that its reference currently names. No other part of a service reads the registry."""

import logging
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from crossray.logs import log_suppressed
from crossray.registry import versions
from crossray.registry.references import ResolvedVersion, resolve_version
from crossray.release.history import list_promotions
from crossray.release.release import Release
from crossray.workspace import Workspace
from crossray_serve.controller.rollout import RolloutController
from crossray_serve.routing.routing_state import RegistryMetadata

LOAD_ERROR_PREFIX = "Cannot load"  # starts the error of a release that failed to load, unlike that of an outage
_POLL_SECONDS = 2
_METADATA_REFRESH_SECONDS = 30
_MAX_HISTORY_LENGTH = 10
_INITIAL_BACKOFF_SECONDS = 30
_MAX_BACKOFF_SECONDS = 900
_PATH_PATTERN = re.compile(r"\S*/\S*/\S*")

logger = logging.getLogger(__name__)


def read_registry_metadata(workspace: Workspace, version: ResolvedVersion, reference: str) -> RegistryMetadata:
    """Return the aliases, recall and promotion history of `version`, for a service that follows `reference`.

    Clients see the history, so it omits each decision's user and its reason, which may contain a path.
    """
    tags = versions.get_version(workspace, version.name, version.number).tags
    recall_tags = {"validation": versions.VALIDATION_RECALL_TAG, "test": versions.TEST_RECALL_TAG}
    all_aliases = versions.get_aliases(workspace, version.name)
    aliases = {alias for alias, number in all_aliases.items() if number == version.number}
    if "/" not in reference:  # the followed alias stays a valid pin while the version that it moved to is loading
        aliases.add(reference.partition("@")[2] or versions.CHAMPION_ALIAS)
    history = [
        {
            "when": record.timestamp,
            "version": record.version,
            "action": record.action,
            "gain": record.metrics.get("gain"),
        }
        for record in list_promotions(workspace, version.name)[-_MAX_HISTORY_LENGTH:]
    ]
    mean_recall = {split: float(tags[tag]) for split, tag in recall_tags.items() if tag in tags}
    return RegistryMetadata(sorted(aliases), mean_recall, history)


@dataclass(frozen=True)
class _LoadFailure:
    release: Release
    message: str
    backoff_seconds: float
    retry_time: float  # on the monotonic clock


class RegistryWatcher:
    """Polls the registry for `reference`, and has `controller` roll out each new release. Reports through `log`."""

    def __init__(
        self,
        controller: RolloutController,
        workspace: Workspace,
        reference: str,
        log: Callable[[str], None] = logger.info,
    ) -> None:
        self._controller = controller
        self._workspace = workspace
        self._reference = reference
        self._log = log
        self._reported_error: str | None = None
        self._freshest_release = controller.release  # the served release with the most recent data so far
        self._aliases: dict[str, int] = {}
        self._metadata = controller.state.metadata
        self._metadata_expiry_time = 0.0
        self._load_failure: _LoadFailure | None = None

    def watch_until_stopped(self) -> None:
        """Call `poll_registry` every two seconds until the controller's `stop_event` is set."""
        # MLflow's client would otherwise retry for minutes, and delay an index refresh, which does not need MLflow.
        os.environ.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_HTTP_REQUEST_TIMEOUT="10")
        while not self._controller.stop_event.wait(_POLL_SECONDS):
            self.poll_registry()

    def poll_registry(self) -> None:
        """Roll out the reference's current release if it is not the active one.

        A failure must not stop the service, so it is not raised. It is logged, and published without paths.
        """
        error = self._reconcile_release()
        if error != self._reported_error:
            self._reported_error = error
            self._controller.update_state(error=error and _PATH_PATTERN.sub("(a path)", error))
            self._log(f"{error} Serving {self._controller.release}" if error else "Up to date again")

    def _reconcile_release(self) -> str | None:
        """Make the reference's current release active. Returns why the service may be out of date, or None."""
        version, message = self._controller.release.version, None
        try:
            aliases = versions.get_aliases(self._workspace, version.name)
            if aliases != self._aliases:
                self._aliases = aliases
                self._controller.update_state(metadata=self._read_metadata(self._controller.release))
            version = resolve_version(self._workspace, self._reference)
        except Exception as error:  # continue with the active version, whose new snapshots need no registry
            message = f"Cannot look up {self._reference}: {summarize_error(error)}"
        try:
            release = Release.from_version(self._workspace, version)
        except Exception as error:
            return summarize_error(error)
        self._freshest_release = max(
            self._freshest_release, self._controller.release, key=lambda served: served.snapshot.manifest.as_of
        )
        # Unlike `crossray promote`, moving an alias in MLflow does not update that version's index.
        if release.snapshot.is_staler_than(self._freshest_release.snapshot):
            message = f"{version} has older data than was served before; `crossray promote {version}` updates it."
        return self._activate_release(release) or message

    def _read_metadata(self, release: Release) -> RegistryMetadata:
        """Return `release`'s metadata. While MLflow is down, the version cannot change, so the last result holds."""
        self._metadata_expiry_time = time.monotonic() + _METADATA_REFRESH_SECONDS
        with log_suppressed(f"Cannot read the recall and history of {release.version}", Exception):
            self._metadata = read_registry_metadata(self._workspace, release.version, self._reference)
        return self._metadata

    def _activate_release(self, release: Release) -> str | None:
        """Roll out `release`, unless it is active or in backoff after a failure. Returns its load error, or None."""
        active_release, failure = self._controller.release, self._load_failure
        if failure:
            failure.release.release_locks(release, active_release)
        if release == active_release and self._controller.has_current_config:
            self._load_failure = None
            self._controller.update_state(data_timestamp=release.snapshot.manifest.as_of)
            if time.monotonic() > self._metadata_expiry_time:  # a rejected promotion changes only the history
                self._controller.update_state(metadata=self._read_metadata(release))
            return None
        if failure and failure.release == release and time.monotonic() < failure.retry_time:
            return failure.message
        self._log(f"Loading {release}")
        try:
            self._controller.roll_out_release(release, self._read_metadata(release))
        except Exception as error:
            return self._record_load_failure(release, error)
        active_release.release_locks(release)
        self._log(f"Serving {release}")
        return None

    def _record_load_failure(self, release: Release, error: Exception) -> str:
        """Schedule the next attempt to load `release` with exponential backoff, and return the error message."""
        backoff_seconds: float = _INITIAL_BACKOFF_SECONDS
        if self._load_failure and self._load_failure.release == release:
            backoff_seconds = min(2 * self._load_failure.backoff_seconds, _MAX_BACKOFF_SECONDS)
        message = f"{LOAD_ERROR_PREFIX} {release}: {summarize_error(error)}"
        self._load_failure = _LoadFailure(release, message, backoff_seconds, time.monotonic() + backoff_seconds)
        return message


def summarize_error(error: Exception) -> str:
    """Return one sentence about `error`.

    MLflow's own messages are replaced, since they may contain its URL with a password, and differ between attempts.
    """
    logger.debug("The registry watcher failed", exc_info=error)
    if getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":
        return "it was deleted in MLflow."
    if type(error).__module__.startswith(("mlflow", "sqlalchemy")):
        return "MLflow is unavailable."
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0].rstrip(".") + "."
