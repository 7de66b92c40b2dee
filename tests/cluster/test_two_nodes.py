"""Two Ray nodes that share only SeaweedFS and an MLflow server on PostgreSQL. All tests use the same cluster."""

import json
import re
import shlex
import time

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from crossray import load
from crossray.registry import versions
from crossray.registry.client import get_mlflow_client
from crossray.storage import release_all_shared_locks
from crossray.storage.s3.path import S3Path
from crossray.workspace import Workspace
from crossray_jobs import remove_items
from crossray_serve.controller.deployment import CONTROLLER_NAME
from helpers import synthetic_data
from helpers.cli_process import CliProcess
from helpers.isolated_nodes import (
    HEAD_ADDRESS,
    SERVICES_ADDRESS,
    WORKER_ADDRESS,
    IsolatedNodes,
    enter_network_namespace,
    find_processes,
)
from helpers.manifests import FIRST_RELEASE_COMMAND, MLFLOW_COMMAND, RETRAIN_COMMAND, SERVE_CONFIG
from stack import BUCKET, LocalServices

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.timeout(1200)]

DASHBOARD_URL, SERVICE_URL = f"http://{HEAD_ADDRESS}:8265", f"http://{HEAD_ADDRESS}:8000"
BUCKET_ROOT = S3Path(BUCKET)
BASE_MODEL, DATA = f"{BUCKET_ROOT}/base", f"{BUCKET_ROOT}/photos/bars.parquet"
BASE_OPTION = f"--base={BASE_MODEL}"
SETTINGS = ["--set=batch_size=14", "--set=learning_rate=3e-3", "--set=patience=99", "--set=precision=fp32"]
MLFLOW_OUTAGE_SECONDS = 60
# Logs how many nodes take part in each step. On two nodes it slows down after the first epoch, so that the run is
# still in progress when the test kills one.
CUSTOM_METHOD = """
import time
import ray
import torch
from crossray.methods.contrastive import Contrastive

class Slow(Contrastive):
    step_count = 0

    def forward(self, batch):
        addresses = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(addresses, ray.util.get_node_ip_address())
        self.step_count += 1
        if len(addresses) > 1 and self.step_count > 20:
            time.sleep(8)
        return {**super().forward(batch), "nodes": torch.tensor(float(len(set(addresses))))}
"""


class ClusterHarness:
    """Runs commands and HTTP requests against the cluster, from the submitting machine's `directory`."""

    def __init__(self, services, nodes, directory):
        self.services, self.nodes, self.directory = services, nodes, directory
        self.environment = {
            **services.environment,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": nodes.token,
            "CROSSRAY_API_KEY": nodes.api_key,
            "PYTHONPATH": str(directory),
        }
        self.dashboard = create_client(DASHBOARD_URL, nodes.token)
        self.service = create_client(SERVICE_URL, nodes.api_key)

    def start_command(self, *arguments, **environment):
        return CliProcess(self.directory, *arguments, **{**self.environment, **environment})

    def run_command(self, *arguments, expected_exit_code=0, **environment):
        with self.start_command(*arguments, **environment) as command:
            command.wait_for_exit(expected_exit_code)
            return command.read_result()

    def start_job(self, *arguments):
        return self.start_command("submit", "--address", DASHBOARD_URL, "--", *arguments)

    def run_job(self, *arguments, **options):
        return self.run_command("submit", "--address", DASHBOARD_URL, "--", *arguments, **options)

    def get_applications(self):
        return self.dashboard.get("/api/serve/applications/").json()["applications"]

    def search_service(self):
        response = self.service.post("/v1/search", json={"text": "a red bar at the top", "k": 5})
        assert response.status_code == 200, response.text
        return response.json()


def create_client(url, bearer_token):
    return httpx.Client(base_url=url, headers={"Authorization": f"Bearer {bearer_token}"}, timeout=120, trust_env=False)


