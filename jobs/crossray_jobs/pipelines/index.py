"""Builds or refreshes the index of a registered version."""

import logging
import time
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import pyarrow as pa

from crossray.data.attributes import build_attribute_columns, get_attribute_type
from crossray.data.dataset import Dataset
from crossray.errors import UserError
from crossray.index.builder import ShardBuildTask, publish_snapshot
from crossray.index.diff import count_changes, describe_excessive_drop, read_served_attributes
from crossray.index.settings import IndexParameters, IndexSettings
from crossray.index.snapshot import Snapshot, SnapshotInputs, TuningResults
from crossray.index.tombstones import Tombstones
from crossray.inference.embedding_store import StoredEmbeddings
from crossray.inference.engine import Engine
from crossray.modality import Modality
from crossray.model.spec import ModelSpec
from crossray.progress import track_progress
from crossray.registry.client import wait_for_registry
from crossray.registry.references import ResolvedVersion, resolve_version
from crossray.registry.versions import get_champion_version
from crossray.storage import acquire_lock, acquire_shared_lock
from crossray_jobs.context import JobContext, open_job_context
from crossray_jobs.options import IndexOptions
from crossray_jobs.pipelines.embed import compute_embeddings
from crossray_jobs.pipelines.engine_selection import is_engine_usable, select_engine
from crossray_jobs.pipelines.fallback_queries import load_fallback_queries
from crossray_jobs.pipelines.prepare import count_truncated_captions, load_or_prepare_dataset
from crossray_jobs.pipelines.remove import record_renamed_items
from crossray_jobs.pipelines.result import PipelineResult
from crossray_jobs.pipelines.tables import DataSource
from crossray_jobs.settings_loading import SettingsSource

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class IndexResult(PipelineResult):
    """A version's current snapshot, and how its items differ from those of the previous snapshot.

    `recall` is that of approximate against exact search, and is None if the search is exact. `still_removed` counts
    items that have the image of a removed item under a new id.
    """

    name: str
    version: int
    items: int
    embedded: int
    reused: int
    removed: int
    still_removed: int
    snapshot: int
    shards: int
    recall: float | None
    engine: str
    cut_captions: int


def build_index(
    model: str, data: DataSource, *, settings: SettingsSource = None, **options: Unpack[IndexOptions]
) -> IndexResult:
    """Index `data` with the registered version `model` (`name/3` or `name@alias`), replacing its indexed items.

    Only new and changed items are embedded. A running service that serves `model` switches to the new index.
    """
    with open_job_context(settings, options, IndexOptions) as context:
        read_time = time.time()
        version = resolve_version(context.workspace, model)
        dataset = load_or_prepare_dataset(context, data)
        truncated_count = count_truncated_captions(version.directory, dataset)
        snapshot, changes = refresh_snapshot(context, version, dataset, read_time)
        wait_for_registry(context.workspace)
        while (current_version := resolve_version(context.workspace, model)) != version:  # the alias has moved
            version = current_version
            snapshot, changes = refresh_snapshot(context, version, dataset, read_time)
    inputs = snapshot.manifest.inputs
    return IndexResult(
        name=version.name,
        version=version.number,
        **changes,
        snapshot=snapshot.number,
        shards=snapshot.shard_count,
        recall=snapshot.min_recall,
        engine="int8" if inputs.graph_names else inputs.precision,
        cut_captions=truncated_count,
    )


def refresh_snapshot(
    context: JobContext, version: ResolvedVersion, dataset: Dataset, read_time: float
) -> tuple[Snapshot, dict[str, int]]:
    """Publish a snapshot (index build) of `dataset` for `version`, unless the latest one has the same content.

    `read_time` is the Unix time at which the data was read. Returns the current snapshot and the counts of changes.
    """
    workspace, settings = context.workspace, context.settings.index
    model_fingerprint = ModelSpec.from_directory(version.directory).fingerprint
    snapshots_directory = acquire_shared_lock(workspace.get_snapshots_directory(version.name, version.number))
    template = _find_template_snapshot(context, version)
    attributes = select_attributes(template, dataset, settings)
    parameters = settings.resolve_parameters(template.manifest.inputs.parameters if template else IndexParameters())
    with acquire_lock(snapshots_directory):
        previous = Snapshot.find_latest(snapshots_directory)
        if previous and previous.manifest.inputs.model_fingerprint != model_fingerprint:
            previous = None  # it belongs to a version of a registry that has since been replaced
        engine = _select_snapshot_engine(context, version, dataset, previous)
        attribute_types = {name: get_attribute_type(column) for name, column in attributes.items()}
        inputs = SnapshotInputs(
            model_fingerprint,
            dataset.summary.full_fingerprint,
            engine.precision,
            attribute_types,
            parameters,
            engine.graph_names,
        )
        reusable = previous if previous and not previous.find_damaged_file() else None
        changes = count_changes(reusable, dataset)
        if reusable and reusable.manifest.inputs == inputs:
            reusable.update_data_timestamp(dataset.directory.name, read_time)
            return reusable, {**changes, "still_removed": _count_renamed_items(context, version, dataset)}
        if previous:
            _validate_refresh(context, version, previous, dataset, read_time)
        embeddings = compute_embeddings(context, version.directory, dataset, engine)
        record_renamed_items(workspace, version.name, dataset)  # before a service can see the new ids
        embed_queries = partial(_embed_fallback_queries, context, version, engine)
        write_shards = partial(_write_shards, context)
        snapshot = publish_snapshot(
            snapshots_directory, embeddings, inputs, attributes, read_time, embed_queries, reusable, write_shards
        )
    changes["still_removed"] = _count_renamed_items(context, version, dataset)  # includes removals during the build
    if snapshot.min_recall is not None:
        logger.info(f"Recall against exact search: {snapshot.min_recall:.1%}, for a target of {parameters.recall:.0%}")
    return snapshot, changes


