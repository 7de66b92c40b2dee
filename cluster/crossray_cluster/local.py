"""Run Ray inside this process, on loopback only and without a request to a cloud's metadata address."""

import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from crossray.environment import override_environment
from crossray.errors import SystemFailure
from crossray.logs import is_verbose
from crossray_cluster import ray_compat
from crossray_cluster.connection import connect_to_ray

_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_OBJECT_STORE_FRACTION = 0.1
_KILL_TIMEOUT_SECONDS = 5

LOOPBACK_COLLECTIVE_VARIABLES = {"GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE, "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE}
_ISOLATION_VARIABLES = {
    **LOOPBACK_COLLECTIVE_VARIABLES,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the only setting that binds every Ray port to loopback
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
}
_HIGH_LOAD_DEFAULTS = {
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any other program starves the workers
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
}
_PERFORMANCE_DEFAULTS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # No dashboard reads these, and on a small machine every periodic task stalls all threads of a training step.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    # glibc otherwise unmaps each large tensor when it is freed, and the next allocation causes page faults.
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}


def create_local_ray_variables() -> dict[str, str]:
    """Return the environment variables of a Ray on this machine, with a new token.

    The isolation settings are mandatory. The others are omitted where the environment already has a value.
    """
    defaults = _HIGH_LOAD_DEFAULTS | _PERFORMANCE_DEFAULTS
    unset_defaults = {name: value for name, value in defaults.items() if name not in os.environ}
    return {**unset_defaults, **_ISOLATION_VARIABLES, "RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextmanager
def run_local_ray() -> Iterator[None]:
    """Start a single-node Ray and connect to it. On exit, stop it and kill any of its processes that remain."""
    import ray  # noqa: F401 (imported before the environment changes, so that Ray's constants can be restored)

    with ExitStack() as stack:
        home = stack.enter_context(_create_private_home())
        stack.callback(ray_compat.reload_authentication)  # runs once the environment has been restored
        stack.enter_context(override_environment(create_local_ray_variables()))
        existing_children = set(psutil.Process().children())
        try:
            with override_environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
                _start_head(stack)
        finally:
            new_children = [child for child in psutil.Process().children() if child not in existing_children]
            stack.callback(_stop_head, _select_ray_processes(new_children))
        if not is_verbose():
            ray_compat.stop_log_monitor()
        yield


@contextmanager
def _create_private_home() -> Iterator[str]:
    """Yield a temporary home directory in which a Ray head does not query the cloud's metadata addresses."""
    with tempfile.TemporaryDirectory(prefix="crossray-", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # only this file's existence disables the query
        for name in (".aws", ".cache"):  # workers need the user's credentials and download cache
            Path(home, name).symlink_to(Path.home() / name)
        with suppress(OSError):
            (Path.home() / ".cache").mkdir(exist_ok=True)
        yield home


def _start_head(stack: ExitStack) -> None:
    """Start Ray's processes, and register the disconnection on `stack`."""
    import joblib

    connection = connect_to_ray(
        "local",
        num_cpus=joblib.cpu_count(only_physical_cores=True),
        object_store_memory=_compute_object_store_bytes(),
        include_dashboard=False,
    )
    try:
        stack.enter_context(connection)
    except Exception as error:  # Ray raises a bare Exception for a start-up timeout
        log_directory = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray", "session_latest", "logs")
        raise SystemFailure(
            f"Ray did not start: {error}\n"
            f"If this machine is overloaded, run the command again. The logs are in {log_directory}."
        ) from error


def _select_ray_processes(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Return those of `processes` that belong to Ray, since another thread may have started the others.

    After a failed start Ray has no record of its processes, so a command in Ray's package directory also counts.
    """
    import ray

    ray_pids, ray_directory = ray_compat.list_local_ray_pids(), f"{Path(ray.__file__).parent}{os.sep}"
    selected = []
    for process in processes:
        with suppress(psutil.Error):
            if process.pid in ray_pids or any(argument.startswith(ray_directory) for argument in process.cmdline()):
                selected.append(process)
    return selected


def _stop_head(ray_processes: list[psutil.Process]) -> None:
    """Shut Ray down, and kill what remains of `ray_processes` and their descendants."""
    import ray

    processes = list(ray_processes)
    for process in ray_processes:  # listed first, since the shutdown orphans the descendants
        with suppress(psutil.Error):
            processes += process.children(recursive=True)
    ray.shutdown()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(ray_processes, timeout=_KILL_TIMEOUT_SECONDS)


def _compute_object_store_bytes() -> int:
    """Return a small object store size, since batches only pass through it.

    Ray rejects more than 2 GiB on macOS, and more than 10 GB with a small /dev/shm.
    """
    requested_bytes = int(ray_compat.get_system_memory_bytes() * _OBJECT_STORE_FRACTION)
    return min(requested_bytes, 2**31 if sys.platform == "darwin" else 2**33)
