"""Removes items from all releases of a model, restores them, and applies the removals to new datasets."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from crossray.data.dataset import Dataset
from crossray.errors import ItemNotFoundError, UserError
from crossray.index.snapshot import Snapshot
from crossray.index.tombstone_editor import KeyKind, TombstoneEditor, edit_tombstones
from crossray.index.tombstones import TOMBSTONE_COLUMNS, Tombstones
from crossray.registry.versions import DATASET_TAG, require_versions
from crossray.storage import is_complete
from crossray.workspace import Workspace
from crossray_jobs.context import open_job_context
from crossray_jobs.pipelines.result import PipelineResult

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DuplicateItem(PipelineResult):
    """The item `id`, which is still served and has the same image as the removed item `removed_id`."""

    id: str
    removed_id: str


@dataclass(frozen=True)
class RemovalResult(PipelineResult):
    """The number of removed items, and the other items that have one of their images."""

    name: str
    removed: int
    same_image: list[DuplicateItem]


@dataclass(frozen=True)
class RestorationResult(PipelineResult):
    """The number of restored items."""

    name: str
    restored: int


def remove_items(name: str, ids: str | Iterable[str], *, group: bool = False, item: bool = False) -> RemovalResult:
    """Remove the items or groups `ids` from the search results of every version of `name`, and from later training.

    An id that names both an item and another group is rejected, unless `group` or `item` says which is meant.
    MLflow is queried only for an id that no index has, so indexed items can be removed while it is unavailable.
    """
    keys, kind = _parse_keys(ids, group, item)
    with open_job_context() as context, edit_tombstones(context.workspace.get_tombstones_file(name)) as editor:
        tables = _read_indexed_items(context.workspace, name)
        try:
            removed_ids = editor.remove_keys(keys, kind, tables)
        except ItemNotFoundError:
            tables += _read_training_items(context.workspace, name)
            removed_ids = editor.remove_keys(keys, kind, tables)
        copies = editor.find_remaining_copies(removed_ids, tables)
    if copies:
        logger.warning(
            f"{len(copies):,} other items have the same image and are still served; remove them by their ids"
        )
    return RemovalResult(name, len(removed_ids), [DuplicateItem(*copy) for copy in sorted(copies.items())])


def restore_items(name: str, ids: str | Iterable[str], *, group: bool = False, item: bool = False) -> RestorationResult:
    """Undo `remove_items` for the items or groups `ids` of the model `name`."""
    keys, kind = _parse_keys(ids, group, item)
    with open_job_context() as context, edit_tombstones(context.workspace.get_tombstones_file(name)) as editor:
        return RestorationResult(name, editor.restore_keys(keys, kind))


def record_renamed_items(workspace: Workspace, name: str, dataset: Dataset) -> list[str]:
    """Mark the items of `dataset` that have a removed item's image under a new id as removed, and return their ids."""
    with edit_tombstones(workspace.get_tombstones_file(name)) as editor:
        _track_removed_images(editor, workspace, name, dataset)
        return editor.list_renamed_ids(dataset.items.select(TOMBSTONE_COLUMNS))


def read_tombstones(workspace: Workspace, name: str, dataset: Dataset) -> Tombstones:
    """Return the ids and groups removed from the model `name`, including renamed items in `dataset`. Saves nothing."""
    editor = TombstoneEditor(workspace.get_tombstones_file(name))
    _track_removed_images(editor, workspace, name, dataset)
    return editor.tombstones


def exclude_removed_items(workspace: Workspace, name: str, dataset: Dataset) -> Dataset:
    """Return `dataset` without the items that were removed from the model `name`."""
    is_removed = read_tombstones(workspace, name, dataset).compute_removed_mask(dataset.items)
    if not is_removed.any():
        return dataset
    logger.info(f"Excluded {is_removed.sum():,} items that were removed from {name}")
    return dataset.drop_items(is_removed)


def _parse_keys(ids: str | Iterable[str], group: bool, item: bool) -> tuple[list[str], KeyKind | None]:
    """Return `ids` as a list of strings, and whether they name groups, items or either (None)."""
    if group and item:
        raise UserError("Specify --group or --item, not both.")
    keys = [ids] if isinstance(ids, str) else [str(key) for key in ids]
    return keys, "group" if group else "item" if item else None


def _track_removed_images(editor: TombstoneEditor, workspace: Workspace, name: str, dataset: Dataset) -> None:
    """Make `editor` record the images of removed items, and their new ids, in the indexes of `name` and `dataset`."""
    if editor.removed_ids:
        editor.track_images([*_read_indexed_items(workspace, name), dataset.items.select(TOMBSTONE_COLUMNS)])


def _read_indexed_items(workspace: Workspace, name: str) -> list[pa.Table]:
    """Return the ids, groups and image hashes in the latest index of each version of `name`, unless it is damaged."""
    snapshots = Snapshot.list_latest_per_version(workspace.get_collection_directory(name))
    return [snapshot.read_items(TOMBSTONE_COLUMNS) for snapshot in snapshots if not snapshot.find_damaged_file()]


def _read_training_items(workspace: Workspace, name: str) -> Iterator[pa.Table]:
    """Yield the ids, groups and image hashes in each dataset that a version of `name` was trained on."""
    for dataset_key in {version.tags.get(DATASET_TAG) for version in require_versions(workspace, name)}:
        if dataset_key and is_complete(directory := workspace.lock_dataset_directory(dataset_key)):
            yield Dataset.open(directory).items.select(TOMBSTONE_COLUMNS)
