"""Run the real command line in a subprocess, and monitor every process that it starts."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

CLI_ARGV = [sys.executable, "-m", "crossray_jobs"]

_NETWORK_BLOCKER_DIRECTORY = Path(__file__).with_name("offline")
_LOOPBACK_ADDRESSES = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
_LISTENER_SCAN_INTERVAL_SECONDS = 5  # a scan reads every socket of every process, which is slow
# Inheriting one of these would hide telemetry or a network setting that the command must disable by itself.
_EXCLUDED_VARIABLES = {
    "AWS_EC2_METADATA_DISABLED",
    "CI",
    "DO_NOT_TRACK",
    "GLOO_SOCKET_IFNAME",
    "HF_HUB_DISABLE_TELEMETRY",
    "PYTEST_CURRENT_TEST",
}
_EXCLUDED_VARIABLE_PREFIXES = ("RAY_", "MLFLOW_")
# Above the ports of Ray's workers, and below those that the kernel assigns to clients and to servers that bind port 0.
_TEST_PORTS = range(20000, 32768)


def find_free_port() -> int:
    """Return a loopback port that is free now and that no other pytest-xdist worker will choose.

    A command may bind the port a minute later, so it must not be one that the kernel can assign in the meantime.
    """
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    candidates = _TEST_PORTS[worker_index % worker_count :: worker_count]
    while True:
        port = random.SystemRandom().choice(candidates)  # tests seed the global generator
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


class CliProcess:
    """`crossray ARGUMENTS --json` running in the background, with an empty home directory and no remote hosts.

    `directory` is the working directory, and holds the workspace (`workspace/`), the home directory (`user/`) and the
    captured output. `argv_prefix` runs another program in place of `crossray`, `json_output=False` omits `--json`, and
    other keyword arguments are environment variables. Leaving the `with` block kills all of the command's processes.
    """

    def __init__(
        self,
        directory: Path,
        *arguments: object,
        argv_prefix: list[str] = CLI_ARGV,
        json_output: bool = True,
        **variables: str,
    ) -> None:
        file_stem = uuid.uuid4().hex
        self.stdout_path = directory / f"{file_stem}.out"
        self.stderr_path = directory / f"{file_stem}.err"
        self.blocked_hosts_path = directory / f"{file_stem}.blocked"
        self.listening_addresses: set[str] = set()
        (directory / "user").mkdir(exist_ok=True)
        inherited_variables = {
            name: value
            for name, value in os.environ.items()
            if name not in _EXCLUDED_VARIABLES and not name.startswith(_EXCLUDED_VARIABLE_PREFIXES)
        }
        environment = {
            **inherited_variables,
            "HOME": str(directory / "user"),
            "CROSSRAY_HOME": str(directory / "workspace"),
            "PYTHONPATH": str(_NETWORK_BLOCKER_DIRECTORY.resolve(strict=True)),
            "BLOCKED_HOSTS_FILE": str(self.blocked_hosts_path),
            **variables,
        }
        with self.stdout_path.open("w") as stdout, self.stderr_path.open("w") as stderr:
            self.process = subprocess.Popen(
                [*argv_prefix, *map(str, arguments), *(["--json"] if json_output else [])],
                env=environment,
                stdout=stdout,
                stderr=stderr,
                cwd=directory,
                start_new_session=True,
            )

    def __enter__(self) -> "CliProcess":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.list_processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def list_processes(self) -> list[psutil.Process]:
        """Return the running processes in the command's session, which includes orphans and no other test's."""
        processes = []
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if os.getsid(pid) != self.process.pid:
                    continue
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    processes.append(process)
        return processes

    def wait_until(self, condition: Callable[[], object], timeout: float = 300) -> None:
        """Poll until `condition()` is true. Fail if the command exits first or `timeout` seconds pass."""
        deadline, last_scan_time = time.monotonic() + timeout, 0.0
        while True:
            is_running = self.process.poll() is None  # read first, since the command may meet the condition and exit
            is_met = condition()
            if is_met or time.monotonic() - last_scan_time > _LISTENER_SCAN_INTERVAL_SECONDS:
                self._record_listening_addresses()
                last_scan_time = time.monotonic()
            if is_met:
                return
            assert is_running, f"The command exited with {self.process.returncode}:\n{self.stderr_path.read_text()}"
            assert time.monotonic() < deadline, f"Timed out after {timeout} s:\n{self.stderr_path.read_text()}"
            time.sleep(0.1)

    def _record_listening_addresses(self) -> None:
        for process in self.list_processes():
            with suppress(psutil.Error):
                for connection in process.net_connections("tcp"):
                    if connection.status == psutil.CONN_LISTEN:
                        self.listening_addresses.add(connection.laddr.ip)

    def read_result(self) -> dict:
        """Wait for the command's JSON result and return it. A service prints its result when it is ready."""
        self.wait_until(self.stdout_path.read_text)
        return json.loads(self.stdout_path.read_text())

    def wait_for_exit(self, expected_exit_code: int = 0, timeout: float = 300) -> None:
        """Wait for the command to exit, and assert that it printed no traceback, left no process and used loopback."""
        self.wait_until(lambda: self.process.poll() is not None, timeout)
        stderr = self.stderr_path.read_text()
        assert self.process.returncode == expected_exit_code, stderr
        assert not re.search("Traceback|nanobind", stderr), stderr
        assert self.list_processes() == []
        assert self.listening_addresses <= _LOOPBACK_ADDRESSES
        assert not self.blocked_hosts_path.exists(), self.blocked_hosts_path.read_text()


def run_cli(
    directory: Path, *arguments: object, expected_exit_code: int = 0, timeout: float = 300, **options: object
) -> dict:
    """Run `crossray ARGUMENTS --json` to completion and return its result. `options` go to `CliProcess`."""
    with CliProcess(directory, *arguments, **options) as command:
        command.wait_for_exit(expected_exit_code, timeout)
        return command.read_result()
