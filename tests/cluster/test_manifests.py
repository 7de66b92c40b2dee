"""Validates the files in cluster/. test_two_nodes.py runs their commands."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from crossray_cluster.autoscaling import NodeGroup, read_node_groups
from helpers.cli_process import CliProcess, run_cli
from helpers.manifests import CLUSTER_DIRECTORY, LAUNCHER_CONFIG, SERVE_CONFIG, read_resource

DOCKERFILE = (CLUSTER_DIRECTORY / "Dockerfile").read_text()


def forbid_unknown_fields(schema):
    """Return a strict copy of `schema`. Kubernetes drops unknown fields, which would hide a misspelling."""
    if isinstance(schema, list):
        return list(map(forbid_unknown_fields, schema))
    if not isinstance(schema, dict):
        return schema
    default = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return {**default, **{key: forbid_unknown_fields(value) for key, value in schema.items()}}


def select_resources(resources, kind):
    return [resource for resource in resources if resource["kind"] == kind]


@pytest.fixture(scope="module")
def resources(tmp_path_factory):
    """The output of `kubectl kustomize`, with the example secrets."""
    if not shutil.which("kubectl"):
        pytest.skip("kubectl must be on the PATH")
    directory = shutil.copytree(CLUSTER_DIRECTORY / "kuberay", tmp_path_factory.mktemp("kuberay"), dirs_exist_ok=True)
    for example in directory.glob("*.example"):
        shutil.copy(example, example.with_suffix(""))
    return list(yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", directory])))


@pytest.mark.parametrize("kind", ["RayCluster", "RayJob", "RayService"])
def test_ray_resource_matches_its_schema(resources, real_data_directory, kind):
    definition_file = real_data_directory / "kuberay" / f"ray.io_{kind.lower()}s.yaml"
    versions = yaml.load(definition_file.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    [schema] = [version["schema"]["openAPIV3Schema"] for version in versions if version["name"] == "v1"]
    [manifest] = select_resources(resources, kind)
    validator = jsonschema.Draft4Validator(forbid_unknown_fields(schema))
    validator.validate(manifest)
    assert not validator.is_valid({**manifest, "spec": {**manifest["spec"], "rayVerison": "2"}})


def test_kustomization_provides_every_image_and_secret(resources):
    text = yaml.safe_dump(resources)
    images = {image.partition(":")[0] for image in re.findall(r"image: (\S+)", text)}
    assert images == {"registry.example.com/crossray", "postgres"}
    provided_secrets = {secret["metadata"]["name"] for secret in select_resources(resources, "Secret")}
    assert set(re.findall(r"secret(?:Name|Ref|KeyRef):\s+(?:key: \S+\s+)?(?:name: )?(\S+)", text)) == provided_secrets


def test_serve_config_and_launcher_config_match_ray_schemas():
    import ray
    from ray.autoscaler._private.util import prepare_config, validate_config
    from ray.serve.schema import ServeDeploySchema

    assert ServeDeploySchema.model_validate(SERVE_CONFIG).applications[0].args["name"] == "photos"
    validate_config(prepare_config(LAUNCHER_CONFIG))  # as `ray up` does; it sends no request to AWS
    manifests = "".join(map(Path.read_text, CLUSTER_DIRECTORY.glob("kuberay/*.yaml")))
    assert set(re.findall(r"rayVersion: (\S+)", manifests)) == {ray.__version__}


def test_dockerfile_copies_every_package_and_runs_unprivileged():
    project_root = CLUSTER_DIRECTORY.parent
    ignore_patterns = (project_root / ".dockerignore").read_text().split()
    sources = [name for line in re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.MULTILINE) for name in line.split()]
    for source in sources:
        assert (project_root / source).exists() and f"!{source}" in ignore_patterns
    package_directories = re.findall(r"^ +crossray\w* = (\w+/\w+)$", (project_root / "setup.cfg").read_text(), re.M)
    assert len(package_directories) == 4
    for directory in package_directories:
        assert any(Path(directory).is_relative_to(source) for source in sources), directory
    assert re.findall(r"^USER (\S+)", DOCKERFILE, re.MULTILINE) == ["1000"]
    program, *arguments = json.loads(DOCKERFILE.rpartition("CMD ")[2])
    assert b"submit" in subprocess.check_output([Path(sys.executable).with_name(program), *arguments])


def test_dockerfile_installs_only_torch_from_its_index_and_runs_workers_at_normal_priority():
    [install_line] = [line for line in DOCKERFILE.splitlines() if "--index-url" in line]
    assert "--no-deps" in install_line and install_line.endswith(" torch")
    assert "RAY_worker_niceness=0" in DOCKERFILE


@pytest.mark.slow
@pytest.mark.cluster
def test_stack_script_runs_a_job_and_listens_only_on_loopback(server_binaries, shared_directory, tmp_path):
    data_file = tmp_path / "texts.csv"
    data_file.write_text("caption\na red bar\na blue bar\n")
    with CliProcess(tmp_path, shared_directory, argv_prefix=[sys.executable, CLUSTER_DIRECTORY / "stack.py"]) as stack:
        result = run_cli(tmp_path, "submit", "--", "prepare", data_file, "--image-column=none", **stack.read_result())
        assert result["folder"].startswith("s3://")
        stack.wait_until(lambda: True)  # records the listening addresses
        stack.process.terminate()
        stack.process.wait(120)
        assert (stack.process.returncode, stack.blocked_hosts_path.exists()) == (0, False), (
            stack.stderr_path.read_text()
        )
        assert stack.listening_addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize("kind", ["RayCluster", "RayService"])
def test_ray_cluster_declares_its_worker_groups(kind, monkeypatch):
    spec = read_resource(f"{kind.lower()}.yaml", kind)["spec"]
    spec, expected_groups = spec.get("rayClusterConfig", spec), []
    for group in spec["workerGroupSpecs"]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        expected_groups.append(
            NodeGroup(cpus=limits["cpu"], gpus=limits.get("nvidia.com/gpu", 0), max_nodes=group["maxReplicas"])
        )
    head_container = spec["headGroupSpec"]["template"]["spec"]["containers"][0]
    variables = {variable["name"]: variable.get("value") for variable in head_container["env"]}
    monkeypatch.setenv("CROSSRAY_NODE_GROUPS", variables["CROSSRAY_NODE_GROUPS"])
    assert read_node_groups() == expected_groups


def test_launcher_config_declares_its_worker_groups_and_exposes_gpus(monkeypatch):
    run_options = shlex.split(" ".join(LAUNCHER_CONFIG["docker"]["run_options"]))
    variables = dict(option.split("=", 1) for option in run_options if "=" in option)
    head, *workers = LAUNCHER_CONFIG["available_node_types"].values()
    monkeypatch.setenv("CROSSRAY_NODE_GROUPS", variables["CROSSRAY_NODE_GROUPS"])
    assert read_node_groups() == [
        NodeGroup(cpus=node["resources"]["CPU"], gpus=node["resources"].get("GPU", 0), max_nodes=node["max_workers"])
        for node in workers
    ]
    assert variables["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert all("nvidia-driver-gpu-ubuntu-24.04" in node["node_config"]["ImageId"] for node in (head, *workers))


def test_every_pod_with_open_ports_has_a_network_policy(resources):
    policies = {policy["metadata"]["name"]: policy["spec"] for policy in select_resources(resources, "NetworkPolicy")}
    selectors = [policy["podSelector"]["matchLabels"] for policy in policies.values()]
    for labels in ({"ray.io/is-ray-node": "yes"}, {"app": "mlflow"}, {"app": "mlflow-postgres"}):
        assert labels in selectors
    assert [rule["ports"] for rule in policies["ray"]["ingress"] if "from" not in rule] == [[{"port": 8000}]]


def test_mlflow_receives_neither_the_ray_token_nor_the_api_key(resources):
    [deployment] = select_resources(resources, "Deployment")
    secret_names = set(re.findall(r"secret(?:Ref|KeyRef):\s+(?:key: \S+\s+)?name: (\S+)", yaml.safe_dump(deployment)))
    secrets = [secret for secret in select_resources(resources, "Secret") if secret["metadata"]["name"] in secret_names]
    keys = {key for secret in secrets for key in secret["data"]}
    assert keys == {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "POSTGRES_PASSWORD"}
