"""Every use of a private or deprecated Ray name, each with the reason why no public API replaces it.

Ray's modules are imported inside the functions, because importing Serve, Data or Train takes seconds.
tests/unit/cluster/test_ray_compat.py fails if Ray drops a name that this module uses or patches.
"""

import os
import threading
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from crossray.environment import configure_process

HEAD_NODE_RESOURCE = "node:__internal_head__"
_LOOPBACK_ADDRESS = "127.0.0.1"
# `import ray` copies these environment variables into the constants of `ray._private.ray_constants`.
IMPORT_TIME_CONSTANTS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "ENABLE_RAY_CLUSTER",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "RAY_DISABLE_FAILURE_SIGNAL_HANDLER",
}
_MIN_BACKOFF_SECONDS = 0.002
_MAX_BACKOFF_SECONDS = 0.5
_BACKOFF_FRACTION_OF_IDLE_TIME = 0.25

_handle_lock = threading.Lock()


# Ray Core


@contextmanager
def reload_import_time_constants() -> Iterator[None]:
    """Apply the current values of `IMPORT_TIME_CONSTANTS` to an already imported Ray, and undo that on exit."""
    from ray._private import ray_constants

    with ExitStack() as stack:
        for variable, constant in IMPORT_TIME_CONSTANTS.items():
            if variable in os.environ:
                stack.callback(setattr, ray_constants, constant, getattr(ray_constants, constant))
                setattr(ray_constants, constant, os.environ[variable].lower() in ("1", "true"))
        yield


def reload_authentication() -> None:
    """Make Ray read RAY_AUTH_MODE and its token again. It otherwise caches both until the process exits."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def uses_ray_token() -> bool:
    """Return whether Ray's token authentication is enabled in this process, by RAY_AUTH_MODE or by default."""
    from ray._private.authentication.authentication_utils import is_token_auth_enabled

    return bool(is_token_auth_enabled())


def is_ray_client() -> bool:
    """Return whether this process is connected through Ray Client (`ray://`), which Ray Data does not support."""
    from ray._private.client_mode_hook import client_mode_should_convert

    return bool(client_mode_should_convert())


def stop_log_monitor() -> None:
    """Stop the local Ray's log monitor, which polls the workers' logs even with `log_to_driver=False`."""
    from ray._private.worker import global_worker

    node: Any = global_worker.node
    node.kill_log_monitor(check_alive=False)


def list_local_ray_pids() -> set[int]:
    """Return the ids of the processes that `ray.init` has started, or an empty set if Ray is not connected."""
    from ray._private.worker import global_worker

    node: Any = global_worker.node
    return {entry.process.pid for entries in node.all_processes.values() for entry in entries} if node else set()


def get_system_memory_bytes() -> int:
    """Return this machine's memory within its cgroup limit. Ray sizes its object store from the same value."""
    from ray._common.utils import get_system_memory

    return int(get_system_memory())


def list_available_resources_per_node() -> list[dict[str, float]]:
    """Return the unreserved resources of each node. `list_nodes()` has only totals, and needs the dashboard."""
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


def was_removed_when_idle(node: dict[str, Any]) -> bool:
    """Return whether the autoscaler removed `node`, an entry of `ray.nodes()`, for being idle."""
    from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]

    return bool(node["DeathReason"] == NodeDeathInfo.AUTOSCALER_DRAIN_IDLE)


def has_autoscaler() -> bool:
    """Return whether Ray's autoscaler v2 manages this cluster. It gives each node the id of its cloud instance."""
    return any(node.instance_id for node in _get_cluster_status().cluster_resource_state.node_states)


def is_placement_group_infeasible(placement_group_id: str) -> bool:
    """Return whether an autoscaler has reported that it cannot add the nodes for this placement group."""
    requests = _get_cluster_status().autoscaling_state.infeasible_gang_resource_requests
    return any(placement_group_id in request.details for request in requests) and has_autoscaler()


