"""A Ray head without CPUs under Ray's real autoscaler, whose node provider starts the worker nodes on this machine."""

import json
import os
import secrets
import sys
import tempfile
from pathlib import Path

import httpx
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

from helpers.cli_process import CliProcess

_DASHBOARD_URL, _SERVICE_URL = "http://127.0.0.1:8265", "http://127.0.0.1:8000"
_OBJECT_STORE_BYTES = 2**29
_REQUIRED_LIST_KEYS = [
    *("initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands"),
    *("cluster_synced_files", "head_start_ray_commands", "worker_start_ray_commands"),
]


class AutoscalingCluster(CliProcess):
    """A `ray start --head` process. It uses Ray's default ports, so start it in a separate network namespace.

    `variables` are the environment of the nodes and their clients. `dashboard` and `service` are HTTP clients for
    Ray's dashboard and for a deployed service.
    """

    def __init__(
        self, directory: Path, worker_resources: dict, max_worker_count: int, idle_seconds: float, **variables: str
    ) -> None:
        self.directory = directory
        # `ray start` records its address there, and a Unix socket's path must be short.
        self._ray_directory = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        (directory / "user").mkdir(parents=True, exist_ok=True)
        (directory / "user" / "ray_bootstrap_config.yaml").write_text("{}")  # disables the cloud metadata probe
        config_file = directory / "autoscaler.yaml"
        config_file.write_text(json.dumps(_build_autoscaler_config(worker_resources, max_worker_count, idle_seconds)))
        self.variables = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": self._ray_directory.name,
            "CROSSRAY_API_KEY": secrets.token_hex(16),
            **variables,
        }
        super().__init__(
            directory,
            *("start", "--head", "--block", "--num-cpus=0", "--num-gpus=0", "--disable-usage-stats"),
            *(f"--autoscaling-config={config_file}", f"--object-store-memory={_OBJECT_STORE_BYTES}"),
            argv_prefix=[sys.executable, "-u", str(Path(sys.executable).with_name("ray"))],
            json_output=False,
            PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            AUTOSCALER_UPDATE_INTERVAL_S="1",
            GLOO_SOCKET_IFNAME="lo",
            RAY_FAKE_CLUSTER="1",
            RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
            RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.5",
            RAY_USAGE_STATS_REPORT_URL="disabled",
            RAY_enable_autoscaler_v2="1",
            RAY_enable_metrics_collection="0",
            RAY_worker_niceness="0",
            **self.variables,
        )
        self.dashboard = _create_client(_DASHBOARD_URL, self.variables["RAY_AUTH_TOKEN"])
        self.service = _create_client(_SERVICE_URL, self.variables["CROSSRAY_API_KEY"])

    def __enter__(self) -> "AutoscalingCluster":
        try:
            self.wait_until(
                lambda: "Ray runtime started" in self.stdout_path.read_text() + self.stderr_path.read_text()
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception_info: object) -> None:
        super().__exit__(*exception_info)
        self._ray_directory.cleanup()

    def count_workers(self) -> int:
        """Return the number of live worker nodes."""
        nodes = self.dashboard.get("/api/v0/nodes", params={"limit": 1000}).json()["data"]["result"]["result"]
        return sum(node["state"] == "ALIVE" and not node["is_head_node"] for node in nodes)

    def get_applications(self) -> dict[str, dict]:
        """Return the details of each Ray Serve application, by name."""
        return self.dashboard.get("/api/serve/applications/").json()["applications"]


def _build_autoscaler_config(worker_resources: dict, max_worker_count: int, idle_seconds: float) -> dict:
    return {
        **{key: [] for key in _REQUIRED_LIST_KEYS},
        **{"cluster_name": "test", "auth": {}, "docker": {}, "file_mounts": {}},
        "max_workers": max_worker_count,
        "idle_timeout_minutes": idle_seconds / 60,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "head_node_id": FAKE_HEAD_NODE_ID,
            **dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "launch_multiple"), True),
            "disable_launch_config_check": True,
        },
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {
                "resources": {**worker_resources, "object_store_memory": _OBJECT_STORE_BYTES},
                "node_config": {},
                "min_workers": 0,
                "max_workers": max_worker_count,
            },
        },
    }


def _create_client(url: str, bearer_token: str) -> httpx.Client:
    return httpx.Client(base_url=url, headers={"Authorization": f"Bearer {bearer_token}"}, timeout=120, trust_env=False)
