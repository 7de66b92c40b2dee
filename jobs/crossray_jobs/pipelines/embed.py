"""Computes the embeddings of a dataset, and exports them as parquet."""

import os
import uuid
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
import pyarrow as pa

from crossray.data.dataset import Dataset
from crossray.errors import UserError
from crossray.inference.embedding_store import DatasetEmbeddings, StoredEmbeddings
from crossray.inference.engine import Engine
from crossray.inference.feature_cache import FeatureCache
from crossray.modality import MODALITIES, Modality
from crossray.model.inputs import InputSource
from crossray.model.spec import ModelSpec, TowerSpec
from crossray.registry.references import is_version_reference, resolve_model_path, resolve_version
from crossray.storage import StoragePath, delete_directory, link_or_copy, list_file_sizes, parse_path, write_atomically
from crossray_jobs.context import JobContext, open_job_context
from crossray_jobs.options import EmbeddingOptions
from crossray_jobs.pipelines.batch_inference import EncodingTask, compute_total_flops, fill_feature_caches
from crossray_jobs.pipelines.engine_selection import open_feature_cache, resolve_model_for_inference
from crossray_jobs.pipelines.prepare import count_truncated_captions, load_or_prepare_dataset
from crossray_jobs.pipelines.remove import exclude_removed_items
from crossray_jobs.pipelines.result import PipelineResult
from crossray_jobs.pipelines.tables import DataSource
from crossray_jobs.settings_loading import SettingsSource

_OUTPUT_MARKER_FILE = "_crossray"  # parquet readers skip names that start with an underscore


@dataclass(frozen=True)
class EmbeddingResult(PipelineResult):
    """The numbers of embedded items, rejected rows, removed items and truncated captions, and the output directory."""

    items: int
    rejected: int
    removed: int
    cut_captions: int
    engine: str
    out: str


def embed_dataset(
    model: str | os.PathLike[str],
    data: DataSource,
    out: str | os.PathLike[str],
    *,
    settings: SettingsSource = None,
    **options: Unpack[EmbeddingOptions],
) -> EmbeddingResult:
    """Write the image and text embeddings of every item in `data` to parquet files in the directory `out`.

    `model` is `name/3`, `name@alias`, a Hugging Face id or a directory. Items that were removed from a registered
    model are omitted. `out` must be new, empty or an earlier output of this function, which is then replaced.
    """
    reference, output_directory = os.fspath(model), parse_path(os.fspath(out))
    with open_job_context(settings, options, EmbeddingOptions) as context:
        _validate_output_directory(output_directory)
        resolve_model_path(context.workspace, reference)  # a mistyped model fails before the data is read
        dataset = all_items = load_or_prepare_dataset(context, data)
        if is_version_reference(reference):
            name = resolve_version(context.workspace, reference).name
            dataset = exclude_removed_items(context.workspace, name, all_items)
        model_directory, engine = resolve_model_for_inference(context, reference, dataset)
        _write_embeddings(compute_embeddings(context, model_directory, dataset, engine), output_directory)
        return EmbeddingResult(
            items=len(dataset),
            rejected=dataset.summary.rejected_count,
            removed=len(all_items) - len(dataset),
            cut_captions=count_truncated_captions(model_directory, dataset),
            engine=str(engine),
            out=os.fspath(out),
        )


def compute_embeddings(
    context: JobContext, model_directory: StoragePath, dataset: Dataset, engine: Engine
) -> DatasetEmbeddings:
    """Return the embeddings of all images and captions in `dataset`, computing those that are not cached."""
    spec = ModelSpec.from_directory(model_directory)
    tasks: list[EncodingTask] = []
    outputs: list[tuple[FeatureCache, pa.Array, TowerSpec]] = []
    for modality in MODALITIES:
        tower = spec.get_tower(modality)
        keys, source = dataset.get_tower_inputs(tower)
        cache = open_feature_cache(context, engine, modality, tower)
        outputs.append((cache, keys, tower))
        tasks += _plan_encoding_tasks(context, engine, modality, tower, keys, source, cache)
    disk_bytes = sum(len(task.row_indices) * spec.get_tower(task.modality).max_output_bytes for task in tasks)
    context.log_cost_estimate("Embedding", compute_total_flops(tasks, engine), disk_bytes, engine)
    fill_feature_caches(context, "Embedding", model_directory, engine, tasks)
    images, texts = (StoredEmbeddings(cache.require_rows(keys), tower) for cache, keys, tower in outputs)
    return DatasetEmbeddings(dataset, images, texts)


def _plan_encoding_tasks(
    context: JobContext,
    engine: Engine,
    modality: Modality,
    tower: TowerSpec,
    keys: pa.Array,
    source: InputSource,
    cache: FeatureCache,
) -> list[EncodingTask]:
    """Return the tasks that compute the embeddings of the `keys` that `cache` lacks.

    An input whose frozen-layer activations were cached by training runs through the trained layers only. `keys` holds
    the hash of each input in `source`.
    """
    is_missing = ~cache.find_rows(keys)[0]
    full_flops = tower.estimate_flops(tower.layer_count)
    full_task = EncodingTask(modality, keys, source, np.flatnonzero(is_missing), cache, full_flops)
    if not (tower.frozen_layer_count and is_missing.any()):
        return [full_task]
    activation_cache = open_feature_cache(context, engine, modality, tower, tower.frozen_layer_count)
    has_activations, activations = activation_cache.find_rows(keys)
    top_layers_task = EncodingTask(
        modality,
        keys.filter(has_activations),
        InputSource(activations, is_cached=True),
        np.flatnonzero(is_missing[has_activations]),
        cache,
        tower.estimate_flops(tower.layer_count - tower.frozen_layer_count),
    )
    return [top_layers_task, replace(full_task, row_indices=np.flatnonzero(is_missing & ~has_activations))]


def _validate_output_directory(directory: StoragePath) -> None:
    """Raise `UserError` unless `directory` is missing, empty or an earlier output of `embed_dataset`."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise UserError(f"{directory} is a file; specify a directory for the embeddings.")
    if any(directory.iterdir()) and not (directory / _OUTPUT_MARKER_FILE).exists():
        raise UserError(f"{directory} has files that `crossray embed` did not write; specify a new or empty directory.")


def _write_embeddings(embeddings: DatasetEmbeddings, directory: StoragePath) -> None:
    """Write `embeddings` as parquet files to `directory`. An earlier output stays until the new one is complete."""
    directory.mkdir(parents=True, exist_ok=True)
    write_atomically(directory / _OUTPUT_MARKER_FILE, b"")
    staging_directory = directory / f".{uuid.uuid4().hex}"
    try:
        embeddings.write_parquet(staging_directory)
        for previous_file in directory.glob("part-[0-9]*.parquet"):
            previous_file.unlink()
        for name in sorted(list_file_sizes(staging_directory)):
            link_or_copy(staging_directory / name, directory / name)
    finally:
        delete_directory(staging_directory)
