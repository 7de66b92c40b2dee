"""Logging of errors that do not stop the operation in progress."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from crossray.environment import redact_secrets

_REPEAT_INTERVAL_SECONDS = 60

_logger = logging.getLogger("crossray")
_logged_at: dict[str, float] = {}  # the time of the last warning, by description
_original_log_levels: dict[str, int] = {}  # by logger name


def set_library_log_level(name: str, level: int) -> None:
    """Set the level of another library's logger `name`, until `restore_library_log_levels` is called."""
    logger = logging.getLogger(name)
    if logger.level != level:
        _original_log_levels[name] = logger.level
        logger.setLevel(level)


def restore_library_log_levels() -> None:
    """Undo all calls of `set_library_log_level`."""
    for name in list(_original_log_levels):
        if (level := _original_log_levels.pop(name, None)) is not None:
            logging.getLogger(name).setLevel(level)


def is_verbose() -> bool:
    """Return whether Crossray logs at the debug level, as it does with `--verbose`."""
    return _logger.isEnabledFor(logging.DEBUG)


def log_error(description: str, error: BaseException) -> None:
    """Log `error` as a warning, at most once a minute for each `description`, and its traceback at the debug level."""
    now = time.monotonic()
    if now - _logged_at.get(description, -_REPEAT_INTERVAL_SECONDS) >= _REPEAT_INTERVAL_SECONDS:
        _logged_at[description] = now
        _logger.warning("%s: %s", description, redact_secrets(str(error) or repr(error)))
    _logger.debug("%s", description, exc_info=error)


@contextmanager
def log_suppressed(description: str, *error_types: type[Exception]) -> Iterator[None]:
    """Suppress the `error_types` that the block raises, and pass them to `log_error` with `description`."""
    try:
        yield
    except error_types as error:
        log_error(description, error)