def _get_cluster_status() -> Any:
    """Return the raw autoscaler status, since Ray's `get_cluster_status` omits the infeasible requests."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    return GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status())


# Ray Data


class IdleBackoff:
    """Sleep in Ray Data's scheduling loop while no operator makes progress.

    The loop blocks only on running tasks. Once its output queue is full it has none and spins, which takes a core and
    the interpreter lock from the training step in the same process, and doubles the step's time. The sleep grows with
    the idle time, so a fast consumer is not delayed.
    """

    def __init__(self) -> None:
        self._event_count = 0
        self._last_progress_time = self._iteration_start_time = time.monotonic()

    def on_execution_step(self, executor: Any) -> None:
        """Sleep if no operator of `executor` has submitted a task or delivered an output since the last call."""
        now = time.monotonic()
        metrics = [operator.metrics for operator in executor._topology]
        event_count = sum(entry.num_outputs_taken + entry.num_tasks_submitted for entry in metrics)
        if event_count != self._event_count:
            self._event_count, self._last_progress_time = event_count, now
        else:
            backoff = (now - self._last_progress_time) * _BACKOFF_FRACTION_OF_IDLE_TIME
            backoff = min(max(_MIN_BACKOFF_SECONDS, backoff), _MAX_BACKOFF_SECONDS)
            time.sleep(max(0, backoff - (now - self._iteration_start_time)))
        self._iteration_start_time = time.monotonic()


@cache
def get_idle_backoff_callback_class() -> type[Any]:
    """Return `IdleBackoff` as a Ray Data execution callback, for `DataContext.custom_execution_callback_classes`."""
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class IdleBackoffCallback(IdleBackoff, ExecutionCallback):
        pass

    return IdleBackoffCallback


def map_batches_without_restarts(dataset: Any, actor_class: type, **options: Any) -> Any:
    """Return `dataset.map_batches(actor_class, **options)` with actors that raise when they die.

    Ray would wait indefinitely to restart an actor that does not fit on the remaining nodes, and only the deprecated
    `ray_remote_args` disable restarts.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        return dataset.map_batches(actor_class, **options, max_restarts=0, max_task_retries=0)


# Ray Train


def create_file_store_torch_config(backend: str, directory: Path) -> Any:
    """Return a `TorchConfig` whose workers, all on one machine, rendezvous through a file in `directory`.

    Ray Train offers only torch's TCP store, which listens on every interface without authentication.
    """
    import ray
    from ray.train.torch import TorchConfig
    from ray.train.torch.config import _TorchBackend

    class FileStoreBackend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            world_size = len(worker_group)
            arguments = (backend, str(directory / f"rendezvous-{uuid.uuid4().hex}"), world_size)
            execute = worker_group.execute_single_async
            ray.get([execute(rank, _init_process_group, *arguments, rank) for rank in range(world_size)])

    class FileStoreTorchConfig(TorchConfig):
        @property
        def backend_cls(self) -> type[_TorchBackend]:
            return FileStoreBackend

    return FileStoreTorchConfig(backend)


def _init_process_group(backend: str, store_file: str, world_size: int, rank: int) -> None:
    """Join torch's default process group as `rank` of `world_size`, through the `FileStore` at `store_file`."""
    from torch import distributed

    store = distributed.FileStore(store_file, world_size)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)


# Ray Serve


class ServeInstance(NamedTuple):
    """The HTTP address of a running Ray Serve, and the route prefix of each of its applications."""

    host: str
    port: int
    route_prefixes: dict[str, str | None]


def get_serve_instance() -> ServeInstance | None:
    """Return the cluster's Ray Serve instance, or None if it is not running.

    `serve.status()` has neither the address nor the routes, and the REST API that has them needs the dashboard.
    """
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return None
    applications = client.get_serve_details()["applications"]
    route_prefixes = {name: details["route_prefix"] for name, details in applications.items()}
    return ServeInstance(str(client.http_config.host), client.http_config.port, route_prefixes)


def delete_application_in_background(name: str) -> None:
    """Start to delete the Serve application `name`. With public options, `serve.delete` waits for its replicas."""
    from ray import serve

    serve.delete(name, _blocking=False)


def get_threadsafe_handle(deployment: str, application: str) -> Any:
    """Return a deployment handle for a caller that has no event loop.

    Crossray configures Serve's handles to run on the caller's event loop, which saves a thread. Ray has no public
    option that gives a single handle a separate loop.
    """
    from ray import serve

    with _handle_lock:
        handle = serve.get_deployment_handle(deployment, application)
        if not handle.is_initialized:
            handle._init(_run_router_in_separate_loop=True)
        return handle


def configure_replica() -> None:
    """Disable telemetry, and bind this replica's gRPC port to loopback if Ray itself is on loopback.

    Every Serve replica opens that port on all interfaces, and Ray has no setting for it. Call this function in the
    deployment's constructor, which runs before the port opens.
    """
    import ray
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    configure_process()

    def add_loopback_port(server: Any, address: str) -> Any:
        return add_port_to_grpc_server(server, address.replace("[::]", _LOOPBACK_ADDRESS))

    if ray.util.get_node_ip_address() == _LOOPBACK_ADDRESS:
        replica.add_port_to_grpc_server = add_loopback_port
