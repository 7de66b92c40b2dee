"""A real service whose releases change under load, and whose processes are killed."""

import shutil
from contextlib import suppress

import httpx
import psutil
import pytest

from crossray.registry.client import get_mlflow_client
from crossray.registry.references import resolve_version
from helpers import synthetic_data
from helpers.cli_process import CliProcess, find_free_port, run_cli
from helpers.load_generator import LoadGenerator
from helpers.workspace import ROWS, WorkspaceHarness

pytestmark = pytest.mark.slow

NEW_ROW = {**ROWS[0], "id": "new", "group": None, "image": synthetic_data.draw_bar_image("red", "top", 777)}


@pytest.fixture
def harness(base_model, tmp_path, monkeypatch):
    """A workspace whose champion is `shop/1`."""
    monkeypatch.setenv("CROSSRAY_HOME", str(tmp_path / "workspace"))
    harness = WorkspaceHarness(tmp_path, base_model)
    harness.promote(harness.register_version(base_model))
    return harness


def list_actor_processes(service, name):
    """Return the processes of `service` whose title has the deployment or actor class `name`."""
    processes = []
    for process in service.list_processes():
        with suppress(psutil.Error):
            if f":{name}" in " ".join(process.cmdline()):
                processes.append(process)
    return processes


def test_no_request_fails_or_mixes_releases_through_promote_refresh_remove_and_rollback(
    harness, base_model, fine_tuned_model
):
    candidate, corrupt_version = harness.register_version(fine_tuned_model), harness.register_version(base_model)
    corrupt_directory = resolve_version(harness.workspace, corrupt_version).directory
    shutil.copy(fine_tuned_model / "text/model.safetensors", corrupt_directory / "text")
    with CliProcess(harness.directory, "serve", "shop", "--port", find_free_port()) as service:
        models = {1: base_model, 2: fine_tuned_model}
        with LoadGenerator(service.read_result()["url"], models, [*ROWS, NEW_ROW]) as load:

            def search_ids(modality="text"):
                return load.send_search(modality)[1]

            def wait_for_release(version, snapshot):
                service.wait_until(lambda: (version, snapshot) in load.observed_releases)

            assert harness.promote(candidate)["champion"] == 2
            wait_for_release(2, 1)
            assert len(search_ids()) == 72

            harness("index", "shop", harness.write_rows([*ROWS, NEW_ROW]))
            harness("gc", False)
            wait_for_release(2, 2)
            assert "new" in search_ids()

            harness("remove", "shop", ["new"])
            assert "new" not in search_ids() | search_ids("image")
            assert load.client.post("/v1/search", json={"item": "new"}).status_code == 404
            assert load.client.get("/v1/thumbnail?id=new").status_code == 404
            assert load.client.post("/v1/embeddings", json={"input": "red", "model": "shop/1"}).status_code == 409

            get_mlflow_client(harness.workspace).set_registered_model_alias("shop", "champion", "3")
            service.wait_until(load.get_reported_error)
            error = load.get_reported_error()
            assert "Cannot load shop/3" in error
            assert "golden vectors" in error
            assert str(harness.directory) not in error
            assert "crossray_release_load_failures_total 1.0" in load.client.get("/metrics").text

            assert [harness("rollback", "shop")["champion"] for _ in range(2)] == [2, 1]
            wait_for_release(1, 2)
            assert len(search_ids()) == 72
            harness("restore", "shop", ["new"])
            assert "new" in search_ids()
            service.wait_until(
                lambda: not load.get_reported_error() and len(list_actor_processes(service, "text")) == 1
            )
        assert (1, 1) in load.observed_releases
        service.process.terminate()
        service.wait_for_exit()


def test_service_recovers_from_losing_a_shard_its_routing_state_and_its_ingress(harness):
    assert harness("index", "shop", harness.data, sets=["shard_vectors=110", "index.attributes=price"])["shards"] == 2
    with CliProcess(harness.directory, "serve", "shop", "--port", find_free_port(), "--set=index_gib=0") as service:
        url = f"{service.read_result()['url']}/v1/search"

        def send_search(**fields):
            body = {"text": "red", "k": 100, "distinct": False, **fields}
            return httpx.post(url, json=body, trust_env=False, timeout=60)

        def is_available():
            response = send_search()
            return response.status_code != 503 and response.raise_for_status().is_success

        def is_listening_and_available():
            with suppress(httpx.TransportError):
                return is_available()

        hits = send_search(filter={"price": {"gte": 30, "lt": 40}}).json()["hits"]
        assert sorted(hit["attributes"]["price"] for hit in hits) == list(range(30, 40))
        assert send_search(text=None, item=ROWS[-1]["id"]).json()["hits"][0]["id"] == ROWS[-1]["id"]
        assert send_search(filter={"cost": 1}).status_code == 422

        shard_process, _ = list_actor_processes(service, "shard")
        shard_process.suspend()
        assert "shard" in send_search().json()["error"]["message"]
        shard_process.kill()
        service.wait_until(is_available)
        assert len(send_search().json()["hits"]) == 72

        # The new ingress can only route if the controller has written the state to the restarted actor.
        for name in ("_RoutingStateActor", "ingress"):
            [process] = list_actor_processes(service, name)
            process.kill()
        service.wait_until(is_listening_and_available)
        service.process.terminate()
        service.wait_for_exit()


def test_large_index_without_captions_is_built_on_ray_and_tuned_on_fallback_texts(harness):
    rows = [
        {"id": str(index), "image": synthetic_data.draw_bar_image(synthetic_data.COLORS[index % 6], "top", index)}
        for index in range(1100)
    ]
    arguments = ["index", "shop", harness.write_rows(rows), "--allow-drop", "--set=exact_up_to=1000"]
    assert run_cli(harness.directory, *arguments)["recall"] > 0.9
    assert len(harness.list_served_ids()) == 1000
