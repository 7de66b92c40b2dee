from unittest import mock

import pytest
import ray
from fastapi.testclient import TestClient

from crossray.inference.encoder import Encoder
from crossray.release.release import Release
from crossray_serve.api.middleware import AccessPolicy
from crossray_serve.controller.rollout import RolloutController
from crossray_serve.controller.watcher import read_registry_metadata
from crossray_serve.settings import ServingSettings
from helpers import synthetic_data
from helpers.fake_serve import FakeServe, create_in_process_app
from helpers.workspace import API_KEY, MARKUP, ROWS, WorkspaceHarness


@pytest.fixture(scope="module", autouse=True)
def forbid_ray():
    """Fail if anything starts Ray, as Serve's functions do when they are called without it."""
    with mock.patch.object(ray, "init", side_effect=RuntimeError("These tests must not start Ray.")) as init:
        yield
    init.assert_not_called()


@pytest.fixture(scope="session")
def served_workspace(base_model, fine_tuned_model, tmp_path_factory):
    """A workspace whose champion `shop/1` has 73 items, and indexes the attribute `price` but not `cost`."""
    directory = tmp_path_factory.mktemp("served")
    image = synthetic_data.draw_bar_image("red", "top", 777)
    markup_row = {**ROWS[-1], "id": "SKU-4471/&图", "image": image, "captions": [MARKUP], "label": MARKUP}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSRAY_HOME", str(directory / "workspace"))
        harness = WorkspaceHarness(directory, base_model)
        data = harness.write_rows([{**row, "cost": 1} for row in [*ROWS, markup_row]])
        version = harness.register_version(fine_tuned_model, indexed=False)
        harness("index", version, data, sets=["index.attributes=price"])
        harness.promote(version)
    return harness.workspace


@pytest.fixture
def release(served_workspace):
    return Release.from_reference(served_workspace, "shop")


@pytest.fixture(scope="module")
def app(served_workspace):
    """The HTTP application for the champion of `served_workspace`. It requires `API_KEY`."""
    release = Release.from_reference(served_workspace, "shop")
    metadata = read_registry_metadata(served_workspace, release.version, "shop")
    return create_in_process_app(release, metadata, AccessPolicy(API_KEY, is_public=False))


@pytest.fixture(scope="module")
def client(app):
    """A test client that sends the API key to `app`."""
    with TestClient(app, "http://localhost", headers={"Authorization": f"Bearer {API_KEY}"}) as client:
        yield client


@pytest.fixture(scope="module")
def reference_encoder(fine_tuned_model):
    """The library's encoder for the served model."""
    return Encoder(fine_tuned_model, "cpu", "fp32")


@pytest.fixture
def fake_serve(monkeypatch):
    return FakeServe(monkeypatch, "shop")


@pytest.fixture
def create_controller(fake_serve):
    """A function that stops the previous controller on `fake_serve`, and returns a new one with the given settings."""
    controllers = []

    def stop_controllers():
        for controller in controllers:
            controller.stop_refreshing()

    def create_controller(**settings):
        stop_controllers()
        controllers.append(RolloutController("shop", ServingSettings(**settings), use_gpus=False))
        return controllers[-1]

    yield create_controller
    stop_controllers()
