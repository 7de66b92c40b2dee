"""Shows Crossray's log messages and progress bars on standard error."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from crossray.progress import ProgressCallback, use_progress_display

_LOGGER_NAMES = ("crossray", "crossray_cluster", "crossray_jobs", "crossray_serve")


@contextmanager
def show_progress(verbose: bool = False) -> Iterator[None]:
    """Print the messages of the pipelines that run in this context, with progress bars in a terminal.

    Outside this context the pipelines only log, and the program's logging configuration decides what appears.
    With `verbose`, tracebacks, retries and Ray's logs are printed too.
    """
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True, force_jupyter=False)
    handler = _ConsoleHandler(console)
    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGER_NAMES):
            stack.enter_context(_redirect_logger(logger, handler, logging.DEBUG if verbose else logging.INFO))
        stack.enter_context(use_progress_display(partial(_show_bar, console) if console.is_terminal else None))
        yield


class _ConsoleHandler(logging.Handler):
    """Prints each message through `console`, which keeps it above a running progress bar."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        """Print the formatted `record` through the Rich console."""
        self._console.print(self.format(record))


@contextmanager
def _redirect_logger(logger: logging.Logger, handler: logging.Handler, level: int) -> Iterator[None]:
    """Send the records of `logger` from `level` upward to `handler` alone, and restore its configuration on exit."""
    previous_handlers, previous_level, previous_propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = previous_handlers, previous_propagate
        logger.setLevel(previous_level)


@contextmanager
def _show_bar(console: Console, title: str, total: int, unit: str) -> Iterator[ProgressCallback]:
    """Show a progress bar for `total` of `unit` inside the block, and yield the callback that updates it."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.completed:,.0f}/{task.total:,.0f} {task.fields[unit]}", markup=False),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, transient=True) as progress:
        task = progress.add_task(title, total=total, unit=unit, detail="")

        def update_bar(completed_count: int, detail: str = "") -> None:
            """Set the progress bar to `completed_count`, and show `detail` beside it."""
            progress.update(task, completed=completed_count, detail=detail)

        yield update_bar
