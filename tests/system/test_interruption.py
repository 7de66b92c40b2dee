"""Commands that are killed, interrupted or fail inside Ray, and the runs that resume afterwards."""

import os
import re
import shutil
import signal
import time
from collections import Counter

import pytest
from mlflow import MlflowClient

from helpers import synthetic_data
from helpers.cli_process import CliProcess, run_cli

STEP_COUNT = 48  # 192 training items in batches of 4
# With two workers a step takes a second, so the run cannot finish before the test kills it.
DELAYED_METHOD = """
import time
from crossray.methods.contrastive import Contrastive
from crossray.training.distributed import get_world_size

class Delayed(Contrastive):
    def forward(self, batch):
        time.sleep(get_world_size() - 1)
        return super().forward(batch)
"""


def has_started_training(command):
    return "Before training" in command.stderr_path.read_text()


def count_losses_by_step(directory):
    """Return how many loss values the only MLflow run in `directory`'s workspace has logged for each step."""
    mlflow_client = MlflowClient(f"sqlite:///{directory}/workspace/mlflow.db")
    [run] = mlflow_client.search_runs([mlflow_client.get_experiment_by_name("bars").experiment_id])
    return Counter(metric.step for metric in mlflow_client.get_metric_history(run.info.run_id, "loss"))


@pytest.mark.slow
def test_run_killed_within_an_epoch_resumes_without_skipping_a_step(tmp_path, synthetic_parquet, siglip_checkpoint):
    (tmp_path / "delayed_method.py").write_text(DELAYED_METHOD)
    settings = [
        "method=delayed_method:Delayed",
        "batch_size=4",
        "checkpoint_seconds=0",
        "precision=fp32",
        "cache_gib=0",
    ]
    arguments = ["train", synthetic_parquet, "--name", "bars", "--base", siglip_checkpoint, "--epochs", 1]
    arguments += [f"--set={setting}" for setting in settings]

    def has_logged_four_steps():
        time.sleep(1)  # a query is slow, and frequent ones would starve the run
        return len(count_losses_by_step(tmp_path)) >= 4

    with CliProcess(tmp_path, *arguments, "--workers", 2) as killed_command:
        killed_command.wait_until(lambda: has_started_training(killed_command))
        killed_command.wait_until(has_logged_four_steps)
        os.killpg(killed_command.process.pid, signal.SIGKILL)
    with CliProcess(tmp_path, *arguments, "--workers", 1, "--set=checkpoint_seconds=60") as resumed_command:
        resumed_command.wait_for_exit()
        assert resumed_command.read_result()["version"] == 1

    stderr = resumed_command.stderr_path.read_text()
    resumed_step = int(re.search(r"Resuming at step (\d+)", stderr)[1])
    assert 0 < resumed_step < STEP_COUNT
    assert "every step" in stderr  # cache_gib=0 leaves the frozen layers uncached
    loss_counts = count_losses_by_step(tmp_path)
    assert set(loss_counts) >= {1, 2, 3, 4, *range(resumed_step + 1, STEP_COUNT + 1)}
    assert loss_counts[1] == 1


@pytest.mark.slow
def test_ctrl_c_during_training_leaves_no_process(tmp_path, synthetic_parquet, siglip_checkpoint):
    arguments = ["train", synthetic_parquet, "--name", "bars", "--base", siglip_checkpoint, "--epochs", 100]
    with CliProcess(tmp_path, *arguments, "--set=trained_blocks=all", "--set=patience=100") as command:
        command.wait_until(lambda: has_started_training(command))
        workers = [process for process in command.list_processes() if "RayTrainWorker" in " ".join(process.cmdline())]
        assert {worker.nice() for worker in workers} == {os.nice(0)}
        for _ in range(2):  # the second signal arrives during the cleanup
            os.killpg(command.process.pid, signal.SIGINT)
            time.sleep(0.3)
        command.wait_for_exit(expected_exit_code=130)


@pytest.mark.slow
def test_error_in_a_ray_task_prints_one_message_and_leaves_no_process(tmp_path):
    damaged_path = synthetic_data.write_parquet(tmp_path / "damaged.parquet", synthetic_data.generate_bar_rows(1))
    for index in range(70):  # fewer files would be read without Ray
        shutil.copy(damaged_path, tmp_path / f"valid-{index}.parquet")
    damaged_path.write_bytes(b"PAR1" + bytes(200) + damaged_path.read_bytes()[204:])
    result = run_cli(tmp_path, "prepare", "*.parquet", expected_exit_code=2)
    assert "damaged.parquet is damaged" in result["error"]["message"]


@pytest.mark.slow
def test_stopped_format_1_run_resumes_in_a_moved_workspace(format_1, tmp_path):
    cached_packs = set(tmp_path.glob("workspace/cache/hidden-*/*.pack"))
    with CliProcess(tmp_path, *format_1["commands"]["stopped"]) as command:
        command.wait_for_exit()
    assert command.read_result()["version"] == 3
    assert re.search(r"Resuming at step 35\b", command.stderr_path.read_text())
    assert set(tmp_path.glob("workspace/cache/hidden-*/*.pack")) == cached_packs
    assert len(list(tmp_path.glob("workspace/artifacts/shop/models/m-*/artifacts/crossray.json"))) == 1


def test_failed_ray_start_prints_one_message(tmp_path, synthetic_parquet, siglip_checkpoint):
    arguments = ["train", synthetic_parquet, "--name=bars", "--base", siglip_checkpoint]
    result = run_cli(tmp_path, *arguments, expected_exit_code=1, RAY_gcs_server_port_wait_time_s="0")
    assert "Ray did not start" in result["error"]["message"]
