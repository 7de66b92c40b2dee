"""The statistics of the promotion gate, which compares a candidate with a baseline on the same held-out items."""

from collections.abc import Iterable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossray.data.dataset import Dataset
from crossray.data.schema import IMAGE_HASH_COLUMN
from crossray.evaluation.bootstrap import bootstrap_mean_recalls, compute_confidence_interval
from crossray.evaluation.metrics import RetrievalMetrics
from crossray.evaluation.slices import Slice
from crossray.model.spec import read_training_image_hashes, truncate_image_hashes
from crossray.release.settings import GateSettings
from crossray.storage import StoragePath

_FAMILY_WISE_ERROR_RATE = 0.025  # the probability that any slice of an equally good model is reported as worse
_FLOAT_TOLERANCE = 1e-9
_STANDARD_ERROR_KEY = "spread"  # its name in `gate.json` and in JSON output


def select_held_out_items(dataset: Dataset, model_directories: Sequence[StoragePath]) -> Dataset:
    """Return the captioned items of `dataset` that no model in `model_directories` was trained or validated on.

    If a model has seen one image of a group, the entire group is excluded.
    """
    dataset = dataset.select_paired_items()
    training_hashes = np.concatenate([read_training_image_hashes(directory) for directory in model_directories])
    is_seen = np.isin(truncate_image_hashes(dataset.items[IMAGE_HASH_COLUMN].to_pylist()), training_hashes)
    seen_groups = dataset.items["group"].filter(is_seen).drop_null().combine_chunks()
    return dataset.filter_items(pc.invert(pc.or_(pa.array(is_seen), pc.is_in(dataset.items["group"], seen_groups))))


def count_independent_items(dataset: Dataset) -> int:
    """Return the number of images in `dataset`, counting each group once, since its results are correlated."""
    if not dataset:
        return 0
    group_ids, _ = dataset.build_pair_index().compute_image_groups_and_labels()
    return len(np.unique(group_ids))


def compare_metrics(baseline: RetrievalMetrics, candidate: RetrievalMetrics) -> dict[str, Any]:
    """Compare the mean recalls of `baseline` and `candidate` on the same queries, with a paired bootstrap.

    The result has the candidate's `gain` in points, its 95% confidence `interval`, and its standard error.
    """
    baseline_samples, candidate_samples = bootstrap_mean_recalls([baseline, candidate])
    gain_samples = candidate_samples - baseline_samples
    return {
        "items": len(candidate.group_ids),
        "mean_recall": candidate.mean_recall,
        "baseline_mean_recall": baseline.mean_recall,
        "gain": candidate.mean_recall - baseline.mean_recall,
        "interval": compute_confidence_interval(gain_samples),
        _STANDARD_ERROR_KEY: float(gain_samples.std()),
    }


def is_worse_overall(comparison: dict[str, Any], margin: float) -> bool:
    """Return whether the candidate in `comparison`, from `compare_metrics`, lost more than `margin` points."""
    return bool(comparison["gain"] < -margin - _FLOAT_TOLERANCE)


def compare_slices(
    baseline: RetrievalMetrics, candidate: RetrievalMetrics, slices: Iterable[Slice], settings: GateSettings
) -> list[dict[str, Any]]:
    """Return a comparison of `baseline` and `candidate` for each of `slices`, lowest gain first.

    A comparison's `worse` is true if its slice has at least `settings.slice_items` items, and the upper confidence
    bound of its gain is below `-settings.slice_margin`. Among many slices, some lose by chance, so the bound has a
    Bonferroni correction for the number of tested slices. A slice is the subset of queries that share one label,
    attribute value or writing system.
    """
    comparisons = []
    for query_slice in slices:
        masks = (query_slice.image_mask, query_slice.caption_mask)
        comparison = compare_metrics(baseline.select_queries(*masks), candidate.select_queries(*masks))
        comparisons.append({"by": query_slice.column, "value": query_slice.value, **comparison})
    tested_count = sum(comparison["items"] >= settings.slice_items for comparison in comparisons)
    z_score = NormalDist().inv_cdf(1 - _FAMILY_WISE_ERROR_RATE / max(1, tested_count))
    for comparison in comparisons:
        upper_bound = comparison["gain"] + z_score * comparison.pop(_STANDARD_ERROR_KEY)
        comparison["worse"] = comparison["items"] >= settings.slice_items and upper_bound < -settings.slice_margin
    return sorted(comparisons, key=lambda comparison: comparison["gain"])


def format_comparison(comparison: dict[str, Any]) -> str:
    """Return `comparison`, from `compare_metrics` or `compare_slices`, as a phrase for a message."""
    return (
        "mean recall {mean_recall:.2f} against {baseline_mean_recall:.2f} on {items:,} items "
        "(gain {gain:+.2f}, 95% interval {interval[0]:+.2f} to {interval[1]:+.2f})"
    ).format(**comparison)
