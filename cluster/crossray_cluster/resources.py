"""The capacity that a cluster has or can add, and how jobs and services share it."""

import math
from dataclasses import dataclass, replace

from crossray.errors import UserError
from crossray_cluster import ray_compat
from crossray_cluster.autoscaling import (
    MIN_RESOURCE,
    NodeGroup,
    can_add_nodes,
    list_node_resources,
    read_node_groups,
    wait_for_resources,
)

_ASSUMED_MAX_NODE_COUNT = 16  # under an autoscaler whose groups are not declared
_MAX_WORKERS_PER_CORE = 2


@dataclass(frozen=True)
class ClusterResources:
    """The capacity of the nodes that run workers: the GPU nodes if the cluster has or can add any, else all."""

    node_count: int
    cores_per_node: int  # of the smallest node
    gpu_count: int  # the free GPUs; 1 if all are reserved, since a job waits for one
    gpu_fraction: float = 1  # below 1 if only a fraction of a GPU is free, as beside a service
    max_node_count: int = 1  # once the autoscaler has added every node that it may
    max_gpu_count: int = 0
    autoscales: bool = False
    has_known_limits: bool = True  # False if `max_node_count` is assumed and `max_gpu_count` covers the current nodes

    @property
    def total_core_count(self) -> int:
        return self.node_count * self.cores_per_node

    def compute_threads_per_process(self, process_count: int) -> int:
        """Return the thread count for each of `process_count` processes that are spread over the nodes."""
        return max(1, self.cores_per_node // math.ceil(process_count / self.node_count))

    def compute_cpus_per_process(self, process_count: int) -> float:
        """Return the `num_cpus` that each of `process_count` processes reserves from Ray.

        It is half of the cores that the process uses, or a quarter on GPU nodes, so that a service and a job can share
        a node. Ray accepts a fraction only below 1.
        """
        cores_per_process = self.cores_per_node / math.ceil(process_count / self.node_count)
        cpus = cores_per_process * (0.25 if self.gpu_count else 0.5)
        return int(cpus) if cpus >= 1 else max(0.001, int(cpus * 1000) / 1000)

    def validate_worker_count(self, worker_count: int) -> None:
        """Raise `UserError` if `worker_count` workers would not fit on the cluster at its maximum size."""
        if self.gpu_count and worker_count > self.max_gpu_count:
            raise UserError(
                f"{worker_count} workers need a GPU each, and there can be at most {self.max_gpu_count}; "
                "lower resources.workers."
            )
        max_core_count = self.max_node_count * self.cores_per_node
        if worker_count > _MAX_WORKERS_PER_CORE * max_core_count:
            raise UserError(
                f"{worker_count} workers are too many for the {max_core_count} cores that the cluster can have; "
                f"set resources.workers to at most {_MAX_WORKERS_PER_CORE * max_core_count}."
            )


def get_cluster_resources(with_gpus: bool = True) -> ClusterResources:
    """Return the cluster's capacity, ignoring its GPUs unless `with_gpus`.

    If the cluster has no worker node and declares no groups, this first waits for the autoscaler to add a node.
    """
    groups = read_node_groups()
    while True:
        node_resources = list_node_resources()
        if groups or any(node.get("CPU") for node in node_resources):
            break
        if groups is not None or wait_for_resources([{"CPU": MIN_RESOURCE}], "PACK") == "infeasible":
            raise UserError("No node of the Ray cluster offers a CPU, and the cluster cannot add one.")
    free_gpus = [round(node.get("GPU", 0), 2) for node in ray_compat.list_available_resources_per_node()]
    return compute_capacity(node_resources, free_gpus, groups, can_add_nodes(), with_gpus)


def compute_capacity(
    node_resources: list[dict[str, float]],
    free_gpus: list[float],
    declared_groups: list[NodeGroup] | None,
    autoscales: bool,
    with_gpus: bool,
) -> ClusterResources:
    """Combine the live nodes and `declared_groups` into one capacity.

    `node_resources` has the total resources of each live node, and `free_gpus` its unreserved GPUs.
    """
    groups = declared_groups or []
    use_gpus = with_gpus and (any(node.get("GPU") for node in node_resources) or any(group.gpus for group in groups))
    worker_nodes = [node for node in node_resources if node.get("GPU" if use_gpus else "CPU")]
    groups = [group for group in groups if group.gpus or not use_gpus]
    core_counts = [node.get("CPU", 1) for node in worker_nodes] or [group.cpus for group in groups]
    has_known_limits = declared_groups is not None or not autoscales
    node_limit = sum(group.max_nodes for group in groups) if has_known_limits else _ASSUMED_MAX_NODE_COUNT
    capacity = ClusterResources(
        node_count=max(1, len(worker_nodes)),
        cores_per_node=max(1, int(min(core_counts))),
        gpu_count=0,
        max_node_count=max(len(worker_nodes), node_limit),
        autoscales=autoscales,
        has_known_limits=has_known_limits,
    )
    if not use_gpus:
        return capacity
    live_gpu_count = sum(node["GPU"] for node in worker_nodes)
    declared_gpu_count = sum(group.gpus * group.max_nodes for group in groups)
    idle_gpu_count = sum(map(int, free_gpus))
    can_add_gpu_node = has_known_limits and node_limit > len(worker_nodes)
    return replace(
        capacity,
        gpu_count=max(1, idle_gpu_count),
        gpu_fraction=1 if idle_gpu_count or can_add_gpu_node else max(free_gpus, default=0) or 1,
        max_gpu_count=int(max(live_gpu_count, declared_gpu_count)),
    )
