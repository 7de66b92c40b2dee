"""Fails if Ray drops a private name that `ray_compat` uses, or if any other module uses one."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

from crossray_cluster import ray_compat

COMPAT_FILE = Path(ray_compat.__file__).resolve()
PROJECT_ROOT = Path(__file__).resolve().parents[3]
SOURCE_DIRECTORIES = ("platform", "cluster", "jobs", "serve")
# A component that starts with one underscore, or a package that Ray does not document as public.
PRIVATE_NAME = re.compile(r"\._(?!_)|^ray\.(experimental|core|dashboard|autoscaler|air|train\.v2|serve\.context)\b")
# Private or deprecated names that are reached through an object, an argument or a string instead of an import.
PRIVATE_TOKEN = re.compile(r"\._init\(|\._topology\b|__internal_head__|\bray_remote_args\b|\.worker_group\b")


def list_ray_names(source):
    """Return the dotted names under `ray` that `source` imports, or reads as attributes of what it imports."""
    tree, names, bindings = ast.parse(source), set(), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
            bindings |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            imported = {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
            names |= set(imported.values())
            bindings |= imported
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", expression := ast.unparse(node)):
            root, _, attributes = expression.partition(".")
            names.add(f"{bindings.get(root, root)}.{attributes}")
    return sorted(name for name in names if name.startswith("ray."))


def resolve_name(dotted_name):
    """Return the object called `dotted_name`, importing submodules where an attribute does not exist yet."""
    value, path = importlib.import_module("ray"), "ray"
    for component in dotted_name.split(".")[1:]:
        path += f".{component}"
        value = getattr(value, component) if hasattr(value, component) else importlib.import_module(path)
    return value


def test_only_ray_compat_uses_private_ray_names():
    files = [file for directory in SOURCE_DIRECTORIES for file in (PROJECT_ROOT / directory).rglob("*.py")]
    assert COMPAT_FILE.name in {file.name for file in files}
    violations = []
    for file in files:
        if file.name != COMPAT_FILE.name:
            source = file.read_text()
            names = [*filter(PRIVATE_NAME.search, list_ray_names(source)), *PRIVATE_TOKEN.findall(source)]
            violations += [f"{file.relative_to(PROJECT_ROOT)}: {name}" for name in names]
    assert violations == []


@pytest.mark.parametrize(
    "source",
    [
        "from ray._private import state",
        "import ray\nray._private.worker.global_worker",
        "from ray import serve\nserve.context._get_global_client()",
        "def load():\n    from ray.train.v2.api.config import RunConfig",
        "from ray.experimental import internal_kv",
    ],
)
def test_private_name_scan_detects_each_kind_of_use(source):
    assert any(map(PRIVATE_NAME.search, list_ray_names(source)))


@pytest.mark.parametrize("name", list_ray_names(COMPAT_FILE.read_text()))
def test_name_that_ray_compat_uses_exists(name):
    resolve_name(name)


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.node.Node.kill_log_monitor",
        "ray._raylet.AuthenticationTokenLoader.reset_cache",
        "ray._raylet.InnerGcsClient.get_cluster_status",
        "ray.data._internal.execution.execution_callback.ExecutionCallback.on_execution_step",
        "ray.serve.handle.DeploymentHandle._init",
        "ray.train.torch.TorchConfig.backend_cls",
        "ray.train.torch.config._TorchBackend.on_start",
        "ray.train.v2._internal.execution.worker_group.WorkerGroup.execute_single_async",
    ],
)
def test_method_that_ray_compat_calls_or_overrides_exists(name):
    resolve_name(name)


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("ray._private.services.get_node_ip_address", "ray_constants.ENABLE_RAY_CLUSTER"),
        ("ray._private.node", "self.all_processes"),
        ("ray.serve.delete", "_blocking"),
        ("ray.serve._private.client", "def get_serve_details("),
        ("ray.serve._private.client", "def http_config("),
        ("ray._private.worker", "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"),
        ("ray._common.constants", ray_compat.HEAD_NODE_RESOURCE.removeprefix("node:")),
        ("ray.data._internal.execution.streaming_executor", "self._topology"),
        ("ray.data._internal.execution.streaming_executor", ".on_execution_step(self)"),
        ("ray.data._internal.execution.interfaces.op_runtime_metrics", "num_outputs_taken"),
        ("ray.data._internal.execution.interfaces.op_runtime_metrics", "num_tasks_submitted"),
        ("ray.data.Dataset.map_batches", "**ray_remote_args"),
        ("ray.serve._private.handle_options", "_run_router_in_separate_loop"),
        ("ray.serve._private.replica", "add_port_to_grpc_server("),
        ("ray.serve._private.replica", "[::]"),
    ],
)
def test_ray_still_uses_what_ray_compat_patches_or_reads(name, expected_text):
    assert expected_text in inspect.getsource(resolve_name(name))


@pytest.mark.parametrize(("variable", "constant"), ray_compat.IMPORT_TIME_CONSTANTS.items())
def test_import_time_constant_is_reloaded_and_restored(variable, constant, monkeypatch):
    constants = resolve_name("ray._private.ray_constants")
    assert variable in inspect.getsource(constants)
    original_value = getattr(constants, constant)
    monkeypatch.setenv(variable, "0" if original_value else "1")
    with ray_compat.reload_import_time_constants():
        assert getattr(constants, constant) != original_value
    assert getattr(constants, constant) == original_value


def test_cluster_status_has_the_fields_that_ray_compat_reads():
    status = resolve_name("ray.core.generated.autoscaler_pb2.GetClusterStatusReply")()
    assert status.cluster_resource_state.node_states.add().instance_id == ""
    assert status.autoscaling_state.infeasible_gang_resource_requests.add().details == ""