def select_attributes(template: Snapshot | None, dataset: Dataset, settings: IndexSettings) -> dict[str, pa.Array]:
    """Return the attribute columns of `dataset` that `settings` names, or else those of the index `template`."""
    if settings.attribute_names is not None:
        return build_attribute_columns(dataset.items, settings.attribute_names)
    return read_served_attributes(dataset, template.manifest.inputs.attributes if template else {})


def _find_template_snapshot(context: JobContext, version: ResolvedVersion) -> Snapshot | None:
    """Return the index snapshot whose attributes and parameters are the defaults for a new index of `version`.

    The indexes of `version` and of the served version (the champion) take precedence, so an experiment on a third
    version affects neither. Return None if no version has an index.
    """
    collection = context.workspace.get_collection_directory(version.name)
    version_numbers = {version.number, get_champion_version(context.workspace, version.name)}
    newest = Snapshot.find_newest(collection, version_numbers)
    return newest or next(reversed(Snapshot.list_latest_per_version(collection)), None)


def _select_snapshot_engine(
    context: JobContext, version: ResolvedVersion, dataset: Dataset, previous: Snapshot | None
) -> Engine:
    """Return the engine of the index `previous`, so that old and new embeddings agree, or else select a new one.

    An engine is a floating-point precision, plus any int8 OpenVINO models that replace the lower layers.
    """
    if previous:
        engine = previous.manifest.inputs.resolve_engine(context.workspace)
        if is_engine_usable(context, engine):
            return engine
        logger.warning(f"The int8 engine of {version} is missing or cannot run here, so every item is embedded again")
    return select_engine(context, version.directory, dataset)


def _validate_refresh(
    context: JobContext, version: ResolvedVersion, previous: Snapshot, dataset: Dataset, read_time: float
) -> None:
    """Raise `UserError` if `dataset` is older than the index `previous`, or drops over `index.max_drop` of it."""
    if previous.manifest.as_of > read_time:
        raise UserError(f"{version} got an index of newer data while this command ran, and keeps that one.")
    tombstones = Tombstones.from_file(context.workspace.get_tombstones_file(version.name))
    if drop := describe_excessive_drop(previous, dataset.items["id"], tombstones, context.settings.index.max_drop):
        raise UserError(f"The index of {version} is unchanged: {drop}.")


def _count_renamed_items(context: JobContext, version: ResolvedVersion, dataset: Dataset) -> int:
    """Mark the items that have a removed item's image under a new id as removed, log them, and return their count."""
    if ids := record_renamed_items(context.workspace, version.name, dataset):
        logger.warning(
            f"{len(ids):,} items, such as {ids[0]!r}, have the image of a removed item under a new id and stay "
            f"removed; `crossray restore {version.name} ID` serves one"
        )
    return len(ids)


def _embed_fallback_queries(
    context: JobContext, version: ResolvedVersion, engine: Engine, modality: Modality
) -> StoredEmbeddings:
    """Return the embeddings of built-in emoji images or names, to tune an index whose data lacks `modality`."""
    embeddings = compute_embeddings(context, version.directory, load_fallback_queries(context, modality), engine)
    return embeddings.images if modality == "image" else embeddings.texts


def _write_shards(context: JobContext, tasks: list[ShardBuildTask]) -> list[TuningResults]:
    """Write the index shards of `tasks` on Ray, one per node at a time, and return their tuning results in order.

    Shards for exact search are only copied, so they are written in this process without starting Ray.
    """
    if not any(task.needs_faiss for task in tasks):
        return [task.write_shard() for task in tasks]
    import ray

    resources = context.session.wait_for_workers(None, use_gpus=False)
    options: dict[str, Any] = {
        "num_cpus": resources.compute_cpus_per_process(resources.node_count),
        "runtime_env": context.session.get_runtime_env({"OMP_NUM_THREADS": str(resources.cores_per_node)}),
        "scheduling_strategy": "SPREAD",
    }
    write_shard: Any = ray.remote(**options)(ShardBuildTask.write_shard)
    futures = [write_shard.remote(task) for task in tasks]
    results = []
    with track_progress("Building shards", len(tasks), "shards") as report_progress:
        for future in futures:
            results.append(ray.get(future))
            report_progress(len(results))
    return results
