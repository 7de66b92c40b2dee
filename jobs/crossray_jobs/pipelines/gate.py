"""Runs the promotion gate: compares a candidate with the model that it would replace, each as it would be served."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from crossray.data.attributes import build_attribute_columns
from crossray.data.dataset import Dataset
from crossray.errors import UserError
from crossray.evaluation.metrics import RetrievalMetrics
from crossray.evaluation.slices import build_slices
from crossray.index.settings import parse_name_list
from crossray.index.snapshot import Snapshot
from crossray.inference.engine import Engine
from crossray.model.spec import MODEL_MANIFEST_FILE, ModelSpec, read_training_image_hashes
from crossray.registry.references import ResolvedVersion, resolve_model_path
from crossray.registry.versions import DATASET_TAG, INITIAL_MODEL_TAG, PRETRAINED_METHOD, get_version
from crossray.release import gate
from crossray.release.release import Release
from crossray.release.settings import RegressionDataset
from crossray.storage import StoragePath, is_complete
from crossray_jobs.context import JobContext
from crossray_jobs.pipelines.evaluate import compute_metrics
from crossray_jobs.pipelines.prepare import load_or_prepare_dataset
from crossray_jobs.pipelines.remove import read_tombstones


@dataclass
class GateResult:
    """The checks that a candidate failed, its metrics, and the reason to record if it failed none."""

    failed_checks: list[str] = field(default_factory=list)
    report: dict[str, Any] = field(default_factory=dict)
    summary: str | None = None


@dataclass(frozen=True)
class _ModelComparison:
    """Evaluates two models on the same items. `model_directories` and `engines` have the baseline first."""

    context: JobContext
    name: str
    model_directories: list[StoragePath]
    engines: list[Engine]

    def select_held_out_items(self, dataset: Dataset, split: str = "all") -> Dataset:
        """Return up to `gate.max_items` items of `split` that neither model was trained on and that are not removed."""
        items = gate.select_held_out_items(dataset.select_split(split), self.model_directories)
        is_removed = read_tombstones(self.context.workspace, self.name, dataset).compute_removed_mask(items.items)
        return items.filter_items(~is_removed).sample_items(self.context.settings.gate.max_items)

    def describe_item_shortage(self, items: Dataset, source: str) -> str | None:
        """Return an error clause if `items`, from `source`, are fewer than `gate.min_items`, and otherwise None."""
        item_count, min_items = gate.count_independent_items(items), self.context.settings.gate.min_items
        if item_count >= min_items:
            return None
        return f"{source} has {item_count} held-out items with captions, fewer than gate.min_items={min_items}"

    def compute_metrics(self, items: Dataset) -> list[RetrievalMetrics]:
        """Return the metrics of the baseline and of the candidate on `items`."""
        models = zip(self.model_directories, self.engines, strict=True)
        return [compute_metrics(self.context, directory, items, engine)[0] for directory, engine in models]


def evaluate_gate(context: JobContext, candidate: Release, champion: ResolvedVersion | None) -> GateResult:
    """Run the promotion checks on `candidate`, and return the failed checks and the metrics.

    The baseline is `champion`, the version that is served, or the candidate's pretrained base if `champion` is None.
    """
    settings, version = context.settings.gate, candidate.version
    tags = get_version(context.workspace, version.name, version.number).tags
    if not champion and tags.get("method") == PRETRAINED_METHOD:
        return GateResult(summary="it is the first version and is not fine-tuned, so there is nothing to compare")
    baseline_directory = champion.directory if champion else _find_pretrained_base(context, version, tags)
    baseline_engine = (champion and _find_served_engine(context, champion)) or Engine(candidate.engine.precision)
    candidate_spec = ModelSpec.from_directory(version.directory)
    has_same_weights = ModelSpec.from_directory(baseline_directory).fingerprint == candidate_spec.fingerprint
    if has_same_weights and not candidate_spec.reranker and baseline_engine == candidate.engine:
        return GateResult(summary=f"it gives the same vectors as {champion or 'its base'}")

    comparison = _ModelComparison(
        context, version.name, [baseline_directory, version.directory], [baseline_engine, candidate.engine]
    )
    if settings.data:
        dataset, split = load_or_prepare_dataset(context, settings.data), "all"
    else:
        dataset, split = _open_version_dataset(context, candidate, tags), "test"
    items = comparison.select_held_out_items(dataset, split)
    result = GateResult(report={"baseline": str(champion or "the untuned base")})
    if shortage := comparison.describe_item_shortage(items, settings.data or "the test split"):
        result.failed_checks.append(f"{shortage}; pass a larger dataset with --data")
    else:
        _check_recall(comparison, items, _select_slice_attributes(context, candidate, dataset, items), result)
    for regression_dataset in settings.guards:
        _check_regression_dataset(comparison, regression_dataset, result)
    return result


def _check_recall(comparison: _ModelComparison, items: Dataset, attributes: list[str], result: GateResult) -> None:
    """Add to `result` the comparison of mean recall on all `items` and on each slice, and any failed checks.

    A slice is the subset of queries that share one label, attribute value or writing system.
    """
    settings = comparison.context.settings.gate
    baseline_metrics, candidate_metrics = comparison.compute_metrics(items)
    overall = gate.compare_metrics(baseline_metrics, candidate_metrics)
    slice_rows = gate.compare_slices(baseline_metrics, candidate_metrics, build_slices(items, attributes), settings)
    result.report |= {**overall, "slices": slice_rows}
    result.summary = gate.format_comparison(overall)
    if gate.is_worse_overall(overall, settings.margin):
        result.failed_checks.append(f"it is worse than {result.report['baseline']}: {result.summary}")
    for row in slice_rows:
        if row["worse"]:
            result.failed_checks.append(
                f"it is worse for the {row['by']} {row['value']!r}: {gate.format_comparison(row)}"
            )


def _check_regression_dataset(comparison: _ModelComparison, dataset: RegressionDataset, result: GateResult) -> None:
    """Add to `result` the comparison of mean recall on `dataset`, an entry of `gate.guards`, and any failed check."""
    items = comparison.select_held_out_items(load_or_prepare_dataset(comparison.context, dataset.data))
    if shortage := comparison.describe_item_shortage(items, f"the regression dataset {dataset.data}"):
        result.failed_checks.append(shortage)
        return
    metrics = gate.compare_metrics(*comparison.compute_metrics(items))
    result.report.setdefault("guards", []).append({"data": dataset.data, **metrics})
    if gate.is_worse_overall(metrics, dataset.margin):
        result.failed_checks.append(
            f"it is worse on the regression dataset {dataset.data}: {gate.format_comparison(metrics)}"
        )


def _select_slice_attributes(context: JobContext, candidate: Release, dataset: Dataset, items: Dataset) -> list[str]:
    """Return the attributes by which to break down recall: `gate.attributes`, or else those `candidate` serves.

    Raises `UserError` if `gate.attributes` names a column that `dataset` lacks. An attribute without a value in `items`
    is omitted.
    """
    requested = context.settings.gate.attributes
    if requested is None:
        names = list(candidate.snapshot.manifest.inputs.attributes)
    else:
        names = list(build_attribute_columns(dataset.items, parse_name_list(requested)))
    usable_names: list[str] = []
    for name in names:
        with suppress(UserError):
            usable_names += build_attribute_columns(items.items, [name])
    return usable_names


def _find_served_engine(context: JobContext, version: ResolvedVersion) -> Engine | None:
    """Return the engine (precision and int8 models) of the latest index of `version`, or None if it has no index."""
    snapshot = Snapshot.find_latest(context.workspace.get_snapshots_directory(version.name, version.number))
    return snapshot.manifest.inputs.resolve_engine(context.workspace) if snapshot else None


def _find_pretrained_base(context: JobContext, version: ResolvedVersion, tags: dict[str, str]) -> StoragePath:
    """Return the directory of the pretrained model that `version` descends from, through any fine-tuned ancestors."""
    initial_model = context.workspace.root / tags.get(INITIAL_MODEL_TAG, "")
    has_initial_model = (initial_model / MODEL_MANIFEST_FILE).exists()
    if has_initial_model and not len(read_training_image_hashes(initial_model)):
        return initial_model
    try:
        return resolve_model_path(context.workspace, ModelSpec.from_directory(version.directory).base)
    except UserError:  # custom towers have no pretrained checkpoint to download
        if has_initial_model:
            return initial_model
        raise


def _open_version_dataset(context: JobContext, candidate: Release, tags: dict[str, str]) -> Dataset:
    """Return the dataset that `candidate` was trained on, or the one that it indexed if it was not trained."""
    dataset_key = tags.get(DATASET_TAG) or candidate.snapshot.manifest.dataset_key
    directory = context.workspace.lock_dataset_directory(dataset_key)
    if not is_complete(directory):
        raise UserError(f"The dataset of {candidate.version} is not in this workspace; specify one with --data.")
    return Dataset.open(directory)
