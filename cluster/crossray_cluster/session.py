"""`RaySession`: the Ray cluster that a pipeline runs on, started or joined at its first use."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from crossray.errors import UserError, WorkerLostError
from crossray.model.spec import Precision
from crossray.storage import StoragePath
from crossray.workspace import Workspace
from crossray_cluster import nodes, ray_compat, ray_data
from crossray_cluster.autoscaling import MIN_RESOURCE, can_add_nodes, list_lost_nodes, wait_for_resources
from crossray_cluster.devices import get_assigned_device
from crossray_cluster.node_info import get_local_precision, has_cuda, measure_local_flops_per_second
from crossray_cluster.resources import ClusterResources, get_cluster_resources
from crossray_cluster.runtime import shared_runtime

# The throughput of a forward and backward pass, as a fraction of that of plain matrix products.
_FLOPS_UTILIZATION = {"fp32": 0.85, "bf16": 0.6}
_MAX_WORKER_RETRIES = 2
# Without Serve's extra threads, and with gRPC between replicas, a request takes half the CPU time.
_SERVE_DEFAULTS = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_PROXY_USE_GRPC": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**28),
}
_HAPROXY_DEFAULTS = {"RAY_SERVE_ENABLE_HA_PROXY": "1", "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "5"}

logger = logging.getLogger(__name__)


class RaySession(ExitStack):
    """A context manager that connects to Ray when a pipeline first needs it.

    If the program has already called `ray.init`, the session uses that Ray and leaves it running. Otherwise it joins
    the cluster at RAY_ADDRESS, or starts Ray on this machine, and disconnects on exit. Sessions may be nested or run on
    several threads: they share one connection, and the last one to exit closes it and restores `os.environ`.

    `workspace` is the one that every node of a cluster must reach. It defaults to `Workspace.current()`.
    """

    def __init__(self, workspace: Workspace | None = None) -> None:
        super().__init__()
        self._workspace = workspace
        self._is_started = False
        self._serve_variables: dict[str, str] = {}
        self._flops_per_second: dict[Precision, float] = {}

    def __enter__(self) -> Self:
        self.enter_context(shared_runtime.acquire())
        self._is_started = False
        return self

    @cached_property
    def is_embedded(self) -> bool:
        """Whether Ray runs on this machine alone and belongs to this program. Reading this does not start Ray."""
        if shared_runtime.mode == "external":
            shared_runtime.connect({})
            return len(nodes.list_alive_nodes()) == 1 and not can_add_nodes()
        return shared_runtime.mode == "local"

    def configure_serving(self, with_haproxy: bool = False) -> None:
        """Set Ray Serve's options. Call this before Ray starts, since its processes read them when importing Serve."""
        defaults = {**_SERVE_DEFAULTS, **(_HAPROXY_DEFAULTS if with_haproxy else {})}
        self._serve_variables |= {name: os.environ.setdefault(name, value) for name, value in defaults.items()}

    def start(self) -> None:
        """Connect to Ray if necessary. On a cluster, raise `UserError` unless every node reaches the workspace."""
        if self._is_started:
            return
        shared_runtime.connect(self._serve_variables)
        if not self.is_embedded:
            nodes.check_workspace_is_shared(self._workspace or Workspace.current(), can_add_nodes())
        self._is_started = True

    def get_runtime_env(self, variables: Mapping[str, str] | None = None) -> dict[str, Any] | None:
        """Return the `runtime_env` for one of Crossray's tasks or actors, with the extra environment `variables`.

        It is None when there is nothing to set, which lets Ray reuse its idle worker processes.
        """
        self.start()
        return shared_runtime.get_runtime_env(variables)

    def create_dataset(self, items: list[dict[str, Any]]) -> Any:
        """Return a Ray dataset with one block for each of `items`, independent of the program's `DataContext`."""
        self.start()
        return ray_data.create_dataset(items)

    def create_index_dataset(self, row_count: int) -> Any:
        """Return a Ray dataset whose column `id` counts from 0 to `row_count` - 1, with one block for each row."""
        self.start()
        return ray_data.create_index_dataset(row_count)

    @cached_property
    def has_gpus(self) -> bool:
        """Whether the cluster has or can add GPUs. A local GPU counts only if this build of torch can use it."""
        if self.is_embedded and not has_cuda():
            return False
        self.start()
        return bool(get_cluster_resources().gpu_count)

    @property
    def resources(self) -> ClusterResources:
        """The cluster's current capacity."""
        self.start()
        return get_cluster_resources(self.has_gpus)

    @cached_property
    def best_precision(self) -> Precision:
        """The fastest precision that the workers' hardware supports."""
        return self.run_on_worker(get_local_precision)

    def estimate_seconds(self, flops: float, precision: Precision) -> float:
        """Estimate the duration of `flops` operations on the cluster, from a matrix product timed on a worker."""
        resources = self.resources
        if precision not in self._flops_per_second:
            measure = partial(measure_local_flops_per_second, precision, resources.cores_per_node)
            self._flops_per_second[precision] = self.run_on_worker(measure)
        device_count = resources.gpu_count or resources.node_count
        return flops / (self._flops_per_second[precision] * _FLOPS_UTILIZATION[precision] * device_count)

    def validate_worker_count(self, worker_count: int | None) -> None:
        """Raise `UserError` if `worker_count` exceeds the cluster's known capacity after autoscaling.

        Ray would otherwise leave the placement group pending indefinitely.
        """
        resources = self.resources
        if resources.has_known_limits:
            resources.validate_worker_count(worker_count or 1)

    def wait_for_workers(
        self, worker_count: int | None, use_gpus: bool = True, exclusive_gpus: bool = True
    ) -> ClusterResources:
        """Wait until `worker_count` workers fit on the cluster, and return the resources that they may use.

        None requests one worker for each free GPU, or for each node. With `exclusive_gpus=False`, a worker accepts the
        free fraction of a GPU that a service also uses.
        """
        while True:  # repeats after the loss of a node, with the capacity that remains
            self.validate_worker_count(worker_count)
            on_gpus = use_gpus and self.has_gpus
            resources = get_cluster_resources(on_gpus)
            if shared_runtime.mode == "local":
                return resources
            if on_gpus:
                granted = _wait_for_gpus(resources, worker_count, exclusive_gpus)
            else:
                granted = _wait_for_cpu_nodes(resources, worker_count)
            if granted:
                return granted

    def retry_on_worker_loss[T](self, attempt: Callable[[bool], T]) -> T:
        """Call `attempt(is_retry)`, and again after each `WorkerLostError`.

        A worker that dies on a live node is retried `_MAX_WORKER_RETRIES` times. The loss of a node, which is routine
        on spot instances, is retried without limit. Ray Train's `FailureConfig` cannot replace this loop: it counts
        both cases against `max_failures`, and an elastic restart keeps the worker count and threads by packing the
        workers onto the remaining nodes. Ray Data's actor pools need the loop too.
        """
        self.start()
        failure_count, is_retry = 0, False
        while True:
            previously_lost = list_lost_nodes()
            try:
                return attempt(is_retry)
            except WorkerLostError:
                nodes.wait_for_failure_detection()
                addresses = [address for node, address in list_lost_nodes().items() if node not in previously_lost]
                if not addresses:
                    failure_count += 1
                    if failure_count > _MAX_WORKER_RETRIES:
                        raise
                subject = f"the node {addresses[0]}" if addresses else "a worker"
                logger.warning("Lost %s; resuming from the last saved progress", subject)
                is_retry = True

    def is_visible_on_all_nodes(self, path: StoragePath) -> bool:
        """Return whether `path` exists on every node."""
        if self.is_embedded:
            return True
        self.start()
        return not any(nodes.get_path_errors(path).values())

    def require_token_on_all_nodes(self) -> None:
        """Raise `UserError` unless every node uses Ray's token. This process may have another RAY_AUTH_MODE."""
        self.start()
        nodes.require_ray_token(set(nodes.run_on_all_nodes(ray_compat.uses_ray_token).values()) == {True})

    def run_on_worker[T](self, function: Callable[[], T], use_all_cores: bool = False) -> T:
        """Return the result of `function()` on the hardware that runs the pipeline, which may be this process.

        With `use_all_cores`, `function` gets all cores of a node, in a process that exits afterwards.
        """
        if self.is_embedded and not self.has_gpus and not use_all_cores:
            return function()
        import ray

        resources = self.resources
        bundle = {"CPU": resources.compute_cpus_per_process(1) if use_all_cores else MIN_RESOURCE}
        if resources.gpu_count:
            bundle["GPU"] = MIN_RESOURCE
        while (outcome := wait_for_resources([bundle], "PACK")) != "ready":
            if outcome == "infeasible":
                raise UserError(f"The autoscaler cannot add a node with {bundle}; check CROSSRAY_NODE_GROUPS.")
        thread_variables = {"OMP_NUM_THREADS": str(resources.cores_per_node)} if use_all_cores else None
        options: dict[str, Any] = {
            "num_cpus": bundle["CPU"],
            "num_gpus": bundle.get("GPU"),
            "runtime_env": self.get_runtime_env(thread_variables),
            "max_calls": int(self.has_gpus or use_all_cores),  # a process that has used a GPU keeps memory on it
        }
        task: Any = ray.remote(**options)(_call_on_assigned_device)
        result: T = ray.get(task.remote(function))
        return result


