"""`crossray run` with two training workers on real Ray and MLflow, and the other commands while it serves."""

import base64
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest
from mlflow import MlflowClient

import crossray
from crossray_serve.routing.routing_state import ENCODER_NAMES
from helpers import synthetic_data
from helpers.cli_process import CliProcess, find_free_port, run_cli

VALID_ROWS = synthetic_data.generate_bar_rows()
INVALID_ROW = {"id": "broken", "image": b"junk", "captions": ["x"], "label": "red", "split": "train"}
QUERY_IMAGE = base64.b64encode(synthetic_data.draw_bar_image("blue", "left", 9999)).decode()
INVALID_IMAGE = base64.b64encode(b"hello").decode()
USE_FP32 = "--set=precision=fp32"
TRAINING_SETTINGS = ["epochs=10", "patience=10", "batch_size=14", "learning_rate=3e-3"]
SCALING_SETTINGS = ["target_ongoing_requests=1", "upscale_delay_s=0", "max_replicas=2", "queue_seconds=60"]


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    return synthetic_data.write_parquet(tmp_path_factory.mktemp("data") / "bars.parquet", [*VALID_ROWS, INVALID_ROW])


@pytest.fixture(scope="module")
def training_arguments(data_path, siglip_checkpoint):
    settings = [f"--set={setting}" for setting in TRAINING_SETTINGS + SCALING_SETTINGS]
    return [data_path, "--name", "bars", "--base", siglip_checkpoint, "--workers", 2, USE_FP32, *settings]


@pytest.fixture(scope="module")
def service(tmp_path_factory, training_arguments):
    """Run `crossray run` until it serves bars/1, and stop it afterwards as Ctrl-C does."""
    with CliProcess(tmp_path_factory.mktemp("run"), "run", *training_arguments, "--port", find_free_port()) as command:
        command.read_result()
        yield command
        os.killpg(command.process.pid, signal.SIGINT)
        command.wait_for_exit()


@pytest.fixture(scope="module")
def directory(service):
    """Return the service's working directory. Commands that run there share its workspace."""
    return service.stdout_path.parent


@pytest.fixture(scope="module")
def client(service):
    with httpx.Client(base_url=service.read_result()["url"], timeout=60, trust_env=False) as client:
        yield client


def search_hits(client, **request_body):
    response = client.post("/v1/search", json=request_body)
    assert response.status_code == 200, response.text
    assert response.json()["release"] == {"name": "bars", "version": 1, "snapshot": 1}
    return response.json()["hits"]


@pytest.mark.parametrize(
    "query",
    [{"text": "A BLUE bar at the left"}, {"image": QUERY_IMAGE}, {"item": "blue-left-0"}],
    ids=["text", "image", "item"],
)
@pytest.mark.parametrize("target", ["image", "text"])
def test_search_ranks_the_matching_label_first_in_every_direction(client, query, target):
    hits = search_hits(client, **query, target=target, k=3)
    assert len(hits) == 3
    assert hits[0]["label"] == "blue"
    assert set(hits[0]) == {"id", "score", "text", "label", "group", "attributes", "thumbnail"}


def test_search_applies_the_filter_before_ranking(client):
    hits = search_hits(client, text="blue", k=1000, filter={"label": "red"})
    assert [hit["label"] for hit in hits] == ["red"] * 40


def test_match_accepts_the_correct_caption_and_rejects_a_wrong_one(client):
    texts = ("a blue bar at the left", "a yellow bar at the top")
    responses = [client.post("/v1/match", json={"image": QUERY_IMAGE, "text": text}).json() for text in texts]
    assert [response["match"] for response in responses] == [True, False]


def test_health_and_readiness_probes_succeed(client):
    assert [client.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]


@pytest.mark.slow
def test_load_adds_a_replica_and_an_invalid_image_fails_only_its_request(client, service):
    def count_image_replicas():
        titles = [" ".join(process.cmdline()) for process in service.list_processes()]
        return sum(f":{ENCODER_NAMES['image']}" in title for title in titles)

    def post_image(image):
        return client.post("/v1/search", json={"image": image}).status_code

    assert count_image_replicas() == 1
    deadline = time.monotonic() + 120
    with ThreadPoolExecutor(16) as pool:
        while count_image_replicas() < 2 and time.monotonic() < deadline:
            status_codes = list(pool.map(post_image, [QUERY_IMAGE, QUERY_IMAGE, QUERY_IMAGE, INVALID_IMAGE] * 25))
            assert status_codes == [200, 200, 200, 422] * 25
    assert count_image_replicas() == 2


