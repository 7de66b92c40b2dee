"""The workspace, Ray session and settings that a pipeline runs with."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from crossray.errors import UserError
from crossray.inference.engine import Engine
from crossray.logs import restore_library_log_levels
from crossray.model.spec import Precision
from crossray.progress import format_duration, format_size
from crossray.storage import scope_shared_locks
from crossray.workspace import Workspace
from crossray_cluster.session import RaySession
from crossray_jobs.options import DataOptions
from crossray_jobs.settings import JobSettings
from crossray_jobs.settings_loading import SettingsSource, load_settings

_MIN_FLOPS_FOR_ESTIMATE = 2e13  # about a minute on a laptop's CPU

logger = logging.getLogger(__name__)
_shared_session: ContextVar[RaySession | None] = ContextVar("shared_ray_session", default=None)


@dataclass(frozen=True)
class JobContext:
    """What every pipeline stage receives as its first argument."""

    workspace: Workspace
    session: RaySession
    settings: JobSettings

    @property
    def precision(self) -> Precision:
        """The floating-point precision for torch: `resources.precision`, or the fastest one for "auto" and "int8"."""
        requested = self.settings.resources.precision
        return self.session.best_precision if requested == "auto" or requested == "int8" else requested

    def replace_settings(self, **sections: Any) -> JobContext:
        """Return a copy of this context in which the given sections of the settings are replaced."""
        return replace(self, settings=replace(self.settings, **sections))

    def log_cost_estimate(self, title: str, flops: float, disk_bytes: float, engine: Engine) -> None:
        """Log the expected duration and disk usage of a job, if it takes more than about a minute."""
        if flops < _MIN_FLOPS_FOR_ESTIMATE:
            return
        duration = format_duration(self.session.estimate_seconds(flops, engine.precision))
        resources = self.session.resources
        hardware = f"{resources.gpu_count} GPUs" if resources.gpu_count else f"{resources.total_core_count} cores"
        logger.info(f"{title}: expect about {duration} and {format_size(disk_bytes)} of disk ({hardware}, {engine})")


@contextmanager
def open_job_context(
    settings: SettingsSource = None, options: Mapping[str, Any] | None = None, option_types: type = DataOptions
) -> Iterator[JobContext]:
    """Yield the context for one call of the Python API, with the settings from `settings` and `options`.

    `option_types` is the TypedDict of the keyword options that the function accepts. On exit, the locks that protected
    the call's directories from garbage collection are released.
    """
    option_names = list(option_types.__annotations__)
    if unknown_names := sorted(set(options or ()) - set(option_names)):
        raise UserError(
            f"This function has no option {unknown_names[0]!r}; its options are {', '.join(option_names)}. "
            "Pass any other setting in `settings`."
        )
    with scope_shared_locks(), share_ray_session() as session:
        yield JobContext(Workspace.current(), session, load_settings(settings, options=options))


@contextmanager
def share_ray_session(session: RaySession | None = None) -> Iterator[RaySession]:
    """Run all pipelines in this context on one Ray session, which starts at its first use and ends on exit.

    Without it, each call that needs Ray starts and stops its own, unless the caller has initialized Ray.
    A `session` that is passed in stays open on exit.
    """
    with ExitStack() as stack:
        if not _shared_session.get():
            stack.callback(restore_library_log_levels)
        session = session or _shared_session.get() or stack.enter_context(RaySession())
        stack.callback(_shared_session.reset, _shared_session.set(session))
        yield session
