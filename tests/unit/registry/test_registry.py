"""Tracking runs, registered versions, model references and the pyfunc loader."""

import shutil

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest

import crossray
from crossray.errors import UserError
from crossray.registry.client import get_mlflow_client
from crossray.registry.references import resolve_model_path
from crossray.registry.runs import TrackingRun
from crossray.registry.versions import get_version, register_version
from crossray.release.history import open_promotion_log
from crossray.workspace import Workspace
from helpers.synthetic_data import draw_bar_image


@pytest.fixture(scope="module")
def workspace(base_model, dataset, empty_workspace, tmp_path_factory):
    """Return a workspace with the versions shop/1 and shop/2."""
    workspace = Workspace(shutil.copytree(empty_workspace, tmp_path_factory.mktemp("registry") / "home"))
    for key in ("first", "second"):
        run = TrackingRun(workspace, "shop", key, {"training": {"epochs": 0}}, dataset.summary)
        register_version(workspace, "shop", base_model, run.id, {})
    return workspace


def test_tracking_run_is_reopened_by_its_key(workspace, dataset):
    first_id, reopened_id, other_id = (TrackingRun(workspace, "shop", key, {}, dataset.summary).id for key in "xxy")
    assert first_id == reopened_id != other_id


def test_tracking_run_is_named_after_its_version(workspace):
    run = get_mlflow_client(workspace).get_run(get_version(workspace, "shop", 2).run_id)
    assert run.info.run_name == "shop/2"
    assert run.data.params["training.epochs"] == "0"


def test_bare_name_resolves_to_the_champion(workspace):
    with open_promotion_log(workspace, "shop") as promotion_log:
        promotion_log.record_decision("promoted", 2)
    expected_directory = resolve_model_path(workspace, "shop/2")
    assert resolve_model_path(workspace, "shop@champion") == resolve_model_path(workspace, "shop") == expected_directory


def test_mlflow_loads_a_version_without_pickle(workspace, monkeypatch):
    monkeypatch.setenv("CROSSRAY_HOME", str(workspace.root))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", workspace.tracking_uri)
    monkeypatch.setenv("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "false")
    model, encoder = mlflow.pyfunc.load_model("models:/shop/1"), crossray.load("shop/1")
    image = draw_bar_image("red", "top", 0)
    np.testing.assert_array_equal(model.predict(["red"]), encoder.encode_texts(["red"]))
    np.testing.assert_array_equal(model.predict(pd.DataFrame({"image": [image]})), encoder.encode_images([image]))
    suffixes = {file.suffix for file in resolve_model_path(workspace, "shop/1").rglob("*") if file.is_file()}
    assert suffixes <= {"", ".json", ".safetensors", ".npy", ".txt"}


def test_requirements_of_a_version_do_not_name_crossray(workspace):
    requirements = (resolve_model_path(workspace, "shop/1") / "requirements.txt").read_text().splitlines()
    assert "torch" in requirements
    assert not any(line.startswith("crossray") for line in requirements)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("shop/9", "no version 9"),
        ("shop@canary", "no alias"),
        ("other@champion", "No model named 'other'.*shop"),
        ("x' or name like '%", "cannot be a model name"),
        ("./absent", "not a model directory"),
    ],
)
def test_invalid_reference_error_names_the_cause(workspace, reference, message):
    with pytest.raises(UserError, match=message):
        resolve_model_path(workspace, reference)
