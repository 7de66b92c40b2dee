"""Jobs and a service under Ray's real autoscaler, from a head without CPUs. All tests use the same cluster."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from threading import Event

import pytest

from crossray_serve.controller.deployment import CONTROLLER_NAME
from helpers.autoscaler import AutoscalingCluster
from helpers.cli_process import CliProcess, run_cli
from helpers.isolated_nodes import enter_network_namespace, find_processes
from helpers.workspace import WorkspaceHarness
from stack import LocalServices

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.timeout(1200)]

MAX_WORKER_COUNT = 2
# Longer than the pauses between a job's stages, during which it reserves nothing.
IDLE_TIMEOUT_SECONDS = 15
SERVING_SETTINGS = ["--set=target_ongoing_requests=1", "--set=upscale_delay_s=0", "--set=queue_seconds=60"]
CORRUPT_ROUTING_STATE_SCRIPT = """
import time, ray
from crossray_serve.routing.state_store import RoutingStateStore
ray.init()  # joins RAY_ADDRESS
ray.get(RoutingStateStore("shop").start_actor().write_state.remote(time.time_ns() // 1000, b"another format"))
"""


@pytest.fixture(scope="module")
def cluster(server_binaries, shared_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("autoscaler")
    with enter_network_namespace(), LocalServices(shared_directory) as services:
        services.start_postgres()
        services.start_mlflow()
        variables = {"MLFLOW_TRACKING_URI": services.environment["MLFLOW_TRACKING_URI"]}
        with AutoscalingCluster(directory, {"CPU": 1}, MAX_WORKER_COUNT, IDLE_TIMEOUT_SECONDS, **variables) as cluster:
            yield cluster
        assert not cluster.blocked_hosts_path.exists(), cluster.blocked_hosts_path.read_text()


def run_job(cluster, *arguments, **options):
    return run_cli(cluster.directory, "submit", "--", *arguments, timeout=500, **cluster.variables, **options)


def wait_until(cluster, condition):
    """Call `condition` about once a second until it is true, since requests to the dashboard cost CPU time."""
    cluster.wait_until(lambda: condition() or time.sleep(1))


def count_text_replicas(cluster):
    """Return the number of running replicas of each release's text encoder."""
    deployments = [details["deployments"].get("text") for details in cluster.get_applications().values()]
    return [sum(replica["state"] == "RUNNING" for replica in text["replicas"]) for text in deployments if text]


@contextmanager
def generate_load(cluster, client_count, interval_seconds=0.0):
    """Send requests in the background, and yield the set of versions that answer. Every request must succeed."""
    stop_event, versions, text_indices = Event(), set(), count()

    def send_requests():
        while not stop_event.wait(interval_seconds):
            texts = [f"stripe number {next(text_indices)}" for _ in range(64)]
            response = cluster.service.post("/v1/embeddings", json={"input": texts})
            assert response.status_code == 200, response.text
            versions.add(response.json()["release"]["version"])

    with ThreadPoolExecutor(client_count) as executor:
        clients = [executor.submit(send_requests) for _ in range(client_count)]
        try:
            yield versions
        finally:
            stop_event.set()
        for client in clients:
            client.result()


def check_recovery_from_corrupt_routing_state(cluster):
    """Check that a new controller that cannot parse the state replaces the encoders without a failed request."""

    def list_encoder_applications():
        return set(cluster.get_applications()) - {"shop"}

    previous_applications = list_encoder_applications()
    [controller] = find_processes(cluster.list_processes(), f"shop:{CONTROLLER_NAME}")
    with generate_load(cluster, 1, interval_seconds=1):
        controller.suspend()  # otherwise it would write its state again
        argv_prefix = [sys.executable, "-c", CORRUPT_ROUTING_STATE_SCRIPT]
        variables = {**cluster.variables, "RAY_ADDRESS": "127.0.0.1:6379"}
        with CliProcess(cluster.directory, argv_prefix=argv_prefix, **variables) as writer:
            assert writer.process.wait(120) == 0, writer.stderr_path.read_text()
        controller.kill()
        wait_until(cluster, lambda: not previous_applications & list_encoder_applications())
    assert len(list_encoder_applications()) == 2


def test_job_on_an_idle_cluster_adds_workers_that_are_removed_afterwards(cluster, synthetic_parquet, siglip_checkpoint):
    wait_until(cluster, lambda: cluster.count_workers() == 0)
    arguments = ["run", synthetic_parquet, "--name=bars", "--base", siglip_checkpoint, "--epochs=2", "--no-serve"]
    arguments += ["--set=learning_rate=3e-3", "--set=batch_size=15"]
    # The autoscaler reports three nodes as infeasible, so the three workers share two.
    assert run_job(cluster, *arguments, "--workers=3")["champion"] == 1
    wait_until(cluster, lambda: cluster.count_workers() == 0)


def test_service_scales_up_rolls_out_at_its_maximum_size_and_scales_down(
    cluster, base_model, fine_tuned_model, monkeypatch
):
    monkeypatch.setenv("CROSSRAY_HOME", str(cluster.directory / "workspace"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", cluster.variables["MLFLOW_TRACKING_URI"])
    harness = WorkspaceHarness(cluster.directory, base_model)
    harness.promote(harness.register_version(base_model))
    second_version = harness.register_version(fine_tuned_model)
    wait_until(cluster, lambda: cluster.count_workers() == 0)

    run_job(cluster, "deploy", "shop", *SERVING_SETTINGS)
    assert len(cluster.service.post("/v1/search", json={"text": "a red bar"}).json()["hits"]) == 10
    assert cluster.count_workers() == 1
    with generate_load(cluster, 6):
        wait_until(cluster, lambda: count_text_replicas(cluster) == [MAX_WORKER_COUNT])
    assert cluster.count_workers() == MAX_WORKER_COUNT

    with generate_load(cluster, 1, interval_seconds=1) as versions:
        harness.promote(second_version, force=True)
        cluster.wait_until(lambda: 2 in versions)
    wait_until(cluster, lambda: len(count_text_replicas(cluster)) == 1)
    assert count_text_replicas(cluster) == [MAX_WORKER_COUNT]

    check_recovery_from_corrupt_routing_state(cluster)
    run_job(cluster, "undeploy", "shop")
    wait_until(cluster, lambda: cluster.count_workers() == 0)


def test_declared_groups_reject_more_workers_than_they_can_hold(cluster, synthetic_parquet, siglip_checkpoint):
    groups = json.dumps([{"cpus": 1, "gpus": 1, "max_nodes": 2}])
    arguments = ["train", synthetic_parquet, "--name=oversized", "--base", siglip_checkpoint, "--workers=3"]
    error = run_job(cluster, *arguments, expected_exit_code=2, CROSSRAY_NODE_GROUPS=groups)["error"]
    assert "3 workers need a GPU each, and there can be at most 2" in error["message"]
