"""The statistics of the promotion gate, on simulated per-query results."""

import numpy as np
import pytest

from crossray.errors import UserError
from crossray.evaluation.metrics import QueryMetrics, RetrievalMetrics
from crossray.evaluation.slices import Slice
from crossray.release.gate import compare_metrics, compare_slices
from crossray.release.settings import GateSettings, RegressionDataset

ITEM_INDICES = np.arange(1200)
LABELS = ITEM_INDICES // 40
SLICES = [Slice("label", str(label), label == LABELS, label == LABELS) for label in range(30)]


def simulate_metrics(hit_probability, seed):
    """Return the metrics of a model that answers each query correctly with `hit_probability`."""
    is_hit = np.random.default_rng(seed).random(len(ITEM_INDICES)) < hit_probability
    hits = is_hit[:, None].repeat(3, 1).astype(float)
    query_metrics = QueryMetrics(hits, np.full(len(ITEM_INDICES), np.nan), ITEM_INDICES)
    return RetrievalMetrics(query_metrics, query_metrics)


def list_worse_slices(baseline, candidate, **settings):
    comparisons = compare_slices(baseline, candidate, SLICES, GateSettings(**settings))
    return [comparison["value"] for comparison in comparisons if comparison["worse"]]


def test_confidence_interval_is_paired_and_matches_the_normal_approximation():
    baseline = simulate_metrics(0.5, seed=0)
    assert compare_metrics(baseline, simulate_metrics(0.5, seed=0))["interval"] == (0, 0)
    low, high = compare_metrics(baseline, simulate_metrics(0.5, seed=1))["interval"]
    assert high - low == pytest.approx(2 * 1.96 * 100 * (0.5 / len(ITEM_INDICES)) ** 0.5, rel=0.1)


def test_regression_on_one_slice_is_detected_despite_an_overall_gain():
    baseline, candidate = simulate_metrics(0.6, seed=0), simulate_metrics(np.where(LABELS == 0, 0.05, 0.7), seed=1)
    assert compare_metrics(baseline, candidate)["gain"] > 0
    assert list_worse_slices(baseline, candidate) == ["0"]
    assert list_worse_slices(baseline, candidate, slice_items=41) == []


@pytest.mark.parametrize("seed", range(1, 6))
def test_equally_good_model_has_no_worse_slice(seed):
    assert list_worse_slices(simulate_metrics(0.6, seed=0), simulate_metrics(0.6, seed)) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"margin": -1}, r"gate\.margin must be at least 0"),
        ({"max_items": 19}, r"gate\.max_items must be at least gate\.min_items=20"),
        ({"guards": [RegressionDataset("data", -1)]}, r"gate\.guards\.margin must be at least 0"),
    ],
)
def test_gate_settings_out_of_range_are_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        GateSettings(**settings)