def _wait_for_gpus(resources: ClusterResources, worker_count: int | None, exclusive: bool) -> ClusterResources | None:
    """Wait until there is a GPU for each worker. Return None if a node is lost in the meantime."""
    gpu_count = worker_count or resources.gpu_count
    gpu_fraction = 1 if exclusive else resources.gpu_fraction
    outcome = wait_for_resources([{"GPU": gpu_fraction}] * gpu_count, "PACK")
    if outcome == "infeasible":
        raise UserError(f"The autoscaler cannot add the nodes for {gpu_count} GPU workers; lower resources.workers.")
    if outcome == "node lost":
        return None
    return replace(get_cluster_resources(), gpu_count=gpu_count, gpu_fraction=gpu_fraction)


def _wait_for_cpu_nodes(resources: ClusterResources, worker_count: int | None) -> ClusterResources | None:
    """Wait for a node per worker, or as many as the autoscaler can add. Return None if a node is lost meanwhile."""
    bundle = {"CPU": resources.compute_cpus_per_process(1)}
    for node_count in range(min(worker_count or resources.node_count, resources.max_node_count), 0, -1):
        replace(resources, max_node_count=node_count).validate_worker_count(worker_count or 1)
        outcome = wait_for_resources([bundle] * node_count, "STRICT_SPREAD")
        if outcome == "ready":
            return replace(get_cluster_resources(with_gpus=False), node_count=node_count)
        if outcome == "node lost":
            return None
    raise UserError(f"The autoscaler cannot add a node with {bundle} for a CPU worker; check CROSSRAY_NODE_GROUPS.")


def _call_on_assigned_device[T](function: Callable[[], T]) -> T:
    """Return `function()`, after checking that torch can use the GPU that Ray assigned to this worker, if any."""
    get_assigned_device()  # raises if torch cannot use the assigned GPU
    return function()
