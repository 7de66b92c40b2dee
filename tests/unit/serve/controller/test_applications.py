from hypothesis import given
from hypothesis import strategies as st

from crossray_cluster.autoscaling import NodeGroup
from crossray_cluster.resources import compute_capacity
from crossray_serve.controller.applications import build_encoder_options
from crossray_serve.settings import ServingSettings

ENCODER_COUNT = 4  # two for each of two releases


@given(st.integers(2, 16), st.integers(1, 96), st.integers(0, 4), st.none() | st.integers(1, 999))
def test_two_releases_at_maximum_size_fit_the_cluster(max_nodes, cpus, gpus, max_replicas):
    resources = compute_capacity([{}], [], [NodeGroup(cpus=cpus, gpus=gpus, max_nodes=max_nodes)], True, True)
    thread_count = max(1, min(cpus // 2, 4))
    options = build_encoder_options(ServingSettings(max_replicas=max_replicas), resources, thread_count, 0)
    replica_count, reserved = options["autoscaling_config"]["max_replicas"], options["ray_actor_options"]
    assert ENCODER_COUNT * replica_count * reserved["num_gpus"] <= max_nodes * gpus
    assert ENCODER_COUNT * replica_count * reserved["num_cpus"] <= max_nodes * cpus + 1e-9
    if not gpus:
        assert replica_count <= max_nodes * options["max_replicas_per_node"]
        assert ENCODER_COUNT * options["max_replicas_per_node"] * reserved["num_cpus"] <= cpus + 1e-9
