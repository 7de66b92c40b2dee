"""Bootstrap confidence intervals: how much a mean recall would vary with another sample of test items."""

from collections.abc import Sequence

import numpy as np

from crossray.evaluation.metrics import QueryMetrics, RetrievalMetrics

_BOOTSTRAP_SAMPLE_COUNT = 2000
_MAX_WEIGHTS_PER_BATCH = 2**22  # bounds the memory of one group-by-sample weight matrix


def bootstrap_mean_recalls(model_metrics: Sequence[RetrievalMetrics]) -> np.ndarray:
    """Return each model's mean recall in percent on each bootstrap sample, as a [model, sample] array.

    A sample draws as many groups as the test set has, with replacement, and takes all queries of each drawn group.
    Groups are drawn instead of queries because the captions of one image tend to succeed or fail together.

    `model_metrics` must all come from the same items. Every model gets the same samples, so the difference between two
    rows is a paired bootstrap. The seed is fixed, so the result is reproducible.
    """
    group_ids = model_metrics[0].group_ids
    group_count = len(group_ids)

    def sum_by_group(direction: QueryMetrics, query_values: np.ndarray | None) -> np.ndarray:
        """Return each group's sum of `query_values`, or its query count in `direction` if `query_values` is None."""
        return np.bincount(np.searchsorted(group_ids, direction.group_ids), query_values, group_count).astype(float)

    hit_sums = np.array(  # [model, direction, group]
        [
            [sum_by_group(direction, direction.hits.mean(1)) for direction in metrics.nonempty_directions]
            for metrics in model_metrics
        ]
    )
    query_counts = np.array([sum_by_group(direction, None) for direction in model_metrics[0].nonempty_directions])
    generator = np.random.default_rng(0)
    group_probabilities = np.full(group_count, 1 / group_count)
    batch_size = max(1, _MAX_WEIGHTS_PER_BATCH // group_count)
    recall_batches = []
    for start in range(0, _BOOTSTRAP_SAMPLE_COUNT, batch_size):
        sample_count = min(batch_size, _BOOTSTRAP_SAMPLE_COUNT - start)
        draw_counts = generator.multinomial(group_count, group_probabilities, sample_count).T  # [group, sample]
        direction_recalls = (hit_sums @ draw_counts) / (query_counts @ draw_counts).clip(min=1)
        recall_batches.append(100 * direction_recalls.mean(1))
    return np.hstack(recall_batches)


def compute_confidence_interval(bootstrap_values: np.ndarray) -> tuple[float, float]:
    """Return the 95% percentile interval of `bootstrap_values`: their 2.5th and 97.5th percentiles."""
    lower_bound, upper_bound = np.percentile(bootstrap_values, [2.5, 97.5])
    return float(lower_bound), float(upper_bound)
