"""`RaySession` inside another program. The tests that start Ray run a script, since they inspect process state."""

import os
import re
import sys
import threading
from pathlib import Path

import pytest

from crossray.errors import UserError
from crossray_cluster.session import RaySession
from helpers.cli_process import CliProcess

SCRIPT_DIRECTORY = Path(__file__).with_name("scripts")
# The caller's Ray prints its C++ core's log lines, and a warning of Ray Train's when there is no dashboard.
RAY_INTERNAL_OUTPUT = re.compile(r"\.cc:\d+:|PlacementGroupCleaner")


def run_script(directory, name, *arguments, **environment):
    """Run scripts/`name`, which must exit with 0, leave no process and stay on loopback. Return its output."""
    argv_prefix = [sys.executable, str(SCRIPT_DIRECTORY / name)]
    with CliProcess(directory, *arguments, argv_prefix=argv_prefix, json_output=False, **environment) as script:
        script.wait_for_exit()
    return script.stdout_path.read_text() + script.stderr_path.read_text()


def test_last_overlapping_session_restores_the_environment(monkeypatch):
    monkeypatch.delenv("TRANSFORMERS_VERBOSITY", raising=False)
    expected_environment = dict(os.environ)
    first_session, second_session = RaySession().__enter__(), RaySession().__enter__()
    first_session.configure_serving(with_haproxy=True)
    closing_thread = threading.Thread(target=first_session.close)
    closing_thread.start()
    closing_thread.join()
    assert os.environ["TRANSFORMERS_VERBOSITY"] == "error"
    monkeypatch.setenv("SET_BY_THE_CALLER", "1")
    second_session.close()
    assert dict(os.environ) == {**expected_environment, "SET_BY_THE_CALLER": "1"}


def test_start_requires_an_entered_session():
    with pytest.raises(RuntimeError, match="must be entered"):
        RaySession().start()


def test_start_rejects_a_remote_client_address(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:1")
    with RaySession() as session, pytest.raises(UserError, match="crossray submit"):
        session.start()


@pytest.mark.slow
def test_local_ray_restarts_from_any_thread_and_restores_the_process_state(tmp_path):
    assert run_script(tmp_path, "restart_local_ray.py") == ""


@pytest.mark.slow
def test_training_uses_the_callers_ray_and_leaves_it_unchanged(tmp_path, synthetic_parquet, siglip_checkpoint):
    (tmp_path / "user").mkdir()
    (tmp_path / "user" / "ray_bootstrap_config.yaml").write_text("{}")  # disables the cloud metadata probe
    ray_variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        "RAY_worker_niceness": "0",
    }
    output = run_script(tmp_path, "train_in_callers_ray.py", synthetic_parquet, siglip_checkpoint, **ray_variables)
    assert [line for line in output.splitlines() if not RAY_INTERNAL_OUTPUT.search(line)] == []