def wait_until(condition, timeout=300):
    """Call `condition` once a second until it is true."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(1)


@pytest.fixture(scope="module")
def running_cluster(server_binaries, shared_directory, tmp_path_factory, siglip_checkpoint, synthetic_parquet):
    with (
        enter_network_namespace(),
        LocalServices(shared_directory, SERVICES_ADDRESS) as services,
        pytest.MonkeyPatch.context() as patch,
    ):
        directory = tmp_path_factory.mktemp("submitter")
        credentials = {name: value for name, value in services.environment.items() if "ACCESS_KEY" in name}
        services.start_s3()
        services.start_postgres()
        services.start_mlflow(tuple(MLFLOW_COMMAND))
        for name, value in {**services.environment, "CROSSRAY_COPIES": str(directory / "download_cache")}.items():
            patch.setenv(name, value)
        for file in siglip_checkpoint.iterdir():
            (BUCKET_ROOT / "base" / file.name).upload_file(file)
        (BUCKET_ROOT / "photos" / "bars.parquet").upload_file(synthetic_parquet)
        with IsolatedNodes(shared_directory, tmp_path_factory.getbasetemp(), credentials) as nodes:
            nodes.start_node(HEAD_ADDRESS)
            nodes.start_node(WORKER_ADDRESS)
            yield ClusterHarness(services, nodes, directory)
        release_all_shared_locks()


@pytest.fixture
def cluster(running_cluster):
    """The cluster with both nodes, even if an earlier test has killed one."""
    running_cluster.nodes.start_node(WORKER_ADDRESS)
    return running_cluster


@pytest.fixture(scope="module")
def first_release(running_cluster):
    """The finished RayJob that makes photos/1 the champion, and a second training job that ran at the same time."""
    running_cluster.nodes.start_node(WORKER_ADDRESS)
    (running_cluster.directory / "job.yaml").write_text("training: {epochs: 6}\n")
    release_arguments = [*shlex.split(FIRST_RELEASE_COMMAND), BASE_OPTION, *SETTINGS, "--config", "job.yaml"]
    with (
        running_cluster.start_job(*release_arguments) as release_job,
        running_cluster.start_job("train", DATA, "--name=other", BASE_OPTION, *SETTINGS, "--epochs=1") as other_job,
    ):
        other_job.wait_for_exit()
        release_job.wait_for_exit()
    return release_job, other_job


@pytest.mark.parametrize(
    ("arguments", "environment", "expected_message"),
    [
        (["prepare", "local.parquet"], {}, "the machine that submitted"),
        (["embed", "photos", DATA, "vectors"], {}, "would be lost"),
        (["train", DATA, "--nmae", "x"], {}, "--nmae"),
        (["train", DATA, "--name=x", BASE_OPTION, "--workers=64"], {}, "too many for the 2 cores"),
        (["status", "x"], {"CROSSRAY_HOME": ""}, f"{WORKER_ADDRESS} does not reach the workspace"),
        (["train", DATA, "--name=x", BASE_OPTION], {"MLFLOW_TRACKING_URI": "sqlite:///x.db"}, "SQLite"),
        (["status", "x"], {"RAY_AUTH_TOKEN": "invalid"}, "token"),
    ],
)
def test_submit_rejects_an_invalid_job_with_its_cause(cluster, arguments, environment, expected_message):
    (cluster.directory / "local.parquet").touch()
    assert expected_message in cluster.run_job(*arguments, expected_exit_code=2, **environment)["error"]["message"]


def test_rayjob_trains_on_both_nodes_and_promotes_a_champion(first_release):
    job, _ = first_release
    assert job.read_result()["champion"] == 1
    assert job.stderr_path.read_text().count("After epoch 6") == 1
    version = versions.get_version(Workspace.current(), "photos", 1)
    assert version.source.startswith(f"{BUCKET_ROOT}/workspace/artifacts/")
    assert float(version.tags[versions.TEST_RECALL_TAG]) > 70


def test_concurrent_jobs_that_each_use_both_nodes_finish(first_release):
    for job in first_release:
        assert "Training on 2 workers; the cluster has 2 nodes" in job.stderr_path.read_text()
    assert first_release[1].read_result()["version"] == 1


def test_deployed_service_survives_a_controller_crash_a_refresh_and_a_redeployment(cluster, first_release):
    assert cluster.run_job("deploy", "photos")["url"] == SERVICE_URL
    hits = cluster.search_service()["hits"]
    assert sum(hit["id"].startswith("red-top") for hit in hits) >= 3
    assert httpx.get(SERVICE_URL + hits[0]["thumbnail"], trust_env=False).headers["content-type"] == "image/jpeg"
    assert httpx.post(f"{SERVICE_URL}/v1/search", json={"text": "red"}, trust_env=False).status_code == 401
    assert "haproxy" in {process.name() for process in cluster.nodes.list_processes()}
    assert len(set(re.findall(r'ingress="(\w+)"', cluster.service.get("/metrics").text))) == 2
    assert remove_items("photos", [hits[0]["id"]]).removed == 1
    assert hits[0]["id"] not in [hit["id"] for hit in cluster.search_service()["hits"]]

    [controller] = find_processes(cluster.nodes.list_processes(), f"photos:{CONTROLLER_NAME}")
    controller.kill()
    new_rows = synthetic_data.write_parquet(
        cluster.directory / "new.parquet", synthetic_data.generate_bar_rows(11)[-3:]
    )
    (BUCKET_ROOT / "photos" / "new.parquet").upload_file(new_rows)
    _, *retrain_arguments = [argument.replace("crossray-head-svc", HEAD_ADDRESS) for argument in RETRAIN_COMMAND]
    # The gate rejects the pretrained model, and the job refreshes the champion's index.
    with cluster.start_command(*retrain_arguments, BASE_OPTION, "--epochs=0") as job:
        wait_until(lambda: cluster.search_service()["release"]["snapshot"] == 2)
        job.wait_for_exit()
    assert job.read_result()["champion"] == 1

    previous_applications = set(cluster.get_applications())
    with cluster.start_job("deploy", "photos", "--set=max_batch_size=8") as job:
        wait_until(lambda: cluster.search_service() and job.process.poll() is not None)
        job.wait_for_exit()
    assert len(set(cluster.get_applications()) - previous_applications) == 2
    assert cluster.run_job("undeploy", "photos")["name"] == "photos"
    with pytest.raises(httpx.TransportError):
        cluster.search_service()


def test_rayservice_config_serves_the_champion(cluster, first_release):
    # In Kubernetes, the pods have these variables.
    variables = {name: value for name, value in cluster.services.environment.items() if "ACCESS_KEY" not in name}
    [application] = SERVE_CONFIG["applications"]
    config = {**SERVE_CONFIG, "applications": [{**application, "runtime_env": {"env_vars": variables}}]}
    cluster.dashboard.put("/api/serve/applications/", json=config).raise_for_status()

    def is_running():
        details = cluster.get_applications()["photos"]
        assert details["status"] != "DEPLOY_FAILED", details
        return details["status"] == "RUNNING"

    wait_until(is_running)
    assert cluster.search_service()["release"]["version"] == 1
    cluster.dashboard.delete("/api/serve/applications/").raise_for_status()
    wait_until(lambda: not find_processes(cluster.nodes.list_processes(), "ray::Serve"))


def test_training_and_embedding_survive_a_dead_node_and_an_mlflow_outage(cluster):
    (cluster.directory / "custom_method.py").write_text(CUSTOM_METHOD)
    texts = [f"number {index}" for index in range(40_000)]
    item_ids = [str(index) for index in range(len(texts))]
    pq.write_table(pa.table({"id": item_ids, "caption": texts}), cluster.directory / "texts.parquet")
    (BUCKET_ROOT / "texts.parquet").upload_file(cluster.directory / "texts.parquet")
    cache_directory = BUCKET_ROOT / "workspace" / "cache"
    train_arguments = ["train", DATA, "--name=resumed", BASE_OPTION, *SETTINGS, "--epochs=5"]
    train_arguments += ["--method=custom_method:Slow", "--set=checkpoint_seconds=1"]
    embed_arguments = ["embed", BASE_MODEL, f"{BUCKET_ROOT}/texts.parquet", f"{BUCKET_ROOT}/vectors"]
    embed_arguments += ["--workers=2", "--image-column=none", *SETTINGS]

    with cluster.start_job(*train_arguments) as train_job:
        train_job.wait_until(lambda: "After epoch 1" in train_job.stderr_path.read_text())
        initial_file_count = len(cache_directory.list_files())
        with cluster.start_job(*embed_arguments) as embed_job:
            embed_job.wait_until(lambda: len(cache_directory.list_files()) > initial_file_count + 10)
            cluster.nodes.kill_node(WORKER_ADDRESS)
            cluster.services.stop_service("mlflow")
            outage_end_time = time.monotonic() + MLFLOW_OUTAGE_SECONDS
            try:  # the run resumes and ends during the outage, and then waits to register its model
                train_job.wait_until(
                    lambda: "Waiting up to" in train_job.stderr_path.read_text() and time.monotonic() > outage_end_time
                )
            finally:
                cluster.services.start_mlflow()
            embed_job.wait_for_exit()
        train_job.wait_for_exit()

    train_log = train_job.stderr_path.read_text()
    for message in (f"Lost the node {WORKER_ADDRESS}", "Training on 1 workers", "Resuming at step"):
        assert message in train_log
    workspace = Workspace.current()
    client = get_mlflow_client(workspace)
    [run] = client.search_runs([client.get_experiment_by_name("resumed").experiment_id])
    assert (run.info.status, run.info.run_id) == ("FINISHED", versions.get_version(workspace, "resumed", 1).run_id)
    node_counts = sorted(
        (point.step, point.value) for point in client.get_metric_history(run.info.run_id, "slow.nodes")
    )
    assert {step for step, _ in node_counts} == set(range(1, node_counts[-1][0] + 1))
    assert (node_counts[0][1], node_counts[-1][1]) == (2, 1)

    assert f"Lost the node {WORKER_ADDRESS}" in embed_job.stderr_path.read_text()
    output_files = sorted((BUCKET_ROOT / "vectors").glob("part-*"))
    table = pa.concat_tables(pq.read_table(file.open("rb")) for file in output_files)
    assert table["id"].to_pylist() == item_ids
    vectors = table["text_vectors"].combine_chunks().flatten().flatten().to_numpy().reshape(len(texts), -1)
    np.testing.assert_allclose(vectors, load(BASE_MODEL, "cpu", "fp32").encode_texts(texts), atol=1e-4)


def test_jobs_can_be_listed_and_stopped_and_expose_no_secret(running_cluster, first_release):
    cluster, address_option = running_cluster, f"--address={DASHBOARD_URL}"
    if not any(job["status"] == "FAILED" for job in cluster.dashboard.get("/api/jobs/").json() if job["submission_id"]):
        cluster.run_job("status", "unknown", expected_exit_code=2)
    arguments = ["train", DATA, "--name=long", BASE_OPTION, "--epochs=9999", "--set=patience=9999"]
    job_id = cluster.run_command("submit", address_option, "--detach", "--", *arguments)["job_id"]
    wait_until(lambda: "Dataset" in cluster.dashboard.get(f"/api/jobs/{job_id}/logs").text)
    assert "Dataset" in cluster.run_command("jobs", "logs", job_id, address_option)["logs"]
    assert cluster.run_command("jobs", "stop", job_id, address_option)["status"] == "stopped"
    jobs = cluster.run_command("jobs", address_option)["jobs"]
    assert {job["status"] for job in jobs} == {"succeeded", "failed", "stopped"}

    client = get_mlflow_client(Workspace.current())
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    logs = [cluster.dashboard.get(f"/api/jobs/{job['job_id']}/logs").text for job in jobs]
    visible_text = json.dumps([cluster.dashboard.get("/api/jobs/").json(), logs, str(runs)])
    for name in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN", "CROSSRAY_API_KEY"):
        assert cluster.environment[name] not in visible_text
