"""Retries against a deadline, for transient failures such as the restart of a server."""

import logging
import random
import time
from collections.abc import Callable

from crossray.logs import log_error

_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 3.0
_WARNING_AFTER_SECONDS = 2


def retry_until_timeout[T](
    function: Callable[[], T], is_transient: Callable[[Exception], bool], timeout_seconds: float, warning: str
) -> T:
    """Call `function` until it returns, raises an error that is not transient, or `timeout_seconds` have passed.

    The backoff is exponential, with jitter. `warning` is logged once the failures have lasted for two seconds.
    """
    start_time, backoff_seconds = time.monotonic(), _FIRST_BACKOFF_SECONDS
    while True:
        try:
            return function()
        except Exception as error:
            elapsed_seconds = time.monotonic() - start_time
            if elapsed_seconds >= timeout_seconds or not is_transient(error):
                raise
            if elapsed_seconds >= _WARNING_AFTER_SECONDS:
                log_error(warning, error)
            else:
                logging.getLogger("crossray").debug("Retrying after %s", type(error).__name__)
        time.sleep(min(backoff_seconds * random.uniform(0.5, 1), timeout_seconds - elapsed_seconds))
        backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
