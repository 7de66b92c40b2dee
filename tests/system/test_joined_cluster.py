"""Commands on a Ray cluster that is already running, joined through RAY_ADDRESS."""

import sys

import httpx
import pytest

from helpers.cli_process import CliProcess, find_free_port, run_cli
from helpers.workspace import WorkspaceHarness

HEAD_SCRIPT = """
import json, os, time
from crossray_cluster.session import RaySession
with RaySession() as session:
    session.start()
    import ray
    names = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    address = ray.get_runtime_context().gcs_address
    print(json.dumps({"RAY_ADDRESS": address, **{name: os.environ[name] for name in names}}), flush=True)
    time.sleep(600)
"""
MISCONFIGURED_HEAD_SCRIPT = """
import json, time
from crossray.environment import configure_process
configure_process()
import ray
ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False, object_store_memory=2**28)
print(json.dumps({"RAY_ADDRESS": ray.get_runtime_context().gcs_address}), flush=True)
time.sleep(600)
"""
MLFLOW_SCRIPT = """
import os, sys
from crossray.environment import configure_process
configure_process()
os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
options = ["--backend-store-uri", "sqlite:///server.db", "--workers", "1", "--port", sys.argv[1]]
os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", *options])
"""
OVERSIZED_REQUEST_SCRIPT = """
import ray
from crossray_cluster.autoscaling import wait_for_resources
ray.init()  # joins RAY_ADDRESS
wait_for_resources([{"CPU": 64}], "PACK")
"""


def start_script(directory, script, *arguments, **environment):
    return CliProcess(directory, *arguments, argv_prefix=[sys.executable, "-c", script], **environment)


def is_reachable(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.fixture
def cluster_with_mlflow(tmp_path):
    """The environment that joins a running Ray head and MLflow server, and the process of that server."""
    port = find_free_port()
    with start_script(tmp_path, HEAD_SCRIPT) as head, start_script(tmp_path, MLFLOW_SCRIPT, port) as mlflow_server:
        mlflow_server.wait_until(lambda: is_reachable(f"http://127.0.0.1:{port}/health"))
        yield {**head.read_result(), "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"}, mlflow_server


@pytest.fixture(scope="module")
def misconfigured_cluster(tmp_path_factory):
    """The environment that joins a head without Ray's token, which offers a GPU that torch cannot see."""
    directory = tmp_path_factory.mktemp("misconfigured")
    (directory / "user").mkdir()
    (directory / "user" / "ray_bootstrap_config.yaml").write_text("{}")  # disables the cloud metadata probe
    variables = {"RAY_AUTH_MODE": "disabled", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "CUDA_VISIBLE_DEVICES": "99"}
    with start_script(directory, MISCONFIGURED_HEAD_SCRIPT, RAY_worker_niceness="0", **variables) as head:
        yield {**variables, **head.read_result()}


@pytest.mark.slow
def test_service_survives_an_mlflow_outage_and_leaves_the_cluster_on_exit(
    cluster_with_mlflow, tmp_path, synthetic_parquet, siglip_checkpoint
):
    (environment, mlflow_server), port = cluster_with_mlflow, find_free_port()
    arguments = ["run", synthetic_parquet, "--name", "bars", "--base", siglip_checkpoint, "--epochs", 0, "--port", port]
    with CliProcess(tmp_path, *arguments, **environment) as command:
        url = command.read_result()["url"]
        conflict = run_cli(tmp_path, "serve", "bars", "--port", find_free_port(), expected_exit_code=2, **environment)
        assert f"--port {port}" in conflict["error"]["message"]
        mlflow_server.__exit__()
        command.wait_until(lambda: "MLflow" in (httpx.get(f"{url}/readyz", trust_env=False).json()["problem"] or ""))
        assert run_cli(tmp_path, "remove", "bars", "red-top-0", **environment)["removed"] == 1
        response = httpx.post(f"{url}/v1/search", json={"text": "red", "k": 300}, trust_env=False, timeout=60)
        assert len(response.json()["hits"]) == 239
        command.process.terminate()
        command.wait_for_exit()
    with pytest.raises(httpx.TransportError):
        httpx.get(url, trust_env=False)
    assert not (tmp_path / "workspace" / "mlflow.db").exists()


def test_unreachable_mlflow_server_fails_with_one_message(tmp_path):
    variables = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{find_free_port()}", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    error = run_cli(tmp_path, "status", "bars", expected_exit_code=1, **variables)["error"]
    assert "MLFLOW_TRACKING_URI" in error["message"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["auto", "fp32"])  # "auto" fails in the hardware query, and "fp32" in the actor
def test_assigned_gpu_that_torch_cannot_see_is_an_error(
    misconfigured_cluster, tmp_path, synthetic_parquet, siglip_checkpoint, precision
):
    arguments = ["embed", siglip_checkpoint, synthetic_parquet, tmp_path / "output", f"--set=precision={precision}"]
    error = run_cli(tmp_path, *arguments, expected_exit_code=1, **misconfigured_cluster)["error"]
    assert "finds no CUDA device" in error["message"]


@pytest.mark.slow
def test_deploy_rejects_a_cluster_without_a_token(misconfigured_cluster, tmp_path, base_model, monkeypatch):
    monkeypatch.setenv("CROSSRAY_HOME", str(tmp_path / "workspace"))
    harness = WorkspaceHarness(tmp_path, base_model)
    harness.promote(harness.register_version(base_model))
    result = run_cli(tmp_path, "deploy", "shop", expected_exit_code=2, CROSSRAY_API_KEY="key", **misconfigured_cluster)
    assert "RAY_AUTH_MODE=token" in result["error"]["message"]


@pytest.mark.slow
def test_wait_for_a_missing_node_times_out(misconfigured_cluster, tmp_path):
    variables = {**misconfigured_cluster, "CROSSRAY_NODE_TIMEOUT_SECONDS": "2"}
    with start_script(tmp_path, OVERSIZED_REQUEST_SCRIPT, **variables) as command:
        command.process.wait(120)
    assert "The cluster added no node in 2 seconds" in command.stderr_path.read_text()
