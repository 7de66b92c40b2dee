"""Tombstones: the ids and groups that were removed from a model name's collection.

Removed items stay in the snapshots, and every reader filters them out. A removal therefore applies to all releases at
once, survives any refresh, and can be undone immediately.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cache, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossray.data.item_merging import ID_SUFFIX_LENGTH
from crossray.data.schema import IMAGE_HASH_COLUMN
from crossray.errors import ServiceUnavailableError
from crossray.serialization import RecordSerializer
from crossray.storage import (
    FileWatcher,
    StoragePath,
    read_change_token,
    read_manifest,
    wait_for_watchers,
    write_manifest,
)

TOMBSTONE_COLUMNS = ["id", "group", IMAGE_HASH_COLUMN]  # the item columns that tombstones are matched against
MAX_AGE_SECONDS = 30  # searches fail once the last successful read from an object store is older than this
_FORMAT_VERSION = 1
_HASH_SUFFIX_PATTERN = f"#[0-9a-f]{{{ID_SUFFIX_LENGTH}}}$"


@dataclass(frozen=True, eq=False)
class Tombstones:
    """The contents of a tombstones file. Instances are hashed by identity, which makes them cheap cache keys."""

    ids: list[str] = field(default_factory=list)
    # Each removed group with the ids that it had, so that those stay removed if they move to another group.
    groups: dict[str, list[str]] = field(default_factory=dict)

    @staticmethod
    def from_file(file: StoragePath) -> Tombstones:
        """Return the removed ids and groups (tombstones) in `file`, or empty ones if `file` does not exist.

        While the file is unchanged, this costs one `stat` and returns the same object.
        """
        try:
            return _read_tombstones(file, read_change_token(file))
        except FileNotFoundError:
            return _NO_TOMBSTONES

    @staticmethod
    def get_current(file: StoragePath) -> Tombstones:
        """Return the current removed ids and groups in `file`. On S3, only the first call blocks on a request.

        Raises `ServiceUnavailableError` if the file cannot be read, because the last result may then be outdated.
        """
        tombstones = _get_watcher(file).get_content(MAX_AGE_SECONDS)
        if tombstones is None:
            raise ServiceUnavailableError(
                "The list of removed items cannot be read, so no item is served until it is readable again."
            )
        return tombstones

    @property
    def all_ids(self) -> set[str]:
        """The ids that were removed individually or with their group."""
        return set(self.ids).union(*self.groups.values())

    def compute_removed_mask(self, items: pa.Table) -> np.ndarray:
        """Return a boolean mask of the removed rows of `items`, which must have the `TOMBSTONE_COLUMNS`.

        An id gains a `#hash` suffix when the data has several images for it, and loses the suffix when only one is
        left. Each id is therefore matched with and without the suffix.
        """
        if not (self.ids or self.groups):
            return np.zeros(len(items), bool)
        # An id with several images also becomes their group, so removing that group removes the bare id too.
        multi_image_ids = [group for group, members in self.groups.items() if group in map(strip_hash_suffix, members)]
        removed_ids, ids = pa.array(self.all_ids.union(multi_image_ids), pa.string()), items["id"]
        hash_suffixes = pc.utf8_slice_codeunits(items[IMAGE_HASH_COLUMN], 0, ID_SUFFIX_LENGTH)
        matches = [
            pc.is_in(ids, removed_ids),
            pc.is_in(pc.binary_join_element_wise(ids, hash_suffixes, "#"), removed_ids),
            pc.is_in(pc.replace_substring_regex(ids, _HASH_SUFFIX_PATTERN, ""), removed_ids),
            pc.is_in(items["group"], pa.array(self.groups, pa.string())),
        ]
        removed_mask: np.ndarray = np.any([match.to_numpy() for match in matches], axis=0)
        return removed_mask


_NO_TOMBSTONES = Tombstones()  # stands for a file that does not exist
_SERIALIZER = RecordSerializer(Tombstones, ids="ids", groups="groups")


class TombstoneFilter:
    """Applies the current contents of `tombstones_file` to the fixed table `items`."""

    def __init__(self, items: pa.Table, tombstones_file: StoragePath) -> None:
        """Prepare to match the table `items` against the removed ids and groups that `tombstones_file` lists."""
        self._ids, self._file = items["id"], tombstones_file
        self._get_cached_mask = lru_cache(1)(lambda tombstones: tombstones.compute_removed_mask(items))

    def get_tombstones(self) -> Tombstones:
        """Return the currently removed ids and groups. Raise `ServiceUnavailableError` if their file is unreadable."""
        return Tombstones.get_current(self._file)

    def get_removed_mask(self, tombstones: Tombstones) -> np.ndarray:
        """Return the cached boolean mask of the rows that `tombstones` lists as removed. Do not modify the mask."""
        removed_mask: np.ndarray = self._get_cached_mask(tombstones)
        return removed_mask

    def find_row(self, item_id: str) -> int | None:
        """Return the row index of `item_id`, or None if the item is absent or removed."""
        row: int = pc.index(self._ids, item_id).as_py()
        return None if row < 0 or self.get_removed_mask(self.get_tombstones())[row] else row


def strip_hash_suffix(item_id: str) -> str:
    """Return `item_id` without the `#hash` suffix that an id gets when the data has several images for it."""
    return re.sub(_HASH_SUFFIX_PATTERN, "", item_id)


def write_tombstones(file: StoragePath, tombstones: Tombstones) -> None:
    """Write the removed ids and groups to `file` atomically. On S3, wait for the replicas to poll `file`."""
    write_manifest(file, _FORMAT_VERSION, _SERIALIZER.serialize(tombstones))
    wait_for_watchers(file)


@lru_cache(4)
def _read_tombstones(file: StoragePath, change_token: object) -> Tombstones:
    """Parse the removed ids and groups in `file`. `change_token` invalidates the cache when `file` changes."""
    return _SERIALIZER.deserialize(read_manifest(file, _FORMAT_VERSION))


@cache
def _get_watcher(file: StoragePath) -> FileWatcher[Tombstones]:
    """Return this process's `FileWatcher` for `file`, which lists the removed ids and groups."""

    def reload_tombstones(previous: Tombstones | None) -> Tombstones:
        """Read the removed ids and groups again. Raise `FileNotFoundError` if `file` vanished since `previous`."""
        tombstones = Tombstones.from_file(file)
        # Restoring every item leaves an empty file, so a file that disappears is a fault.
        if tombstones is _NO_TOMBSTONES and previous not in (None, _NO_TOMBSTONES):
            raise FileNotFoundError(f"{file} no longer exists")
        return tombstones

    return FileWatcher(file, reload_tombstones, "Cannot read the removed items")
