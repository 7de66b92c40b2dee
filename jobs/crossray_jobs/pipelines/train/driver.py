"""Trains a model on a dataset and registers the result as a version."""

import json
import logging
from dataclasses import dataclass, replace
from typing import Any, Unpack

import pyarrow as pa
from mlflow.exceptions import MlflowException

from crossray.data.dataset import Dataset
from crossray.logs import log_suppressed
from crossray.methods.weighted_sum import select_sampler
from crossray.modality import MODALITIES, serialize_modality_keys
from crossray.model.spec import ModelSpec, truncate_image_hashes
from crossray.registry import versions
from crossray.registry.client import retry_during_outage
from crossray.registry.runs import TrackingRun
from crossray.storage import (
    StoragePath,
    acquire_lock,
    delete_directory,
    get_relative_name,
    hash_json,
    list_file_sizes,
)
from crossray.training.batch_sampler import GlobalBatchSampler
from crossray.workspace import validate_model_name
from crossray_jobs.context import JobContext, open_job_context
from crossray_jobs.options import TrainingOptions
from crossray_jobs.pipelines.evaluate import compute_evaluation_report
from crossray_jobs.pipelines.prepare import count_truncated_captions, load_or_prepare_dataset
from crossray_jobs.pipelines.remove import exclude_removed_items
from crossray_jobs.pipelines.result import PipelineResult
from crossray_jobs.pipelines.tables import DataSource
from crossray_jobs.pipelines.train.activation_cache import ActivationCachePlan
from crossray_jobs.pipelines.train.initial_model import resolve_initial_model
from crossray_jobs.pipelines.train.splits import TrainingSplits, select_training_splits
from crossray_jobs.pipelines.train.worker_config import WorkerConfig, get_trained_model_path
from crossray_jobs.settings_loading import SettingsSource

_MIN_STEPS_FOR_COMPILATION = 1000
_WEIGHTS_PER_LAYER_AND_SQUARED_HIDDEN_SIZE = 12
# Four fp32 tensors (weights, two Adam moments, best weights) in two checkpoints (the last one and the one in progress).
_CHECKPOINT_BYTES_PER_WEIGHT = 4 * 4 * 2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult(PipelineResult):
    """The version that a training run registered."""

    name: str
    version: int

    @property
    def reference(self) -> str:
        """The version as `name/3`, which the other pipelines take as their `model`."""
        return f"{self.name}/{self.version}"


def train_model(
    data: DataSource, *, name: str, settings: SettingsSource = None, **options: Unpack[TrainingOptions]
) -> TrainingResult:
    """Fine-tune a base model on the captioned images in `data`, and register it as a new version of `name`.

    The same name, data, base and settings identify the same run. It resumes if it was interrupted, and returns its
    version at once if it has finished.

    Args:
        data: A path, pattern or `s3://` URL, an Arrow table, a pandas DataFrame, or a Hugging Face or Ray dataset.
        name: The model's name in the MLflow registry.
        settings: The path of a job file, or a dictionary such as `{"training.batch_size": 128}`.
        **options: The options of `crossray train`, such as `base`, `method` and `epochs`. With `epochs=0`, the base
            is registered without fine-tuning.
    """
    with open_job_context(settings, options, TrainingOptions) as context:
        return TrainingResult(name, train_and_register(context, name, load_training_dataset(context, name, data)))


def load_training_dataset(context: JobContext, name: str, data: DataSource) -> Dataset:
    """Return the dataset for `data`. An invalid `name` or method setting fails before any data is read."""
    validate_model_name(name)
    context.settings.get_method_options()
    return load_or_prepare_dataset(context, data)


