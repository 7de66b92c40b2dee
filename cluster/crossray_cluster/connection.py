"""Call `ray.init` and `ray.shutdown` from any thread, without their side effects on the calling program."""

import faulthandler
import logging
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from crossray.environment import override_environment
from crossray.logs import is_verbose
from crossray_cluster import ray_compat

_STDERR_DESCRIPTOR = 2


@contextmanager
def connect_to_ray(address: str, **init_options: Any) -> Iterator[None]:
    """Call `ray.init(address, **init_options)`, and `ray.shutdown()` on exit.

    The program keeps its signal handlers, and Ray's output is suppressed unless logging is verbose.
    """
    import ray

    init_options |= {"logging_level": logging.INFO if is_verbose() else logging.ERROR, "log_to_driver": is_verbose()}
    with ExitStack() as stack:
        ray_logger = logging.getLogger("ray")
        stack.callback(ray_logger.setLevel, ray_logger.level)
        if not faulthandler.is_enabled():
            stack.callback(faulthandler.disable)
        # Ray's C++ core would replace the SIGTERM handler, and reset it to the default at shutdown.
        with override_environment({"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}):
            stack.enter_context(ray_compat.reload_import_time_constants())
        ray_compat.reload_authentication()
        is_disconnected = threading.Event()
        stack.callback(is_disconnected.set)
        stack.callback(ray.shutdown)
        with _suppress_stderr():
            if threading.current_thread() is threading.main_thread():
                _init_on_main_thread(address, init_options)
            else:
                _init_on_parent_thread(address, init_options, is_disconnected)
        yield


def _init_on_main_thread(address: str, init_options: dict[str, Any]) -> None:
    """Call `ray.init`, and restore the SIGTERM handler that it replaces."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, **init_options)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)


def _init_on_parent_thread(address: str, init_options: dict[str, Any], is_disconnected: threading.Event) -> None:
    """Call `ray.init` on a new thread that runs until `is_disconnected` is set.

    Linux kills Ray's processes when the thread that started them exits, and the calling thread may exit while another
    one still uses Ray.
    """
    import ray

    initialization: Future[Any] = Future()

    def run_parent_thread() -> None:
        try:
            initialization.set_result(ray.init(address, **init_options))
        except BaseException as error:
            initialization.set_exception(error)
        is_disconnected.wait()

    threading.Thread(target=run_parent_thread, name="crossray-ray-parent", daemon=True).start()
    initialization.result()


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discard writes to file descriptor 2, where Ray's C++ core announces its log level, unless logging is verbose."""
    if is_verbose():
        yield
        return
    original_descriptor = os.dup(_STDERR_DESCRIPTOR)
    try:
        with Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        yield
    finally:
        os.dup2(original_descriptor, _STDERR_DESCRIPTOR)
        os.close(original_descriptor)
