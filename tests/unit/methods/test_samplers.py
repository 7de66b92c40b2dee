import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crossray.methods.samplers import ClassGroupedSampler


@given(st.integers(0, 9999), st.lists(st.integers(0, 4), min_size=1, max_size=60))
def test_class_grouped_order_is_a_permutation_that_keeps_groups_together(seed, labels):
    labels = np.array(labels)
    order = ClassGroupedSampler(group_size=4).sample_order(labels, np.random.default_rng(seed))
    assert sorted(order) == list(range(len(labels)))
    class_change_count, group_count = np.count_nonzero(np.diff(labels[order])), np.ceil(np.bincount(labels) / 4).sum()
    assert class_change_count < group_count