def train_and_register(context: JobContext, name: str, dataset: Dataset) -> int:
    """Start or resume the training run for `name`, `dataset` and the settings, and return its version number."""
    workspace, settings = context.workspace, context.settings.training
    dataset = exclude_removed_items(workspace, name, dataset)
    base_directory = resolve_initial_model(context, dataset)
    base_spec, run_settings = ModelSpec.from_directory(base_directory), context.settings.serialize_run_settings()
    # A version with no epochs does not depend on the data, so new data refreshes its index instead of adding a version.
    data_fingerprint = dataset.summary.fingerprint if settings.epochs else None
    run_key = hash_json(name, data_fingerprint, base_spec.fingerprint, run_settings)
    run_directory = workspace.lock_run_directory(run_key)
    with acquire_lock(run_directory):
        if version := versions.find_version_by_run_key(workspace, name, run_key):
            logger.info(f"{name}/{version} is already registered with these settings")
            return version
        splits = select_training_splits(dataset, settings) if settings.epochs else None
        count_truncated_captions(base_directory, dataset)
        run = TrackingRun(workspace, name, run_key, run_settings, dataset.summary)
        tags = {versions.RUN_KEY_TAG: run_key, "base": base_spec.base, "method": versions.PRETRAINED_METHOD}
        try:
            if splits:
                tags |= _fine_tune_model(context, run, run_directory, base_directory, splits)
                tags["method"] = "+".join(settings.method_weights)
                tags[versions.DATASET_TAG] = dataset.directory.name
                tags[versions.INITIAL_MODEL_TAG] = get_relative_name(base_directory, workspace.root)
            model_directory = get_trained_model_path(run_directory) if splits else base_directory

            def register_once() -> int:
                existing_version = versions.find_version_by_run_key(workspace, name, run_key)
                return existing_version or versions.register_version(workspace, name, model_directory, run.id, tags)

            version = retry_during_outage(register_once)
        except BaseException as error:
            with log_suppressed("Cannot end the MLflow run", MlflowException):  # the original error takes precedence
                run.finish("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
            raise
        retry_during_outage(lambda: run.finish("FINISHED"))
        delete_directory(run_directory)
    logger.info(f"Registered {name}/{version}")
    return version


def _fine_tune_model(
    context: JobContext,
    run: TrackingRun,
    run_directory: StoragePath,
    base_directory: StoragePath,
    splits: TrainingSplits,
) -> dict[str, str]:
    """Train on `splits`, save the best epoch's model in `run_directory`, and return its score and engine tags."""
    from crossray_jobs.pipelines.train.fit import run_training

    settings, method_options = context.settings, context.settings.get_method_options()
    context.session.validate_worker_count(settings.resources.workers)
    sampler = select_sampler(method_options)
    batch_sampler = GlobalBatchSampler.from_pairs(splits.training.build_pair_index(), settings.training, sampler)
    seen_items = _concatenate_datasets(splits.training, splits.validation)
    cache_plan = ActivationCachePlan(context, base_directory, _concatenate_datasets(seen_items, splits.test))
    _log_training_cost(context, base_directory, cache_plan, batch_sampler, splits.validation)
    cache_plan.fill_caches()

    run_directory.mkdir(parents=True, exist_ok=True)
    is_long_gpu_run = context.session.has_gpus and batch_sampler.step_count >= _MIN_STEPS_FOR_COMPILATION
    config = WorkerConfig(
        run_directory=run_directory,
        base_model=base_directory,
        batch_sampler=batch_sampler,
        method_options=method_options,
        training_loader=cache_plan.create_loader(splits.training),
        validation_loader=cache_plan.create_loader(splits.validation),
        training_image_hashes=truncate_image_hashes(seen_items.images.keys.to_pylist()),
        precision=context.precision,
        resources=settings.resources,
        compile=is_long_gpu_run if settings.resources.compile is None else settings.resources.compile,
    )
    best_metrics = run_training(context.session, config, run)
    _log_best_epoch(best_metrics)
    engine = cache_plan.engine
    tags = {
        versions.VALIDATION_RECALL_TAG: f"{best_metrics['mean_recall']:.2f}",
        versions.GRAPHS_TAG: json.dumps(serialize_modality_keys(engine.graph_names)),
        "engine": str(engine),
    }
    if splits.test:
        report = compute_evaluation_report(context, get_trained_model_path(run_directory), splits.test, engine)
        run.log_metrics(batch_sampler.step_count, {"test": report})
        logger.info(f"Test mean recall {report['mean_recall']:.2f} on {len(splits.test):,} items")
        tags[versions.TEST_RECALL_TAG] = f"{report['mean_recall']:.2f}"
    return tags


def _concatenate_datasets(first: Dataset, second: Dataset) -> Dataset:
    """Return the items of both datasets, which must be subsets of the same prepared dataset."""
    return replace(first, items=pa.concat_tables([first.items, second.items]))


def _log_best_epoch(metrics: dict[str, Any]) -> None:
    epoch = metrics["epoch"]
    logger.info(f"Kept epoch {epoch}" if epoch else "No epoch beat the base, so its weights are kept")
    if "mix" in metrics:
        logger.info(
            f"Reranking with an interpolation weight of {metrics['mix']} changes the validation mean recall from "
            f"{metrics['without_reranking']['mean_recall']:.2f} to {metrics['mean_recall']:.2f}"
        )


def _log_training_cost(
    context: JobContext,
    base_directory: StoragePath,
    cache_plan: ActivationCachePlan,
    batch_sampler: GlobalBatchSampler,
    validation_items: Dataset,
) -> None:
    """Estimate the FLOPs and disk usage of a run, including caching and validation, and log them if it is long."""
    settings, spec = batch_sampler.settings, ModelSpec.from_directory(base_directory)
    inputs_per_epoch = {"image": len(batch_sampler.groups), "text": batch_sampler.captions_per_epoch}
    flops = cache_plan.flops
    disk_bytes = cache_plan.required_bytes + 2 * sum(list_file_sizes(base_directory).values())
    for modality in MODALITIES:
        tower = spec.get_tower(modality)
        trained_layer_count = tower.layer_count - (settings.count_frozen_layers(tower) or 0)
        forward_flops = tower.estimate_flops(trained_layer_count if modality in cache_plan.tasks else tower.layer_count)
        backward_flops = 2 * tower.estimate_flops(trained_layer_count)
        merging_savings = 3 * tower.estimate_flops(
            tower.estimate_layers_saved(trained_layer_count, settings.token_share)
        )
        flops += settings.epochs * inputs_per_epoch[modality] * (forward_flops + backward_flops - merging_savings)
        flops += (settings.epochs + 1) * len(validation_items.get_tower_inputs(tower)[0]) * forward_flops
        weight_count = _WEIGHTS_PER_LAYER_AND_SQUARED_HIDDEN_SIZE * tower.hidden_size**2 * trained_layer_count
        disk_bytes += weight_count * _CHECKPOINT_BYTES_PER_WEIGHT
    context.log_cost_estimate(f"Training for up to {settings.epochs} epochs", flops, disk_bytes, cache_plan.engine)
