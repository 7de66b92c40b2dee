"""Read which nodes an autoscaler may add to a cluster, and wait until it has added them."""

import logging
import os
import time
from collections import Counter
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from crossray.environment import read_seconds_variable
from crossray.errors import SystemFailure, UserError
from crossray_cluster import ray_compat

MIN_RESOURCE = 0.01  # enough to be scheduled on a node that has the resource
_GROUPS_VARIABLE = "CROSSRAY_NODE_GROUPS"
_TIMEOUT_VARIABLE = "CROSSRAY_NODE_TIMEOUT_SECONDS"
_DEFAULT_NODE_TIMEOUT_SECONDS = 900
_POLL_INTERVAL_SECONDS = 5
_LOG_INTERVAL_SECONDS = 60

logger = logging.getLogger(__name__)


class NodeGroup(BaseModel):
    """One entry of CROSSRAY_NODE_GROUPS: the resources of each node, and how many nodes the autoscaler may run."""

    model_config = ConfigDict(extra="forbid")

    cpus: int = Field(ge=1)
    gpus: int = Field(default=0, ge=0)
    max_nodes: int = Field(ge=0)


def read_node_groups() -> list[NodeGroup] | None:
    """Return the groups in CROSSRAY_NODE_GROUPS, or None if it is unset. Open-source Ray does not report them."""
    declaration = os.environ.get(_GROUPS_VARIABLE)
    if not declaration:
        return None
    try:
        return [group for group in TypeAdapter(list[NodeGroup]).validate_json(declaration) if group.max_nodes]
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(
            f"""{_GROUPS_VARIABLE} must be JSON such as [{{"cpus": 8, "gpus": 0, "max_nodes": 4}}]; """
            f"{'.'.join(map(str, detail['loc'])) or 'its value'}: {detail['msg']}."
        ) from None


def can_add_nodes() -> bool:
    """Return whether the cluster declares node groups or, without a declaration, has an autoscaler."""
    groups = read_node_groups()
    return ray_compat.has_autoscaler() if groups is None else bool(groups)


def list_node_resources() -> list[dict[str, float]]:
    """Return the total resources of each live node."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def list_lost_nodes() -> dict[str, str]:
    """Return the address of each node that died, by its id. A node that was removed for being idle is not lost."""
    import ray

    return {
        node["NodeID"]: node["NodeManagerAddress"]
        for node in ray.nodes()
        if not node["Alive"] and not ray_compat.was_removed_when_idle(node)
    }


def wait_for_resources(bundles: list[dict[str, float]], strategy: str) -> Literal["ready", "node lost", "infeasible"]:
    """Request the identical `bundles` as a placement group, which makes an autoscaler add nodes, and wait for them.

    The wait for resources that other jobs hold has no timeout. The wait for each missing node raises `SystemFailure`
    after CROSSRAY_NODE_TIMEOUT_SECONDS. The placement group is removed again, so nothing stays reserved.
    """
    import ray
    from ray.util.placement_group import placement_group, remove_placement_group

    totals = Counter[str]()
    for bundle in bundles:
        totals.update(bundle)
    min_node_count = len(bundles) if strategy == "STRICT_SPREAD" else 1
    timeout = read_seconds_variable(_TIMEOUT_VARIABLE, _DEFAULT_NODE_TIMEOUT_SECONDS)
    previously_lost = list_lost_nodes().keys()
    group, node_count = placement_group(bundles, strategy), 0
    start_time = last_progress_time = next_log_time = time.monotonic()
    try:
        while not group.wait(_POLL_INTERVAL_SECONDS):
            if list_lost_nodes().keys() - previously_lost:
                return "node lost"
            now = time.monotonic()
            eligible_nodes = [node for node in list_node_resources() if _fits_on_node(bundles[0], node)]
            has_capacity = len(eligible_nodes) >= min_node_count and all(
                sum(node[name] for node in eligible_nodes) >= amount for name, amount in totals.items()
            )
            if not has_capacity and ray_compat.is_placement_group_infeasible(group.id.hex()):
                return "infeasible"
            if has_capacity or len(eligible_nodes) > node_count:
                last_progress_time, node_count = now, len(eligible_nodes)
            request = _describe_request(totals, ray.available_resources(), min_node_count)
            if now - last_progress_time > timeout:
                raise SystemFailure(
                    f"The cluster added no node in {timeout:g} seconds, and the command needs {request}. Check "
                    f"the autoscaler with `ray status`, or raise {_TIMEOUT_VARIABLE}."
                )
            if now >= next_log_time:
                logger.warning("Waiting for %s, for %.0f s so far", request, now - start_time)
                next_log_time = now + _LOG_INTERVAL_SECONDS
    finally:
        remove_placement_group(group)
    return "ready"


def _fits_on_node(bundle: Mapping[str, float], node_resources: Mapping[str, float]) -> bool:
    """Return whether a node with `node_resources` has at least the amount of each resource in `bundle`."""
    return all(node_resources.get(name, 0) >= amount for name, amount in bundle.items())


def _describe_request(totals: Mapping[str, float], available: Mapping[str, float], node_count: int) -> str:
    """Describe the requested resource `totals` for a message, as in "8 CPUs (2 are free) on 2 nodes"."""
    amounts = " and ".join(
        f"{amount:g} {name}s ({available.get(name, 0):g} are free)"
        if amount > MIN_RESOURCE
        else f"a node with a {name}"
        for name, amount in totals.items()
    )
    return amounts + (f" on {node_count} nodes" if node_count > 1 else "")
