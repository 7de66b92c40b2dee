"""The contents of the manifests in cluster/, for the tests that validate them or run their commands."""

from pathlib import Path

import yaml

CLUSTER_DIRECTORY = Path(__file__).parents[2] / "cluster"
LAUNCHER_CONFIG = yaml.safe_load((CLUSTER_DIRECTORY / "aws.yaml").read_text())


def read_resource(file_name: str, kind: str) -> dict:
    """Return the first Kubernetes resource of `kind` in cluster/kuberay/`file_name`."""
    resources = yaml.safe_load_all((CLUSTER_DIRECTORY / "kuberay" / file_name).read_text())
    return next(resource for resource in resources if resource["kind"] == kind)


def _get_container_command(workload_spec: dict) -> list[str]:
    [container] = workload_spec["template"]["spec"]["containers"]
    return [*container["command"], *container.get("args", ())]


MLFLOW_COMMAND = _get_container_command(read_resource("mlflow.yaml", "Deployment")["spec"])
RETRAIN_COMMAND = _get_container_command(read_resource("retrain.yaml", "CronJob")["spec"]["jobTemplate"]["spec"])
FIRST_RELEASE_COMMAND = read_resource("rayjob.yaml", "RayJob")["spec"]["entrypoint"]
SERVE_CONFIG = yaml.safe_load(read_resource("rayservice.yaml", "RayService")["spec"]["serveConfigV2"])
