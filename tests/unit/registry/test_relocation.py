"""A workspace works at any path, and after it is copied or moved."""

import shutil

import mlflow.pyfunc
import pytest

from crossray.registry.references import resolve_version
from crossray.registry.runs import TrackingRun
from crossray.registry.versions import register_version
from crossray.storage import release_all_shared_locks
from crossray.workspace import Workspace
from helpers.workspace import WorkspaceHarness


def list_modification_times(directory):
    return {file: file.stat().st_mtime_ns for file in directory.rglob("*") if file.is_file()}


@pytest.mark.parametrize("has_external_registry", [False, True])
def test_copied_or_moved_workspace_uses_only_its_new_path(
    harness, base_model, fine_tuned_model, tmp_path, monkeypatch, has_external_registry
):
    if has_external_registry:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy(harness.workspace.database_file, tmp_path)}")
    harness.promote(harness.register_version(base_model))
    original_root, expected_hits = harness.workspace.root, harness.search("shop")
    monkeypatch.setenv("CROSSRAY_HOME", str(shutil.copytree(original_root, tmp_path / "copy")))
    original_times, copied = list_modification_times(original_root), WorkspaceHarness(tmp_path, base_model)
    assert copied.search("shop") == expected_hits
    copied.promote(copied.register_version(fine_tuned_model))
    assert list_modification_times(original_root) == original_times

    shutil.rmtree(original_root)
    monkeypatch.setenv("CROSSRAY_HOME", str(copied.workspace.root.rename(tmp_path / "moved")))
    moved = WorkspaceHarness(tmp_path, base_model)
    release_all_shared_locks()
    assert moved("gc", False)["folders"] == []
    assert moved("rollback", "shop")["champion"] == 1
    assert moved.search("shop") == expected_hits
    if not has_external_registry:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", moved.workspace.tracking_uri)
        assert mlflow.pyfunc.load_model("models:/shop/2").predict(["red"]).shape == (1, 32)


@pytest.mark.parametrize("directory_name", ["what?x", "a%41b", "a b#c"])
def test_workspace_with_url_characters_contains_all_its_files(
    base_model, dataset, tmp_path, monkeypatch, directory_name
):
    monkeypatch.setenv("CROSSRAY_HOME", str(tmp_path / directory_name))
    monkeypatch.chdir(tmp_path)
    workspace = Workspace.current()
    run = TrackingRun(workspace, "Default", "key", {}, dataset.summary)
    register_version(workspace, "Default", base_model, run.id, {})
    assert resolve_version(workspace, "Default/1").directory.is_relative_to(workspace.root)
    assert [path.name for path in tmp_path.iterdir()] == [directory_name]
    assert workspace.database_file.is_file()


def test_misplaced_format_1_database_is_recovered(format_1, tmp_path, monkeypatch):
    root = (tmp_path / "workspace").rename(tmp_path / "what?")
    (root / "mlflow.db").rename(tmp_path / "what")
    monkeypatch.setenv("CROSSRAY_HOME", str(root))
    assert resolve_version(Workspace.current(), "shop").number == 2
