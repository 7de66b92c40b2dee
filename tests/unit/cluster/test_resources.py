import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossray.errors import UserError
from crossray_cluster.autoscaling import read_node_groups
from crossray_cluster.resources import ClusterResources, compute_capacity


@given(st.integers(1, 4), st.integers(1, 128), st.integers(1, 64))
def test_workers_reserve_at_most_half_of_a_node(node_count, core_count, worker_count):
    cpus = ClusterResources(node_count, core_count, 0).compute_cpus_per_process(worker_count)
    assert cpus > 0
    assert cpus < 1 or cpus == int(cpus)  # Ray accepts no other values
    assert cpus * -(-worker_count // node_count) <= core_count / 2 + 1e-9


def test_capacity_counts_only_entirely_free_gpus():
    def compute_with_free_gpus(free_gpus, with_gpus=True):
        return compute_capacity([{"CPU": 4}, *[{"CPU": 16, "GPU": 2}] * 2], free_gpus, None, False, with_gpus)

    assert compute_with_free_gpus([2, 2]) == ClusterResources(2, 16, 4, 1, 2, 4)
    assert compute_with_free_gpus([1.5, 1.5]).gpu_count == 2
    assert compute_with_free_gpus([0.5, 0.5]) == ClusterResources(2, 16, 1, 0.5, 2, 4)
    assert compute_with_free_gpus([0, 0]) == ClusterResources(2, 16, 1, 1, 2, 4)
    assert compute_with_free_gpus([], with_gpus=False) == ClusterResources(3, 4, 0, 1, 3)


@pytest.mark.parametrize(
    ("gpu_node_count", "expected"),
    [(4, ClusterResources(1, 12, 1, 1, 4, 4, True)), (0, ClusterResources(1, 8, 0, 1, 8, 0, True))],
)
def test_capacity_includes_declared_groups(monkeypatch, gpu_node_count, expected):
    groups = [{"cpus": 8, "max_nodes": 8}, {"cpus": 12, "gpus": 1, "max_nodes": gpu_node_count}]
    monkeypatch.setenv("CROSSRAY_NODE_GROUPS", json.dumps(groups))
    assert compute_capacity([{}], [], read_node_groups(), True, True) == expected


def test_invalid_node_groups_are_rejected(monkeypatch):
    monkeypatch.setenv("CROSSRAY_NODE_GROUPS", '[{"cpu": 8, "max_nodes": 1}]')
    with pytest.raises(UserError, match="CROSSRAY_NODE_GROUPS must be JSON"):
        read_node_groups()
