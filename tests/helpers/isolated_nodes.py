"""Ray nodes that share nothing: each has separate network, PID and mount namespaces. They need root."""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from helpers.manifests import LAUNCHER_CONFIG

SERVICES_ADDRESS, HEAD_ADDRESS, WORKER_ADDRESS = "10.77.0.1", "10.77.0.2", "10.77.0.3"
_START_TIMEOUT_SECONDS = 180
_THREAD_NETWORK_NAMESPACE = Path("/proc/thread-self/ns/net")
_UNSHARE_COMMAND = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_BOOT_SCRIPT = """
set -e
mkdir -p /tmp/ray /tmp/haproxy-serve
mount --bind "$SCRATCH/ray" /tmp/ray
mount --bind "$SCRATCH/haproxy" /tmp/haproxy-serve
mount --bind "$SCRATCH/home" "$HOME"
cd "$HOME"
until ip link show eth0; do sleep 0.1; done
ip link set lo up
ip address add "$ADDRESS/24" dev eth0
ip link set eth0 up
"""
_RAY_VARIABLES = {
    "RAY_TMPDIR": "/tmp",
    "RAY_HEAD_IP": HEAD_ADDRESS,
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",  # as in cluster/Dockerfile
    # Ray then detects a dead node in about 20 seconds instead of 65.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "4",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "GLOO_SOCKET_IFNAME": "eth0",
    "PYTHONUNBUFFERED": "1",
}


def _run_ip_command(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def enter_network_namespace() -> Iterator[None]:
    """Move this thread, and the processes that it starts, into a new network with a bridge and no outside route."""
    if os.geteuid():
        pytest.skip("network namespaces need root")
    with _THREAD_NETWORK_NAMESPACE.open() as original_namespace:
        os.unshare(os.CLONE_NEWNET)
        try:
            _run_ip_command("link set lo up")
            _run_ip_command("link add hub type bridge")
            _run_ip_command(f"address add {SERVICES_ADDRESS}/24 dev hub")
            _run_ip_command("link set hub address 02:00:00:00:00:01 up")  # otherwise it changes with the bridge's ports
            yield
        finally:
            os.setns(original_namespace, os.CLONE_NEWNET)


def find_processes(processes: list[psutil.Process], title: str) -> list[psutil.Process]:
    """Return those of `processes` whose command line contains `title`."""
    matches = []
    for process in processes:
        with suppress(psutil.Error):
            if title in " ".join(process.cmdline()):
                matches.append(process)
    return matches


class IsolatedNodes(ExitStack):
    """Ray nodes with one CPU each, started by the VM launcher's commands and killed on exit.

    Each node's home is mounted over `hidden_directory`, so that the node cannot read the test's files there.
    """

    def __init__(self, directory: Path, hidden_directory: Path, credentials: dict[str, str]) -> None:
        super().__init__()
        self._directory, self._hidden_directory, self._credentials = directory, hidden_directory, credentials
        self._processes: dict[str, subprocess.Popen] = {}
        self.token, self.api_key = secrets.token_hex(32), secrets.token_hex(16)
        self.callback(self._kill_all_nodes)

    def start_node(self, address: str) -> None:
        """Start the node at `address`, unless it is running, and wait until it has joined the cluster."""
        if address in self._processes:
            return
        scratch_directory = self._directory / f"node-{address}-{time.time_ns()}"
        for name in ("ray", "haproxy", "home"):
            (scratch_directory / name).mkdir(parents=True)
        (scratch_directory / "home" / "ray_bootstrap_config.yaml").write_text("{}")  # disables the cloud metadata probe
        (scratch_directory / "home" / ".crossray_api_key").write_text(self.api_key)
        environment = {
            **self._credentials,
            **_RAY_VARIABLES,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self._hidden_directory),
            "TMPDIR": str(self._hidden_directory),
            "SCRATCH": str(scratch_directory),
            "ADDRESS": address,
            "RAY_AUTH_TOKEN": self.token,
        }
        log_file = scratch_directory / "log"
        with log_file.open("w") as output:
            command = [*_UNSHARE_COMMAND, "sh", "-c", _build_start_script(address)]
            node = self._processes[address] = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        while Path(f"/proc/{node.pid}/ns/net").readlink() == _THREAD_NETWORK_NAMESPACE.readlink():
            time.sleep(0.05)
        mac_address = f"02:00:00:00:00:0{address[-1]}"
        _run_ip_command(f"link add veth{node.pid} type veth peer name eth0 address {mac_address} netns {node.pid}")
        _run_ip_command(f"link set veth{node.pid} master hub up")
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while "Ray runtime started" not in log_file.read_text():
            assert node.poll() is None and time.monotonic() < deadline, log_file.read_text()
            time.sleep(0.3)

    def kill_node(self, address: str) -> None:
        """Kill every process of the node at `address`, without notice to the cluster."""
        node = self._processes.pop(address)
        node.kill()
        node.wait()

    def list_processes(self) -> list[psutil.Process]:
        """Return the processes of all running nodes."""
        return [child for node in self._processes.values() for child in psutil.Process(node.pid).children(True)]

    def _kill_all_nodes(self) -> None:
        for address in list(self._processes):
            self.kill_node(address)


def _build_start_script(address: str) -> str:
    """Return a shell script that configures the namespaces and then runs the launcher's start commands."""
    is_head = address == HEAD_ADDRESS
    *setup_commands, start = LAUNCHER_CONFIG["head_start_ray_commands" if is_head else "worker_start_ray_commands"]
    start = start.partition("--autoscaling-config")[0]  # that option needs AWS
    start += f" --node-ip-address={address} --num-cpus=1 --object-store-memory={2**28} --block"
    start += f" --dashboard-host={address}" if is_head else ""
    return "\n".join([_BOOT_SCRIPT, *setup_commands, start])
