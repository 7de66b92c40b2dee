"""Keeps the parsed content of a small file up to date, for a reader that must not wait for the network."""

import time
from collections.abc import Callable
from threading import Thread

from crossray.logs import log_error
from crossray.storage.paths import StoragePath, is_remote
from crossray.storage.s3.client import disable_retries

_POLL_SECONDS = 1


class FileWatcher[T]:
    """Reads a local file on every `get_content`, and polls a remote file in a background thread.

    `read` gets the previous content, which is None on the first call, and returns the current content of `file`. The
    constructor raises an error of the first call. Later errors are logged with `error_description`.
    """

    def __init__(self, file: StoragePath, read: Callable[[T | None], T], error_description: str) -> None:
        """Call `read` for the initial content, and start a polling thread if `file` is remote."""
        self._read, self._error_description = read, error_description
        self._content, self._read_time = read(None), time.monotonic()
        self._is_polled = is_remote(file)
        if self._is_polled:
            Thread(target=self._poll_file, daemon=True).start()

    def get_content(self, max_age_seconds: float) -> T | None:
        """Return the file's content, or None if it may be stale.

        It may be stale if a local file cannot be read now, or a remote file was last read over `max_age_seconds` ago.
        """
        if self._is_polled:
            is_current = time.monotonic() - self._read_time <= max_age_seconds
        else:
            is_current = self._refresh_content()
        return self._content if is_current else None

    def _refresh_content(self) -> bool:
        """Read the file again, and return whether that succeeded."""
        try:
            content = self._read(self._content)
        except Exception as error:
            log_error(self._error_description, error)
            return False
        self._content, self._read_time = content, time.monotonic()
        return True

    def _poll_file(self) -> None:
        """Read the file again every `_POLL_SECONDS`, until the process exits."""
        with disable_retries():
            while True:
                time.sleep(_POLL_SECONDS)
                self._refresh_content()


def wait_for_watchers(file: StoragePath) -> None:
    """Sleep for two polling intervals if `file` is remote, so that every `FileWatcher` reads its latest content."""
    if is_remote(file):
        time.sleep(2 * _POLL_SECONDS)
