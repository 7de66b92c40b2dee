"""What `crossray gc` and deletions in MLflow remove from a workspace, and what they leave intact."""

import os
import shutil
import subprocess
import sys

import pytest

from crossray.errors import UserError
from crossray.registry.client import get_mlflow_client
from crossray.registry.references import resolve_version
from crossray.registry.runs import TrackingRun
from crossray.registry.versions import get_version
from crossray.release.garbage_collection import collect_garbage
from crossray.release.release import Release
from crossray.storage import release_all_shared_locks
from crossray_jobs.pipelines.prepare import load_or_prepare_dataset
from helpers.workspace import ROWS, WorkspaceHarness

HASH = "0123456789abcdef" * 2


def run_gc(harness):
    """Run `gc` as if no other command were running, and return the names of the deleted directories."""
    release_all_shared_locks()
    return [entry["folder"] for entry in harness("gc", False)["folders"]]


def purge_mlflow_run(workspace, version_number):
    """Delete the run of a version of `shop`, and purge it with `mlflow gc`."""
    uri, run_id = workspace.tracking_uri, get_version(workspace, "shop", version_number).run_id
    get_mlflow_client(workspace).delete_run(run_id)
    argv = [sys.executable, "-m", "mlflow", "gc", "--backend-store-uri", uri, "--tracking-uri", uri]
    assert f"{run_id} has been permanently deleted" in subprocess.check_output(argv, text=True)


def measure_disk_usage(root):
    """Return the size of the files in the subdirectories of `root`, counting hard links once."""
    statuses = [file.stat() for file in root.glob("*/**/*") if file.is_file()]
    return sum({status.st_ino: status.st_size for status in statuses}.values())


def test_gc_keeps_what_a_release_a_rollback_or_a_running_job_needs(harness, base_model, fine_tuned_model):
    harness.promote(harness.register_version(base_model))
    harness.promote(harness.register_version(fine_tuned_model))
    for first_row in (1, 2):
        harness("index", "shop", harness.write_rows(ROWS[first_row:]))
    release_all_shared_locks()
    locked_release = Release.from_reference(harness.workspace, "shop")
    locked_dataset = load_or_prepare_dataset(harness.create_context(), harness.write_rows(ROWS[3:]))
    harness("index", "shop", harness.write_rows([{**row, "price": 0} for row in ROWS[2:]]))
    harness("gc", False)
    assert locked_release.snapshot.directory.exists() and locked_dataset.directory.exists()
    assert not (locked_release.snapshot.directory.parent / "000002").exists()

    release_all_shared_locks()
    dry_run, bytes_before = harness("gc", True), measure_disk_usage(harness.workspace.root)
    assert dry_run == harness("gc", False)
    assert dry_run["bytes"] == bytes_before - measure_disk_usage(harness.workspace.root)
    assert sorted(entry["folder"].split("/")[0] for entry in dry_run["folders"]) == ["datasets", "indexes"]
    assert harness("gc", False)["bytes"] == 0
    harness("rollback", "shop")
    assert len(harness.list_served_ids()) == 70
    assert harness.promote("shop/2")["gain"] > 0


def test_gc_deletes_no_user_files(harness, base_model, siglip_checkpoint):
    harness.promote(harness.register_version(base_model))
    root = harness.workspace.root
    shutil.copytree(siglip_checkpoint, root / "models" / "my-finetuned-siglip")
    shutil.copytree(base_model, root / "models" / "saved-by-crossray")
    names = ["datasets/my-photos/a.jpg", f"datasets/{HASH}/items.parquet", f"models/{HASH}/model/weights.bin"]
    names += ["cache/pip/wheel", "engines/v8/main.cc", f"runs/{HASH}/events", "runs/exp1/checkpoints/1/weights"]
    names += ["indexes/old/2024/000001/notes.txt", "indexes/shop/1/backup/a", "datasets/.download.partial/a"]
    for file in (root / name for name in names):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("user data")
        os.utime(file.parent, (0, 0))
    annotated_directory, unused_directory = (
        load_or_prepare_dataset(harness.create_context(), harness.write_rows(ROWS[first_row:])).directory
        for first_row in (1, 2)
    )
    (annotated_directory / "notes.txt").write_text("user data")
    assert run_gc(harness) == [f"datasets/{unused_directory.name}"]
    assert all((root / name).exists() for name in [*names, "models/my-finetuned-siglip", "models/saved-by-crossray"])


