"""Reports the progress of long operations. It logs, unless the caller has installed a display for progress bars."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Protocol

_LOG_INTERVAL_SECONDS = 30

logger = logging.getLogger(__name__)


class ProgressCallback(Protocol):
    """Receives the number of completed units, and optionally a current value to show, such as "loss 0.42"."""

    def __call__(self, completed_count: int, detail: str = "", /) -> None:
        """Report that `completed_count` units are complete, with an optional `detail` to show."""


# Takes a title, a total and a unit, and shows the operation for the duration of the context that it returns.
type ProgressDisplay = Callable[[str, int, str], AbstractContextManager[ProgressCallback]]

_display: ContextVar[ProgressDisplay | None] = ContextVar("progress_display", default=None)


@contextmanager
def track_progress(title: str, total: int, unit: str) -> Iterator[ProgressCallback]:
    """Yield a callback for the progress of an operation on `total` of `unit`, such as 1,000 "images"."""
    start_time = time.monotonic()
    display = _display.get() or _log_periodically
    with display(title, total, unit) as report_progress:
        yield report_progress
    logger.info("%s: done in %s", title, format_duration(time.monotonic() - start_time))


@contextmanager
def use_progress_display(display: ProgressDisplay | None) -> Iterator[None]:
    """Send the progress of the operations in this context to `display`, or to the log if it is None."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded to seconds, minutes or tenths of an hour, with the unit."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_size(byte_count: float) -> str:
    """Return `byte_count` in MiB or GiB, with the unit."""
    return f"{byte_count / 2**30:.1f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:.0f} MiB"


@contextmanager
def _log_periodically(title: str, total: int, unit: str) -> Iterator[ProgressCallback]:
    """Yield a progress callback that logs at most once every `_LOG_INTERVAL_SECONDS`."""
    last_log_time = time.monotonic()

    def log_progress(completed_count: int, detail: str = "") -> None:
        """Log `completed_count` and `detail`, if `_LOG_INTERVAL_SECONDS` have passed since the last message."""
        nonlocal last_log_time
        if time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            logger.info(f"{title}: {completed_count:,} of {total:,} {unit}{detail and f', {detail}'}")

    yield log_progress
