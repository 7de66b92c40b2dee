"""Run a function on every node of a cluster, and check that each node reaches what a job needs."""

from collections.abc import Callable
from typing import Any

from crossray.errors import SystemFailure, UserError
from crossray.logs import log_suppressed
from crossray.storage import StoragePath, create_probe, is_remote
from crossray.workspace import Workspace
from crossray_cluster.autoscaling import MIN_RESOURCE, wait_for_resources
from crossray_cluster.runtime import shared_runtime


def list_alive_nodes() -> dict[str, str]:
    """Return the address of each live node, by its id. `ray.util.state.list_nodes` would need the dashboard."""
    import ray

    return {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}


def run_on_all_nodes(function: Callable[..., Any], *arguments: object) -> dict[str, Any]:
    """Return the result of `function(*arguments)` on each node, by the node's address.

    A node that has died blocks this call until Ray detects the failure, and is omitted from the result.
    """
    import ray
    from ray.exceptions import RayError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    options: dict[str, Any] = {"num_cpus": 0, "max_retries": 0, "runtime_env": shared_runtime.get_runtime_env()}
    task: Any = ray.remote(**options)(function)
    calls = []
    for node_id, address in list_alive_nodes().items():
        affinity = NodeAffinitySchedulingStrategy(node_id, soft=False)
        calls.append((address, task.options(scheduling_strategy=affinity).remote(*arguments)))
    results = {}
    for address, reference in calls:
        with log_suppressed(f"The node {address} did not respond", RayError):
            try:
                results[address] = ray.get(reference)
            except RayTaskError as error:
                raise UserError(f"The node {address} cannot run Crossray: {error.cause}") from None
    return results


def wait_for_failure_detection() -> None:
    """Block until Ray has marked every node that no longer responds as dead."""
    run_on_all_nodes(_do_nothing)


def _do_nothing() -> None:
    """Return at once. A task that runs this function only tests whether its node responds."""
    pass


def get_path_errors(path: StoragePath, should_exist: bool = True) -> dict[str, str | None]:
    """Check on every node that `path.exists()` equals `should_exist`, and return the results by node address.

    A result is None where the check passes, and an error message otherwise. If `path` is on a local disk and the
    cluster has no worker node, this first waits for one, since the head's disk says nothing about a worker's.
    """
    import ray

    if not is_remote(path) and not ray.cluster_resources().get("CPU"):
        wait_for_resources([{"CPU": MIN_RESOURCE}], "PACK")
    return run_on_all_nodes(_get_path_error, path, should_exist)


def _get_path_error(path: StoragePath, should_exist: bool) -> str | None:
    """Return None if `path.exists()` equals `should_exist` on this node, and an error message otherwise."""
    try:
        return None if path.exists() == should_exist else "it does not exist there"
    except (SystemFailure, OSError) as error:
        return str(error)


def require_ray_token(is_enabled: bool) -> None:
    """Raise `UserError` unless Ray's token authentication `is_enabled`, which a deployed service requires."""
    if not is_enabled:
        raise UserError(
            "This cluster runs without Ray's token, which is the only authentication on the replicas' gRPC ports. "
            "Start every node with RAY_AUTH_MODE=token and the same RAY_AUTH_TOKEN."
        )


def check_workspace_is_shared(workspace: Workspace, can_add_nodes: bool) -> None:
    """Raise `UserError` if a node cannot reach `workspace`, or if several nodes would share a SQLite registry."""
    root = workspace.root
    with create_probe(root) as (probe_path, should_exist):
        errors = get_path_errors(probe_path, should_exist)
    if is_remote(root):
        remedy = "secrets are never sent to nodes, so each node needs its own AWS credentials"
    else:
        remedy = "set CROSSRAY_HOME to an s3:// address, or to a directory that every node mounts at the same path"
    for address, error in errors.items():
        if error:
            raise UserError(f"The node {address} does not reach the workspace {root} ({error}); {remedy}.")
    if workspace.tracking_uri.startswith("sqlite") and (len(list_alive_nodes()) > 1 or can_add_nodes):
        raise UserError("Several nodes cannot share a SQLite registry; set MLFLOW_TRACKING_URI to an MLflow server.")
