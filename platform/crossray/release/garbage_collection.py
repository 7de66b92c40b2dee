"""Deletes the directories of a workspace that nothing refers to and no process has locked.

It never deletes a registered model or the latest snapshot of a version.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import batched, product
from typing import TYPE_CHECKING, Any, get_args

from crossray.errors import UserError
from crossray.index.snapshot import Snapshot
from crossray.inference.engine import Engine, choose_int8_layer_count, compute_graph_key
from crossray.managed_directories import ALL_KINDS, REGISTERED_MODEL_KINDS, RUNS, SNAPSHOTS, DirectoryKind
from crossray.modality import MODALITIES, Modality
from crossray.model.spec import MODEL_MANIFEST_FILE, ModelSpec, Precision
from crossray.registry.references import get_backup_directory, get_version_directory
from crossray.registry.version_records import record_versions
from crossray.registry.versions import DATASET_TAG, INITIAL_MODEL_TAG, get_champion_version, list_all_versions
from crossray.release.deletions import is_deleted_model, list_snapshots_of_deleted_versions
from crossray.release.history import list_champions, list_promotions
from crossray.storage import (
    STAGING_SUFFIX,
    StoragePath,
    delete_directory,
    get_modification_time,
    get_relative_name,
    is_complete,
    measure_freed_bytes,
    try_exclusive_lock,
)
from crossray.workspace import Workspace

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion

_RUN_RETENTION_SECONDS = 7 * 24 * 3600  # during which a stopped training run can be resumed
_LOCK_BATCH_SIZE = 100  # each lock takes a file descriptor or a thread


@dataclass(frozen=True)
class DeletedDirectory:
    """A directory that garbage collection deleted, or would delete."""

    name: str  # relative to the workspace's root
    byte_count: int  # the space that its deletion frees

    def serialize(self) -> dict[str, Any]:
        """Return this entry as it appears in the output of `crossray gc --json`."""
        return {"folder": self.name, "bytes": self.byte_count}


def collect_garbage(workspace: Workspace, dry_run: bool = False) -> list[DeletedDirectory]:
    """Delete the unreferenced directories of `workspace`, and return them. With `dry_run`, only return them."""
    kinds = {directory: kind for kind in ALL_KINDS for directory in kind.list_candidates(workspace.root)}
    orphaned_snapshots = set(list_snapshots_of_deleted_versions(workspace))
    versions = list_all_versions(workspace)
    referenced = set(_list_referenced_directories(workspace, versions, orphaned_snapshots))
    candidates = (
        directory
        for directory in sorted(kinds.keys() - referenced, key=str)
        if _is_collectable(workspace, directory, kinds[directory], versions)
    )
    deleted_directories, deleted_link_counts = [], Counter[int]()
    for batch in batched(candidates, _LOCK_BATCH_SIZE):
        with ExitStack() as locks:
            batch_kinds = {directory: kinds[directory] for directory in batch}
            for directory in _lock_unreferenced_directories(workspace, batch_kinds, orphaned_snapshots, locks):
                byte_count = measure_freed_bytes(directory, deleted_link_counts)
                deleted_directories.append(DeletedDirectory(get_relative_name(directory, workspace.root), byte_count))
                if dry_run:
                    continue
                if kinds[directory] is SNAPSHOTS:  # format 1 has no other record of a deleted version's number
                    record_versions(workspace, directory.parent.parent.name, {})
                delete_directory(directory)
                deleted_link_counts.clear()  # the file system's link counts now reflect the deletion
    return deleted_directories


def _lock_unreferenced_directories(
    workspace: Workspace,
    kinds: dict[StoragePath, DirectoryKind],
    orphaned_snapshots: Container[StoragePath],
    locks: ExitStack,
) -> Iterator[StoragePath]:
    """Add exclusive locks on the directories in `kinds` to `locks`, and yield those that are safe to delete.

    The references are read again after locking, when no job can start to need one of these directories.
    """
    locked_directories = [
        directory
        for directory in kinds
        if locks.enter_context(try_exclusive_lock(_get_lock_directory(workspace, directory)))
    ]
    versions = list_all_versions(workspace)
    referenced = set(_list_referenced_directories(workspace, versions, orphaned_snapshots))
    for directory in locked_directories:
        if directory in referenced or not directory.exists():
            continue
        if kinds[directory] not in REGISTERED_MODEL_KINDS or is_deleted_model(workspace, directory, versions):
            yield directory


def _is_collectable(
    workspace: Workspace, directory: StoragePath, kind: DirectoryKind, versions: Sequence[ModelVersion]
) -> bool:
    """Return whether the unreferenced `directory` may be deleted: Crossray wrote it, and its retention has ended.

    A training run is retained for a week, and a registered model until its version is deleted in MLflow.
    """
    try:
        if not kind.matches_content(directory):
            return False
        if kind is RUNS:
            return time.time() - get_modification_time(directory) > _RUN_RETENTION_SECONDS
    except FileNotFoundError:  # a running job has just renamed or deleted it
        return False
    return kind not in REGISTERED_MODEL_KINDS or is_deleted_model(workspace, directory, versions)


def _get_lock_directory(workspace: Workspace, directory: StoragePath) -> StoragePath:
    """Return the directory on which a job holds a shared lock while it writes or reads `directory`."""
    is_staging = directory.name.endswith(STAGING_SUFFIX)
    if get_relative_name(directory, workspace.root).startswith("indexes/"):
        # A job that builds a snapshot locks the directory of all snapshots of its version.
        return directory.parent if is_staging or not is_complete(directory) else directory
    if is_staging:
        return directory.with_name(directory.name.removeprefix(".").removesuffix(STAGING_SUFFIX))
    return directory


def _list_referenced_directories(
    workspace: Workspace, versions: Sequence[ModelVersion], orphaned_snapshots: Container[StoragePath]
) -> Iterator[StoragePath]:
    """Yield the directories that the registered `versions` and their latest search indexes (snapshots) need.

    `orphaned_snapshots` has the snapshot directories of deleted versions.
    """
    root, model_fingerprints = workspace.root, set()
    for version in versions:
        model_directory = get_version_directory(workspace, str(version.source))
        yield from (model_directory, model_directory.parent)
        if backup_directory := get_backup_directory(workspace, str(version.source)):
            yield backup_directory
        # The gate reads a version's training dataset and its initial model.
        yield root / "datasets" / version.tags.get(DATASET_TAG, "")
        yield root / version.tags.get(INITIAL_MODEL_TAG, "")
        if (model_directory / MODEL_MANIFEST_FILE).is_file():
            spec = ModelSpec.from_directory(model_directory)
            model_fingerprints.add(spec.fingerprint)
            yield from _list_graph_and_cache_directories(workspace, spec)
    for collection_directory in root.glob("indexes/*"):
        is_registered = any(version.name == collection_directory.name for version in versions)
        for snapshot in _list_retained_snapshots(workspace, collection_directory, is_registered, orphaned_snapshots):
            inputs = snapshot.manifest.inputs
            yield from (snapshot.directory, root / "datasets" / snapshot.manifest.dataset_key)
            yield from (root / "engines" / name for name in inputs.graph_names.values())
            if inputs.model_fingerprint not in model_fingerprints:  # without the model, its caches cannot be identified
                yield from root.glob("cache/vectors-*")


def _list_retained_snapshots(
    workspace: Workspace,
    collection_directory: StoragePath,
    is_registered: bool,
    orphaned_snapshots: Container[StoragePath],
) -> list[Snapshot]:
    """Return the latest index snapshot of each model version in `collection_directory`, except `orphaned_snapshots`.

    `is_registered` says whether the registry has a version of the collection's model. If it has none although a
    snapshot remains, it is probably the wrong registry, and this raises `UserError`.
    """
    name, snapshots = collection_directory.name, Snapshot.list_latest_per_version(collection_directory)
    retained = [snapshot for snapshot in snapshots if snapshot.directory not in orphaned_snapshots]
    if retained and not is_registered:
        raise UserError(
            f"The workspace has indexes of {name}, which this MLflow does not know. Check "
            f"MLFLOW_TRACKING_URI; if the model was deleted, delete {collection_directory} too."
        )
    if is_registered and len(retained) < len(snapshots) and not get_champion_version(workspace, name):
        # The champion was deleted. A rollback takes the newest data from its snapshot.
        last_champion = list_champions(list_promotions(workspace, name))[-1:]
        if champion_snapshot := Snapshot.find_newest(collection_directory, last_champion):
            retained.append(champion_snapshot)
    return retained


def _list_graph_and_cache_directories(workspace: Workspace, spec: ModelSpec) -> Iterator[StoragePath]:
    """Yield the directories of the int8 OpenVINO models of `spec`, and of its embedding caches in every precision.

    Without those caches, a refresh would embed all items again.
    """
    for modality in MODALITIES:
        tower = spec.get_tower(modality)
        graph_key = compute_graph_key(tower, choose_int8_layer_count(tower))
        graphs: list[StoragePath] = list((workspace.root / "engines").glob(f"{graph_key}-*")) if graph_key else []
        yield from graphs
        graph_choices: list[dict[Modality, StoragePath]] = [{}, *({modality: graph} for graph in graphs)]
        for engine_graphs, precision in product(graph_choices, get_args(Precision)):
            yield workspace.root / "cache" / Engine(precision, engine_graphs).compute_cache_key(modality, tower)
