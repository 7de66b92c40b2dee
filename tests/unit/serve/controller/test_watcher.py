import time
from types import SimpleNamespace

import pytest
from mlflow.exceptions import MlflowException

from crossray.registry import versions
from crossray.registry.client import get_mlflow_client
from crossray.release.release import Release
from crossray_serve.controller import watcher as watcher_module
from crossray_serve.controller.watcher import RegistryWatcher, read_registry_metadata
from helpers.workspace import ROWS


@pytest.fixture
def controller(harness, base_model, create_controller):
    """A controller that serves the champion `shop/1`."""
    harness.promote(harness.register_version(base_model))
    release = Release.from_reference(harness.workspace, "shop")
    controller = create_controller()
    controller.start_service(release, read_registry_metadata(harness.workspace, release.version, "shop"))
    return controller


@pytest.fixture
def watcher(controller, harness):
    return RegistryWatcher(controller, harness.workspace, "shop")


def poll_release(watcher, fake_serve):
    """Poll once, and return the version and snapshot numbers that the ingress then serves."""
    watcher.poll_registry()
    release = fake_serve.ingress_state.deployment.release
    return release.version.number, release.snapshot.number


def test_watcher_follows_promotion_refresh_and_rollback(watcher, controller, fake_serve, harness, fine_tuned_model):
    assert poll_release(watcher, fake_serve) == (1, 1)
    assert fake_serve.events.count("switch") == 1
    harness.promote(harness.register_version(fine_tuned_model))
    assert poll_release(watcher, fake_serve) == (2, 1)
    assert [record["version"] for record in controller.state.metadata.history] == [1, 2]
    harness("index", "shop", harness.write_rows(ROWS[1:]))
    assert poll_release(watcher, fake_serve) == (2, 2)
    harness("rollback", "shop")
    assert poll_release(watcher, fake_serve) == (1, 2)
    assert controller.state.error is None


def test_failed_load_is_reported_without_paths_and_retried_with_backoff(
    watcher, controller, fake_serve, harness, monkeypatch
):
    harness("index", "shop", harness.write_rows(ROWS[1:]))
    fake_serve.start_error, now = "/data/models/weights is corrupt", time.monotonic()
    monkeypatch.setattr(watcher_module, "time", SimpleNamespace(monotonic=lambda: now))
    for elapsed_seconds, expected_failure_count in [(0, 1), (29, 1), (2, 2), (59, 2), (2, 3)]:
        now += elapsed_seconds
        assert poll_release(watcher, fake_serve) == (1, 1)
        assert controller.state.load_failure_count == expected_failure_count
    assert controller.state.error == "Cannot load shop/1 with snapshot 2: (a path) is corrupt."
    fake_serve.start_error, now = None, now + 121
    assert poll_release(watcher, fake_serve) == (1, 2)
    assert controller.state.error is None


def test_new_snapshot_is_served_while_mlflow_is_down(watcher, controller, fake_serve, harness, monkeypatch):
    def raise_connection_error(*_):
        raise MlflowException("http://user:password@mlflow refused the connection")

    harness("index", "shop", harness.write_rows(ROWS[1:]))
    for function_name in ("get_aliases", "get_version"):
        monkeypatch.setattr(versions, function_name, raise_connection_error)
    assert poll_release(watcher, fake_serve) == (1, 2)
    assert controller.state.error == "Cannot look up shop: MLflow is unavailable."
    assert controller.state.metadata.aliases == ["champion"]


def test_alias_moved_in_mlflow_to_stale_data_is_served_and_reported(
    watcher, controller, fake_serve, harness, fine_tuned_model
):
    harness.register_version(fine_tuned_model)
    harness("index", "shop", harness.write_rows(ROWS[1:]))
    assert poll_release(watcher, fake_serve) == (1, 2)
    get_mlflow_client(harness.workspace).set_registered_model_alias("shop", "champion", "2")
    assert poll_release(watcher, fake_serve) == (2, 1)
    assert "shop/2 has older data" in controller.state.error


def test_inherited_release_is_reloaded_with_new_settings(controller, create_controller, harness):
    successor = create_controller(max_batch_size=8)
    assert successor.attach_to_running_service()
    RegistryWatcher(successor, harness.workspace, "shop").poll_registry()
    assert successor.has_current_config
    assert successor.state.deployment.applications != controller.state.deployment.applications
