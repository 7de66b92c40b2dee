"""Run the full stack on one machine: SeaweedFS for S3, MLflow on PostgreSQL, and a Ray head with one worker node.

    micromamba create -p ~/servers -c conda-forge seaweedfs postgresql
    PATH=~/servers/bin:$PATH python cluster/stack.py DIRECTORY

It prints a command that sets the environment in another shell, and runs until Ctrl-C. DIRECTORY keeps the data for
the next start.
"""

import argparse
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import boto3
import httpx
from botocore.config import Config

from crossray.environment import configure_process
from crossray_cluster.local import create_local_ray_variables

BUCKET = "crossray"
SERVER_BINARIES = ("weed", "initdb", "postgres")
_LOOPBACK_ADDRESS = "127.0.0.1"
_START_TIMEOUT_SECONDS = 180
_STOP_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.3


def find_free_ports(port_count: int) -> list[int]:
    """Return `port_count` distinct TCP ports that are free on loopback."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((_LOOPBACK_ADDRESS, 0))) for _ in range(port_count)]
        return [server_socket.getsockname()[1] for server_socket in sockets]


class LocalServices(ExitStack):
    """Starts S3, PostgreSQL and MLflow with their data in `directory`, and stops them on exit.

    S3 and MLflow listen on `host`. `environment` has the variables with which a client reaches them.
    """

    def __init__(self, directory: Path, host: str = _LOOPBACK_ADDRESS) -> None:
        super().__init__()
        configure_process()  # the servers inherit its telemetry settings
        self.directory, self.host = directory, host
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._s3_port, self._mlflow_port = find_free_ports(2)
        self.callback(self._stop_all_services)
        self.environment = {
            "CROSSRAY_HOME": f"s3://{BUCKET}/workspace",
            "MLFLOW_TRACKING_URI": f"http://{host}:{self._mlflow_port}",
            "AWS_ENDPOINT_URL": f"http://{host}:{self._s3_port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": secrets.token_hex(8),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        }

    @property
    def database_uri(self) -> str:
        """The SQLAlchemy URI of the PostgreSQL database."""
        return f"postgresql+psycopg2://mlflow@/postgres?host={self.directory / 'postgres'}"

    def start_s3(self) -> None:
        """Start SeaweedFS as the service `s3`, and create `BUCKET`."""
        data_directory = self.directory / "s3"
        data_directory.mkdir(parents=True, exist_ok=True)
        port_flags = [f"{server}.port{suffix}" for server in ("master", "volume", "filer") for suffix in ("", ".grpc")]
        port_flags.append("s3.port.grpc")
        ports = dict(zip(port_flags, find_free_ports(len(port_flags)), strict=True))
        ports |= {"s3.port": self._s3_port, "s3.port.iceberg": 0}
        command = ["weed", "server", "-s3", f"-dir={data_directory}", f"-ip={self.host}", f"-ip.bind={self.host}"]
        command += [f"-{flag}={port}" for flag, port in ports.items()]
        command += ["-master.volumeSizeLimitMB=1024", "-volume.max=1000", "-volume.preStopSeconds=0"]
        self._start_service("s3", [*command, "-master.telemetry=false"], self._create_bucket)

    def start_postgres(self) -> None:
        """Start the service `postgres` on a Unix socket in its data directory, without a TCP port."""
        data_directory = self.directory / "postgres"
        user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
        if not data_directory.exists():
            data_directory.mkdir(0o700, parents=True)
            if user:
                shutil.chown(data_directory, user)
            initdb = ["initdb", "--auth=trust", "--username=mlflow", "--encoding=UTF8", "--no-sync", data_directory]
            subprocess.run(initdb, user=user, cwd=data_directory, check=True, stdout=subprocess.DEVNULL)
        command = ["postgres", "-D", str(data_directory), "-k", str(data_directory), "-h", ""]
        check_command = ["pg_isready", "--quiet", "--host", str(data_directory)]
        self._start_service("postgres", command, lambda: subprocess.run(check_command, check=True), user=user)

    def start_mlflow(self, command: tuple[str, ...] = ("mlflow", "server")) -> None:
        """Start `python -m COMMAND` as the service `mlflow`, on the database of `start_postgres`."""
        options = ["--host", self.host, "--port", str(self._mlflow_port), "--workers", "1"]
        health_url = f"{self.environment['MLFLOW_TRACKING_URI']}/health"
        self._start_service(
            "mlflow",
            [sys.executable, "-m", *command, *options],
            lambda: httpx.get(health_url, trust_env=False).raise_for_status(),
            {"MLFLOW_BACKEND_STORE_URI": self.database_uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        )

    def stop_service(self, name: str) -> None:
        """Interrupt the process group of the service `name`, and then kill what remains of it."""
        process = self._processes.pop(name)
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_STOP_TIMEOUT_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def _stop_all_services(self) -> None:
        for name in reversed(list(self._processes)):
            self.stop_service(name)

    def _start_service(
        self,
        name: str,
        command: list[str],
        check_ready: Callable[[], Any],
        variables: dict[str, str] | None = None,
        user: str | None = None,
    ) -> None:
        """Run `command` with the extra environment `variables`, and wait until `check_ready` does not raise."""
        log_file, deadline = self.directory / f"{name}.log", time.monotonic() + _START_TIMEOUT_SECONDS
        with log_file.open("ab") as output:
            process = self._processes[name] = subprocess.Popen(
                command,
                cwd=self.directory,
                env={**os.environ, **self.environment, **(variables or {})},
                user=user,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(Exception):
                check_ready()
                return
            time.sleep(_POLL_INTERVAL_SECONDS)
        raise RuntimeError(f"{name} did not start; {log_file} ends with:\n{log_file.read_text()[-2000:]}")

    def _create_bucket(self) -> None:
        credentials = {name.lower(): value for name, value in self.environment.items() if "ACCESS_KEY" in name}
        session = boto3.Session(**credentials, region_name=self.environment["AWS_DEFAULT_REGION"])
        single_attempt = Config(retries={"total_max_attempts": 1}, read_timeout=5)
        s3 = session.client("s3", endpoint_url=self.environment["AWS_ENDPOINT_URL"], config=single_attempt)
        if BUCKET not in [bucket["Name"] for bucket in s3.list_buckets().get("Buckets", ())]:
            s3.create_bucket(Bucket=BUCKET)
        s3.put_object(Bucket=BUCKET, Key=".started", Body=os.urandom(4096))  # the volume server is the last to start


@contextmanager
def run_ray_nodes(home: Path) -> Iterator[dict[str, str]]:
    """Run a head and a worker node on loopback, with half of the cores each, and yield a client's variables."""
    os.environ.update(create_local_ray_variables())
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # otherwise the head queries the cloud's metadata addresses
    os.environ.update(HOME=str(home), PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    from ray.cluster_utils import Cluster

    cluster, (dashboard_port, agent_port) = Cluster(), find_free_ports(2)
    node_options: dict[str, Any] = {"num_cpus": max(1, (os.cpu_count() or 2) // 2), "object_store_memory": 2**30}
    try:
        cluster.add_node(
            **node_options,
            include_dashboard=True,
            dashboard_port=dashboard_port,
            dashboard_agent_listen_port=agent_port,
        )
        cluster.add_node(**node_options, dashboard_agent_listen_port=0)
        authentication = {name: os.environ[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
        yield {**authentication, "RAY_API_SERVER_ADDRESS": f"http://{_LOOPBACK_ADDRESS}:{dashboard_port}"}
    finally:
        cluster.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=lambda name: Path(name).resolve(), help="Where the servers keep their data.")
    parser.add_argument("--json", action="store_true", help="Print the variables as one JSON object.")
    options = parser.parse_args()
    if missing_binaries := [binary for binary in SERVER_BINARIES if not shutil.which(binary)]:
        parser.error(f"{', '.join(missing_binaries)} must be on the PATH; see --help")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), LocalServices(options.directory) as services:
        services.start_s3()
        services.start_postgres()
        services.start_mlflow()
        variables = {**services.environment, "CROSSRAY_API_KEY": secrets.token_hex(16)}
        os.environ.update(variables)
        with run_ray_nodes(options.directory / "home") as ray_variables:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has replaced the handler
            variables |= ray_variables
            environment_file = options.directory / "environment"
            environment_file.touch(0o600)
            environment_file.write_text("".join(f"export {name}={value}\n" for name, value in variables.items()))
            print(json.dumps(variables) if options.json else f". {shlex.quote(str(environment_file))}", flush=True)
            while True:
                time.sleep(3600)


if __name__ == "__main__":
    main()
