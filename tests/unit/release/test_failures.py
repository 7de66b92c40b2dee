"""A system failure is reported as one, and is never cached or recorded as a decision."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import ImageFile

import crossray
from crossray.errors import JobError, ServiceUnavailableError, SystemFailure, UserError
from crossray.storage import StorageError
from crossray_jobs.pipelines import run
from crossray_jobs.pipelines.prepare import load_or_prepare_dataset
from crossray_serve.api.error_handlers import describe_error
from helpers.cli_process import CLI_ARGV
from helpers.workspace import ROWS

# Root ignores file permissions unless it drops these capabilities.
UNPRIVILEGED_PREFIX = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


def run_unprivileged_cli(*arguments):
    return subprocess.run([*UNPRIVILEGED_PREFIX, *CLI_ARGV, *map(str, arguments)], capture_output=True, text=True)


def prepare_directory(harness, directory):
    return load_or_prepare_dataset(harness.create_context(), str(directory))


@pytest.fixture
def image_directory(tmp_path):
    """Return a directory with ten images."""
    directory = tmp_path / "images"
    directory.mkdir()
    for row in ROWS[:10]:
        (directory / f"{row['id']}.png").write_bytes(row["image"])
    return directory


@pytest.mark.parametrize("error_type", [JobError, StorageError, ServiceUnavailableError])
def test_system_failure_is_not_a_user_error(error_type):
    error = error_type("down")
    assert not isinstance(error, UserError)
    assert (error.exit_code, describe_error(error)[0]) == (1, 503)


def test_storage_error_details_are_logged_and_hidden_from_clients(caplog, monkeypatch):
    monkeypatch.setattr("crossray.logs._logged_at", {})
    caplog.set_level("WARNING", "crossray")  # libraries that earlier tests loaded may have reconfigured logging
    monkeypatch.setattr("crossray.logs._logger.handlers", [caplog.handler])
    monkeypatch.setattr("crossray.logs._logger.disabled", False)
    assert "bucket" not in describe_error(StorageError("S3 rejected the request for s3://bucket/key"))[1]
    assert "s3://bucket/key" in caplog.text


def test_unreadable_image_fails_the_command_and_is_not_cached(harness, image_directory):
    unreadable_file = min(image_directory.iterdir())
    unreadable_file.chmod(0)
    result = run_unprivileged_cli("prepare", image_directory, "--verbose")
    assert result.returncode == 1
    assert "Traceback" in result.stderr
    assert f"Error: Cannot read {unreadable_file}: Permission denied" in result.stderr
    assert not list(harness.workspace.root.glob("datasets/[!.]*"))
    unreadable_file.chmod(0o600)
    assert len(prepare_directory(harness, image_directory)) == 10


def test_memory_error_is_not_cached_as_a_rejected_row(harness, image_directory, monkeypatch):
    def exhaust_memory(_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(SystemFailure, match="not enough memory"):
        patch.setattr(ImageFile.ImageFile, "load_prepare", exhaust_memory)
        prepare_directory(harness, image_directory)
    assert prepare_directory(harness, image_directory).summary.rejected_count == 0


def test_file_replaced_with_the_same_size_and_mtime_is_read_again(harness, image_directory):
    caption_file = min(image_directory.iterdir()).with_suffix(".txt")
    caption_file.write_text("old")
    old_dataset, old_status = prepare_directory(harness, image_directory), caption_file.stat()
    caption_file.write_text("new")
    os.utime(caption_file, ns=(old_status.st_atime_ns, old_status.st_mtime_ns))
    assert prepare_directory(harness, image_directory).captions.texts.read() == [b"new"]
    assert old_dataset.captions.texts.read() == [b"old"]


def test_rescan_prepares_again_and_later_commands_use_its_result(harness, image_directory):
    first_directory = prepare_directory(harness, image_directory).directory
    result = run_unprivileged_cli("prepare", image_directory, "--rescan", "--json")
    rescanned_directory = Path(json.loads(result.stdout)["folder"])
    assert first_directory != rescanned_directory == prepare_directory(harness, image_directory).directory
    assert first_directory.exists()


@pytest.mark.parametrize("pattern", ["text/model.safetensors", "text/canaries.safetensors", "shard-000"])
def test_unreadable_file_is_not_recorded_as_a_rejection(harness, base_model, pattern):
    version = harness.register_version(base_model)
    next(harness.workspace.root.rglob(pattern)).chmod(0)
    result = run_unprivileged_cli("promote", version, "--force")
    assert (result.returncode, harness.list_history()) == (1, []), result.stderr
    assert "Permission denied" in result.stderr and "Traceback" not in result.stderr


def test_outage_in_the_gate_is_not_recorded_as_a_forced_promotion(harness, base_model, fine_tuned_model, monkeypatch):
    def fail_evaluation(*_):
        raise StorageError("S3 failed")

    harness.promote(harness.register_version(base_model))
    version = harness.register_version(fine_tuned_model)
    monkeypatch.setattr("crossray_jobs.pipelines.gate.compute_metrics", fail_evaluation)
    with pytest.raises(StorageError):
        harness.promote(version, force=True)
    assert harness.list_history() == [("promoted", 1)]


@pytest.mark.parametrize("error", [StorageError("S3 failed"), OSError(errno.EIO, "I/O error"), UserError("a drop")])
def test_run_fails_if_the_refresh_after_a_rejection_fails(harness, base_model, fine_tuned_model, monkeypatch, error):
    refresh_snapshot = run.refresh_snapshot

    def fail_for_champion(context, version, *arguments):
        if version.number == 1:
            raise error
        return refresh_snapshot(context, version, *arguments)

    harness.promote(harness.register_version(fine_tuned_model))
    monkeypatch.setattr(run, "refresh_snapshot", fail_for_champion)
    with pytest.raises(type(error)):
        harness("run", harness.data, "shop", sets=[f"base={base_model}", "epochs=0"])
    assert harness.list_history() == [("promoted", 1), ("refused", 2)]


def test_importing_and_loading_leave_the_environment_unchanged(base_model):
    code = f"""
import os, sys
before = dict(os.environ)
import crossray.client, crossray_jobs.cli, crossray_serve
assert dict(os.environ) == before
crossray.load({str(base_model)!r})
assert not [name for name in os.environ.keys() - before if name.startswith(("AWS_", "MLFLOW_", "HF_", "RAY_"))]
assert sys.modules["huggingface_hub"].constants.HF_HUB_DISABLE_TELEMETRY
"""
    subprocess.run([sys.executable, "-c", code], env={"CROSSRAY_HOME": os.environ["CROSSRAY_HOME"]}, check=True)


def test_version_flag_prints_the_version():
    assert run_unprivileged_cli("--version").stdout == f"crossray {crossray.__version__}\n"