def test_audit_lists_a_wrong_caption_first(directory, tmp_path):
    rows = [{**VALID_ROWS[0], "captions": ["a blue bar at the left"]}, *VALID_ROWS[1:], INVALID_ROW]
    mislabeled_path = synthetic_data.write_parquet(tmp_path / "mislabeled.parquet", rows)
    result = run_cli(directory, "audit", "bars/1", mislabeled_path, USE_FP32)
    assert result["suspects"][0]["id"] == VALID_ROWS[0]["id"]
    assert len(pq.read_table(result["out"])) == result["pairs"] == 479


def test_mlflow_run_has_the_settings_and_metrics(directory, data_path):
    mlflow_client = MlflowClient(f"sqlite:///{directory}/workspace/mlflow.db")
    [run] = mlflow_client.search_runs([mlflow_client.get_experiment_by_name("bars").experiment_id])
    assert run.info.status == "FINISHED"
    assert run.data.params["training.batch_size"] == "14"
    assert run.data.params["dataset.fingerprint"] == run_cli(directory, "prepare", data_path)["fingerprint"]
    assert len(mlflow_client.get_metric_history(run.info.run_id, "loss")) == 140
    assert len(mlflow_client.get_metric_history(run.info.run_id, "validation.mean_recall")) == 11
    assert run.data.metrics["pictures_per_second"] > 0
    report = run_cli(directory, "evaluate", "bars/1", data_path, USE_FP32)
    assert report["mean_recall"] == pytest.approx(run.data.metrics["test.mean_recall"])
    assert report["mean_recall"] > 80
    assert report["map"] > 50


def test_embed_python_search_and_http_give_the_same_vectors(client, directory, data_path, tmp_path, monkeypatch):
    result = run_cli(directory, "embed", "bars@champion", data_path, tmp_path / "vectors", USE_FP32)
    assert (result["items"], result["rejected"]) == (240, 1)
    columns = pq.read_table(tmp_path / "vectors").to_pydict()
    assert columns["id"] == [row["id"] for row in VALID_ROWS]

    monkeypatch.setenv("CROSSRAY_HOME", str(directory / "workspace"))
    encoder = crossray.load("bars@champion", precision="fp32")
    image_vectors = encoder.encode_images([row["image"] for row in VALID_ROWS])
    np.testing.assert_allclose(columns["image_vector"], image_vectors, atol=1e-5)
    np.testing.assert_allclose(columns["text_vectors"][7], encoder.encode_texts(VALID_ROWS[7]["captions"]), atol=1e-5)

    text = "red stripe top"
    expected_score = pytest.approx((image_vectors @ encoder.encode_texts(text)).max(), abs=1e-5)
    assert search_hits(client, text=text)[0]["score"] == expected_score
    assert run_cli(directory, "search", "bars", "--text", text)["hits"][0]["score"] == expected_score


def test_embed_rejects_an_output_directory_with_other_files(directory, data_path):
    result = run_cli(directory, "embed", "bars/1", data_path, ".", expected_exit_code=2)
    assert "new or empty" in result["error"]["message"]


def test_train_and_index_skip_completed_work(directory, data_path, training_arguments):
    assert run_cli(directory, "train", *training_arguments) == {"name": "bars", "version": 1}
    assert run_cli(directory, "index", "bars/1", data_path)["embedded"] == 0


@pytest.mark.slow
def test_changed_setting_registers_a_version_that_needs_an_index(directory, data_path, training_arguments, tmp_path):
    shutil.copytree(directory / "workspace", tmp_path / "workspace")  # the other tests expect a single version
    assert run_cli(tmp_path, "train", *training_arguments, "--epochs", 0)["version"] == 2

    comparison = run_cli(tmp_path, "compare", "bars/2", "bars/1", data_path, "--plot=plot.svg", USE_FP32)
    assert comparison["models"][1]["gain_interval"][0] > 0
    assert "bars/2" in (tmp_path / "plot.svg").read_text()

    assert "no index" in run_cli(tmp_path, "promote", "bars/2", "--force", expected_exit_code=3)["error"]["message"]
    status = run_cli(tmp_path, "status", "bars")
    assert [version["indexed_items"] for version in status["versions"]] == [240, None]
    assert [record["action"] for record in status["history"]] == ["promoted", "refused"]
    assert status["history"][0]["figures"]["gain"] > 40


def test_run_rejects_a_port_in_use_before_it_reads_the_data(client, directory):
    arguments = ["run", "missing.parquet", "--name", "other", "--port", client.base_url.port]
    assert "--port" in run_cli(directory, *arguments, expected_exit_code=2)["error"]["message"]
