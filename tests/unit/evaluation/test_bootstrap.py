import numpy as np
import pytest

from crossray.evaluation.bootstrap import bootstrap_mean_recalls, compute_confidence_interval
from crossray.evaluation.metrics import QueryMetrics, RetrievalMetrics

IMAGE_COUNT = 400


def create_metrics(hit_count):
    """Return metrics in which the first `hit_count` images, and all five captions of each, are hits."""

    def create_direction(queries_per_image):
        group_ids = np.repeat(np.arange(IMAGE_COUNT), queries_per_image)
        hits = (group_ids < hit_count)[:, None] * np.ones(3)
        return QueryMetrics(hits, np.full(len(group_ids), np.nan), group_ids)

    return RetrievalMetrics(create_direction(1), create_direction(5))


def test_interval_width_depends_on_the_image_count_and_not_the_caption_count():
    [recalls] = bootstrap_mean_recalls([create_metrics(200)])
    half_width = 100 * 1.96 * np.sqrt(0.25 / IMAGE_COUNT)
    assert compute_confidence_interval(recalls) == pytest.approx((50 - half_width, 50 + half_width), abs=0.5)


def test_samples_are_paired_between_models():
    baseline_recalls, candidate_recalls = bootstrap_mean_recalls([create_metrics(200), create_metrics(208)])
    lower_bound, upper_bound = compute_confidence_interval(candidate_recalls - baseline_recalls)
    assert 0 < lower_bound < 2 < upper_bound < 4
