"""Mutual exclusion between the processes that write the same file or directory."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from crossray.storage.backend import get_backend
from crossray.storage.paths import StoragePath

_WARNING_AFTER_SECONDS = 5

_logger = logging.getLogger(__name__)


@contextmanager
def acquire_lock(path: StoragePath, quiet: bool = False) -> Iterator[None]:
    """Wait for the lock on `path`, and hold it until the block ends. A killed process's lock is released.

    `path` need not exist. Unless `quiet` is true, a long wait logs one warning. This lock is independent of the
    shared locks that protect a directory from garbage collection.
    """
    backend = get_backend(path)
    lock_file = path.with_name(f".{path.name}.lock")
    start_time, should_warn = time.monotonic(), not quiet
    while not (release_lock := backend.try_lock(lock_file)):
        if should_warn and time.monotonic() - start_time > _WARNING_AFTER_SECONDS:
            _logger.warning("Waiting for another command that is working on %s", path)
            should_warn = False
        time.sleep(backend.lock_poll_seconds)
    try:
        yield
    finally:
        release_lock()
