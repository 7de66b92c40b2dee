"""Sets up and tears down what a command runs with: its settings, Ray session, signal handlers and output."""

import atexit
import gc
import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

from crossray_jobs.cli.options import SharedOptions

if TYPE_CHECKING:
    from crossray_jobs.cli.output import ResultWriter
    from crossray_jobs.context import JobContext

_SERVING_COMMANDS = ("demo", "run", "serve", "deploy")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GC_ALLOCATION_THRESHOLD = 200_000


@contextmanager
def run_command(
    ctx: typer.Context, default_settings: Mapping[str, Any] | None = None
) -> Iterator[tuple[JobContext, ResultWriter]]:
    """Yield the job context and the result writer for the command in `ctx`.

    All pipelines in the block share one Ray session. SIGTERM and SIGHUP raise `KeyboardInterrupt`, as Ctrl-C does.
    The job file and the options override `default_settings`.
    """
    _reduce_gc_overhead()
    from crossray.storage import is_remote, scope_shared_locks
    from crossray.workspace import Workspace
    from crossray_jobs.cli.error_handling import report_outcome
    from crossray_jobs.cli.job_packaging import enter_private_working_directory, is_submitted_job, validate_job_paths
    from crossray_jobs.context import JobContext, share_ray_session
    from crossray_jobs.settings_loading import load_settings

    options: SharedOptions = ctx.obj
    with (
        report_outcome(options.as_json, options.verbose) as writer,
        scope_shared_locks(),
        share_ray_session() as session,
    ):
        _set_stop_signal_handler(signal.default_int_handler)
        try:
            if ctx.info_name in _SERVING_COMMANDS:
                session.configure_serving(with_haproxy=ctx.info_name == "deploy")
            if is_submitted_job():
                validate_job_paths()
                session.enter_context(enter_private_working_directory())
            workspace = Workspace.current()
            settings = load_settings(
                options.config_file, options.assignments, options.setting_options, default_settings
            )
            if is_submitted_job() and not is_remote(workspace.root):
                session.start()  # checks that all nodes share the workspace, even for a command that needs no worker
            yield JobContext(workspace, session, settings), writer
        finally:
            _set_stop_signal_handler(signal.SIG_IGN)  # a second Ctrl-C must not interrupt the cleanup


def _set_stop_signal_handler(handler: Any) -> None:
    """Install `handler` for SIGINT, and for SIGTERM and SIGHUP unless they are being ignored."""
    for signal_number in _STOP_SIGNALS:
        if signal_number == signal.SIGINT or signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(signal_number, handler)


def _reduce_gc_overhead() -> None:
    """Run Python's garbage collector less often. During imports and exit, it takes a quarter of a short command."""
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    """Exempt all objects from garbage collection at exit, and discard stderr, where Triton would report leaks."""
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
