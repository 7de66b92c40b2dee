"""Commands are killed at each stage or run out of disk space, while a service answers searches from the workspace."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from helpers import synthetic_data
from helpers.cli_process import CliProcess, find_free_port, run_cli
from helpers.load_generator import LoadGenerator
from helpers.workspace import ROWS, WorkspaceHarness

pytestmark = pytest.mark.slow

# Runs the command line, and sends SIGKILL to all of its processes when it calls the function that argv[1] names.
RUN_UNTIL_CALL = """
import os, pkgutil, signal, sys
from crossray.environment import configure_process
configure_process()
owner, _, name = sys.argv.pop(1).rpartition(".")
setattr(pkgutil.resolve_name(owner), name, lambda *_, **__: os.killpg(0, signal.SIGKILL))
from crossray_jobs.cli import app
app()
"""
COMMIT_DATASET = "crossray.data.dataset.write_manifest"
COMMIT_CACHE_ROWS = "crossray.inference.feature_cache.write_atomically"
COMMIT_SNAPSHOT = "crossray.index.snapshot.write_manifest"

NEW_ROW = {**ROWS[0], "id": "new", "group": None, "image": synthetic_data.draw_bar_image("red", "top", 777)}
CHANGED_ROWS = [NEW_ROW, *ROWS[1:]]


@pytest.fixture(scope="module")
def workspace_directory(tmp_path_factory):
    """The workspace's directory, which is a 96 MiB file system if this user may mount one."""
    directory = tmp_path_factory.mktemp("faults") / "workspace"
    directory.mkdir()
    if os.geteuid() == 0:
        subprocess.call(["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", directory])
    yield directory
    if directory.is_mount():
        subprocess.check_call(["umount", "--lazy", directory])


@pytest.fixture(scope="module")
def harness(workspace_directory, base_model):
    """A workspace with the champion `shop/1`, which a service serves under load until the module ends."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSRAY_HOME", str(workspace_directory))
        harness = WorkspaceHarness(workspace_directory.parent, base_model)
        harness.promote(harness.register_version(base_model))
        # The service is pinned to version 1, so that its scores can be checked whatever the tests promote.
        with CliProcess(harness.directory, "serve", "shop/1", "--port", find_free_port()) as service:
            url = service.read_result()["url"]
            with LoadGenerator(url, {1: base_model}, [*ROWS, NEW_ROW], thread_count=1, interval_seconds=0.25):
                yield harness
            service.process.terminate()
            service.wait_for_exit()


def run_until_killed(harness, function_name, *arguments):
    """Run `crossray ARGUMENTS`, and kill it just before it would call `function_name`."""
    argv_prefix = [sys.executable, "-c", RUN_UNTIL_CALL]
    with CliProcess(harness.directory, function_name, *arguments, argv_prefix=argv_prefix) as command:
        assert command.process.wait(300) == -signal.SIGKILL, command.stderr_path.read_text()


@contextmanager
def fill_disk(directory, free_bytes):
    """Leave only `free_bytes` on the file system mounted at `directory` during the block."""
    if not directory.is_mount():
        pytest.skip("only root can mount a small file system to fill")
    filler_path = directory / "filler"
    with suppress(OSError), filler_path.open("wb", buffering=0) as filler:
        while filler.write(bytes(2**16)):
            pass
    os.truncate(filler_path, filler_path.stat().st_size - free_bytes)
    try:
        yield
    finally:
        filler_path.unlink()


def assert_fails_on_full_disk(harness, workspace_directory, *arguments, free_bytes=0):
    with fill_disk(workspace_directory, free_bytes):
        error = run_cli(harness.directory, *arguments, expected_exit_code=1)["error"]
    assert "disk is full" in error["message"]
    assert harness("status", "shop")["champion"] == 1


def build_train_arguments(harness, checkpoint, seed):
    return ["train", harness.data, "--name=shop", "--base", checkpoint, "--epochs=1", f"--set=seed={seed}"]


def get_version_number(version):
    return int(version.removeprefix("shop/"))


def test_training_killed_at_each_stage_registers_one_version(harness, siglip_checkpoint):
    """test_interruption.py covers a kill in the middle of an epoch."""
    version_count = len(harness("status", "shop")["versions"])
    arguments = build_train_arguments(harness, siglip_checkpoint, seed=0)
    for function_name in (COMMIT_CACHE_ROWS, "mlflow:MlflowClient.create_model_version"):
        run_until_killed(harness, function_name, *arguments)
    assert run_cli(harness.directory, *arguments)["version"] == version_count + 1


def test_indexing_killed_at_each_stage_publishes_nothing_until_it_is_rerun(harness, base_model):
    version, data = harness.register_version(base_model), harness.write_rows(CHANGED_ROWS)
    snapshots_directory = harness.workspace.get_snapshots_directory("shop", get_version_number(version))
    for function_name in (COMMIT_DATASET, COMMIT_CACHE_ROWS, COMMIT_SNAPSHOT):
        run_until_killed(harness, function_name, "index", version, data)
        assert len(list(snapshots_directory.glob("0*"))) == 1
    garbage = harness("gc", True)["folders"]  # a dry run
    assert any(entry["folder"].endswith(".partial") for entry in garbage)
    result = harness("index", version, data)
    assert (result["items"], result["embedded"], result["snapshot"]) == (72, 1, 2)
    assert sorted(hit["id"] for hit in harness.search(version)) == sorted(row["id"] for row in CHANGED_ROWS)


def test_promotion_killed_at_each_stage_records_one_decision(harness, fine_tuned_model):
    version, initial_history = harness.register_version(fine_tuned_model), harness.list_history()
    harness("index", "shop", harness.write_rows(CHANGED_ROWS))
    for function_name in (COMMIT_SNAPSHOT, "mlflow:MlflowClient.set_registered_model_alias"):
        run_until_killed(harness, function_name, "promote", version)
        assert (harness("status", "shop")["champion"], harness.list_history()) == (1, initial_history)
    harness.promote("shop/1")  # ends the MLflow run that the killed promotion left open
    run_until_killed(harness, "mlflow:MlflowClient.set_terminated", "promote", version)
    assert harness.list_history() == [*initial_history, ("promoted", get_version_number(version))]
    assert "new" in harness.list_served_ids()
    assert harness("rollback", "shop")["champion"] == 1


def test_training_reports_a_full_disk_and_succeeds_when_rerun(harness, workspace_directory, siglip_checkpoint):
    arguments = build_train_arguments(harness, siglip_checkpoint, seed=1)
    # With this much free space, training runs until its first checkpoint.
    assert_fails_on_full_disk(harness, workspace_directory, *arguments, free_bytes=2**19)
    assert "error" not in run_cli(harness.directory, *arguments)


def test_indexing_and_promotion_report_a_full_disk_and_succeed_when_rerun(
    harness, workspace_directory, fine_tuned_model
):
    version, data = harness.register_version(fine_tuned_model), harness.write_rows(ROWS[2:])
    assert_fails_on_full_disk(harness, workspace_directory, "index", version, data)
    assert harness("index", version, data)["items"] == 70
    assert_fails_on_full_disk(harness, workspace_directory, "promote", version)
    assert harness.promote(version)["champion"] == get_version_number(version)
    harness("rollback", "shop")