def test_gc_keeps_the_embeddings_of_an_unreadable_model(harness, base_model):
    harness.promote(harness.register_version(base_model))
    shutil.rmtree(harness.workspace.artifacts_directory)
    assert run_gc(harness) == []


def test_gc_with_the_wrong_registry_deletes_no_index(
    harness, base_model, fine_tuned_model, dataset, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy(harness.workspace.database_file, tmp_path)}")
        harness.promote(harness.register_version(fine_tuned_model))
    TrackingRun(harness.workspace, "shop", "a failed run", {}, dataset.summary)
    with pytest.raises(UserError, match="which this MLflow does not know"):
        run_gc(harness)
    assert harness.promote(harness.register_version(base_model))["champion"] == 2
    assert run_gc(harness) == []


def test_gc_does_not_list_the_versions_for_each_deleted_model(harness, base_model, monkeypatch):
    client, search_counts = get_mlflow_client(harness.workspace), []
    search_model_versions = client.search_model_versions

    def count_search(*arguments, **options):
        search_counts[-1] += 1
        return search_model_versions(*arguments, **options)

    for _ in range(3):
        harness.register_version(base_model, indexed=False)
    release_all_shared_locks()
    monkeypatch.setattr(client, "search_model_versions", count_search)
    for deleted_count in (1, 2, 3):
        client.delete_model_version("shop", str(deleted_count))
        search_counts.append(0)
        entries = collect_garbage(harness.workspace, dry_run=True)
        assert sum(entry.name.startswith("artifacts/") for entry in entries) == deleted_count
    assert len(set(search_counts)) == 1


def test_format_1_version_survives_mlflow_gc_after_its_first_use(format_1, base_model, tmp_path):
    harness = WorkspaceHarness(tmp_path, base_model)
    expected_hits = harness.search("shop")
    run_gc(harness)
    purge_mlflow_run(harness.workspace, 2)
    run_gc(harness)
    assert harness.search("shop") == expected_hits


def test_mlflow_gc_keeps_the_weights_of_a_version_whose_run_was_deleted(harness, base_model):
    harness.promote(harness.register_version(base_model))
    purge_mlflow_run(harness.workspace, 1)
    assert len(harness.list_served_ids()) == len(ROWS)


def test_deleted_version_is_collected_and_skipped_by_rollback(harness, base_model, fine_tuned_model):
    for model in (base_model, base_model, fine_tuned_model, fine_tuned_model):
        harness.promote(harness.register_version(model))
    served_release = Release.from_reference(harness.workspace, "shop/3")
    model_directory = served_release.version.directory
    get_mlflow_client(harness.workspace).delete_model_version("shop", "3")
    assert harness("gc", False)["folders"] == []  # `served_release` still has its locks
    assert run_gc(harness) == [str(model_directory.relative_to(harness.workspace.root)), "indexes/shop/3/000001"]
    assert not model_directory.exists() and not served_release.snapshot.directory.exists()
    assert [harness("rollback", "shop")["champion"] for _ in range(2)] == [2, 1]


def test_rollback_from_a_deleted_champion_keeps_its_newer_data(harness, base_model, fine_tuned_model):
    harness.promote(harness.register_version(base_model))
    harness.promote(harness.register_version(fine_tuned_model))
    harness("index", "shop", harness.write_rows([*ROWS, {**ROWS[0], "id": "new"}]))
    get_mlflow_client(harness.workspace).delete_model_version("shop", "2")
    run_gc(harness)
    assert harness("rollback", "shop")["champion"] == 1
    assert "new" in harness.list_served_ids()
    assert "indexes/shop/2/000002" in run_gc(harness)


def test_deleted_format_1_version_is_collected(format_1, base_model, tmp_path):
    harness = WorkspaceHarness(tmp_path, base_model)
    model_directory = resolve_version(harness.workspace, "shop/1").directory
    get_mlflow_client(harness.workspace).delete_model_version("shop", "1")
    assert "indexes/shop/1/000001" in run_gc(harness)
    assert not model_directory.exists() and harness.list_served_ids()


def test_recreated_model_never_reuses_a_version_number(harness, base_model, fine_tuned_model):
    harness.promote(harness.register_version(base_model))
    harness.register_version(base_model)
    get_mlflow_client(harness.workspace).delete_registered_model("shop")
    assert "indexes/shop/1/000001" in run_gc(harness)
    assert harness.promote(harness.register_version(fine_tuned_model))["champion"] == 3
    assert [version["version"] for version in harness("status", "shop")["versions"]] == [3]
