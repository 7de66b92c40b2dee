"""Removes and restores items, and keeps a removed image removed when its id changes.

Replicas read only the tombstones file. A second file tracks the hashes of the removed images. When such an image
appears under a new id, the tombstones file gets the key `NEW_ID#hash`, which matches that id only with that image.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from crossray.data.item_merging import ID_SUFFIX_LENGTH
from crossray.data.schema import IMAGE_HASH_COLUMN
from crossray.errors import ItemNotFoundError, UserError
from crossray.index.tombstones import Tombstones, strip_hash_suffix, write_tombstones
from crossray.storage import StoragePath, acquire_lock, read_manifest, write_manifest

KeyKind = Literal["item", "group"]  # a *key* is an item id or a group id that the user passes
_FORMAT_VERSION = 1
_MAX_KEYS_IN_MESSAGE = 10


@dataclass
class _RemovedImage:
    """The ids that one removed image has had."""

    removed_ids: set[str] = field(default_factory=set)  # the ids that the user removed
    retained_ids: set[str] = field(default_factory=set)  # other items that had the image then, and stay served
    new_ids: set[str] = field(default_factory=set)  # the ids under which it appeared after the removed ids were gone


class TombstoneEditor:
    """An in-memory copy of the tombstones in `file` and their tracked images. Use `edit_tombstones` to save changes.

    Each table that a method takes has the `TOMBSTONE_COLUMNS` and all items of one dataset or snapshot.
    """

    def __init__(self, file: StoragePath) -> None:
        """Load the removed ids and groups from `file`, and the hashes of their images from `images/` beside it."""
        self._file, self._image_file = file, file.parent / "images" / file.name
        self._stored_tombstones = Tombstones.from_file(file)
        self._stored_images = (
            read_manifest(self._image_file, _FORMAT_VERSION)["images"] if self._image_file.is_file() else {}
        )
        self._images = {
            image_hash: _RemovedImage(set(entry["removed_ids"]), set(entry["retained_ids"]), set(entry["new_ids"]))
            for image_hash, entry in self._stored_images.items()
        }
        self._ids = set(self._stored_tombstones.ids) - self._new_id_keys
        self._groups = {group: set(members) for group, members in self._stored_tombstones.groups.items()}
        self._drop_restored_images()

    @property
    def removed_ids(self) -> set[str]:
        """The ids that the user removed, individually or with their group."""
        return self._ids.union(*self._groups.values())

    @property
    def tombstones(self) -> Tombstones:
        """The edited list of removed ids and groups, including the new ids under which removed images reappeared."""
        return self._build_tombstones(self._ids | self._new_id_keys)

    @property
    def _new_id_keys(self) -> set[str]:
        """A `NEW_ID#hash` string for each new id under which a removed image has reappeared."""
        return {
            f"{new_id}#{image_hash[:ID_SUFFIX_LENGTH]}"
            for image_hash, image in self._images.items()
            for new_id in image.new_ids
        }

    def remove_keys(self, keys: Sequence[str], kind: KeyKind | None, tables: Sequence[pa.Table]) -> set[str]:
        """Remove the items or groups that `keys` name in `tables`, and return the newly removed item ids.

        `kind` restricts all keys to items or to groups. An unknown or ambiguous key raises, and nothing is removed.
        """
        requested_keys, known_ids = pa.array(keys, pa.string()), self.removed_ids
        known_groups = {group: set(members) for group, members in self._groups.items()}
        for items in tables:
            known_ids.update(items["id"].filter(pc.is_in(items["id"], requested_keys)).to_pylist())
            for member in items.filter(pc.is_in(items["group"], requested_keys)).to_pylist():
                known_groups.setdefault(member["group"], set()).add(member["id"])
        item_keys, group_keys = _classify_keys(keys, kind, known_ids, known_groups, "removed")
        previously_removed_ids = self.removed_ids
        self._ids |= item_keys
        self._groups |= {group: known_groups[group] for group in group_keys}
        self.track_images(tables)
        return self.removed_ids - previously_removed_ids

    def restore_keys(self, keys: Sequence[str], kind: KeyKind | None) -> int:
        """Undo the removal of the items or groups that `keys` name, and return the number of restored items.

        `kind` restricts all keys to items or to groups. An item that was removed with its group can be restored only
        with that group.
        """
        previously_removed_ids = self.removed_ids
        restorable_ids = previously_removed_ids.union(*(image.new_ids for image in self._images.values()))
        item_keys, group_keys = _classify_keys(keys, kind, restorable_ids, self._groups, "restored")
        for group, members in self._groups.items():
            if group not in group_keys and (blocked_ids := item_keys & members):
                raise UserError(f"{min(blocked_ids)!r} was removed with its group; restore {group!r}.")
        self._ids -= item_keys
        self._groups = {group: members for group, members in self._groups.items() if group not in group_keys}
        restored_ids = (previously_removed_ids - self.removed_ids) | item_keys
        for image in self._images.values():
            image.retained_ids |= restored_ids & (image.removed_ids | image.new_ids)
            image.new_ids -= restored_ids
        self._drop_restored_images()
        return len(restored_ids)

    def track_images(self, tables: Sequence[pa.Table]) -> None:
        """Record the image hashes of the removed items in `tables`, and also remove items that renamed such an image.

        An item counts as renamed if it has a removed image that its table no longer lists under a removed id.
        """
        tombstones = self._build_tombstones(self._ids)
        removed_tables = [items.filter(tombstones.compute_removed_mask(items)) for items in tables]
        newly_tracked_hashes = self._record_removed_images(removed_tables)

        renames = []
        for items, removed_items in zip(tables, removed_tables, strict=True):
            hashes_under_removed_ids = set(removed_items[IMAGE_HASH_COLUMN].to_pylist())
            copies = self._select_tracked_items(items)
            for copy in copies.filter(~tombstones.compute_removed_mask(copies)).to_pylist():
                image_hash = copy[IMAGE_HASH_COLUMN]
                image = self._images[image_hash]
                if image_hash not in hashes_under_removed_ids:
                    renames.append((image, copy["id"]))
                elif image_hash in newly_tracked_hashes and copy["id"] not in image.new_ids:
                    image.retained_ids.add(copy["id"])
        for image, item_id in renames:  # applied last, since any table may show that the id is a retained item's
            if item_id not in image.retained_ids:
                image.new_ids.add(item_id)

    def list_renamed_ids(self, items: pa.Table) -> list[str]:
        """Return the ids in `items` that are removed only because they have a removed item's image."""
        rows = self._select_tracked_items(items).to_pylist()
        return [row["id"] for row in rows if row["id"] in self._images[row[IMAGE_HASH_COLUMN]].new_ids]

    def find_remaining_copies(self, removed_ids: set[str], tables: Sequence[pa.Table]) -> dict[str, str]:
        """Return `{copy id: removed id}` for the served items in `tables` that share an image with `removed_ids`."""
        tombstones, removed_id_by_copy = self.tombstones, {}
        for items in map(self._select_tracked_items, tables):
            for row in items.filter(~tombstones.compute_removed_mask(items)).to_pylist():
                if original_ids := self._images[row[IMAGE_HASH_COLUMN]].removed_ids & removed_ids:
                    removed_id_by_copy[row["id"]] = min(original_ids)
        return removed_id_by_copy

    def save_changes(self) -> None:
        """Write the removed image hashes and the removed ids, each only if changed. The caller must hold the lock."""
        images = {
            image_hash: {
                "removed_ids": sorted(image.removed_ids),
                "retained_ids": sorted(image.retained_ids),
                "new_ids": sorted(image.new_ids),
            }
            for image_hash, image in self._images.items()
        }
        # The image file goes first, so that a crash between the two writes leaves items removed rather than served.
        if images != self._stored_images:
            self._image_file.parent.mkdir(parents=True, exist_ok=True)
            write_manifest(self._image_file, _FORMAT_VERSION, {"images": images})
        tombstones = self.tombstones
        if (tombstones.ids, tombstones.groups) != (self._stored_tombstones.ids, self._stored_tombstones.groups):
            write_tombstones(self._file, tombstones)

    def _build_tombstones(self, ids: set[str]) -> Tombstones:
        """Return a sorted record of the removed item `ids` and of this editor's removed groups."""
        return Tombstones(sorted(ids), {group: sorted(members) for group, members in self._groups.items()})

    def _record_removed_images(self, removed_tables: Sequence[pa.Table]) -> set[str]:
        """Record the ids in `removed_tables` by image hash, and return the hashes that gained a removed id."""
        rows = [row for removed_items in removed_tables for row in removed_items.to_pylist()]
        for row in rows:  # a new member of a removed group joins it, unless it is a renamed member
            if row["group"] in self._groups and row[IMAGE_HASH_COLUMN] not in self._images:
                self._groups[row["group"]].add(row["id"])
        removed_ids, newly_tracked_hashes = self.removed_ids, set()
        for row in rows:
            image_hash = row[IMAGE_HASH_COLUMN]
            if not image_hash or row["id"] not in removed_ids:
                continue
            image = self._images.setdefault(image_hash, _RemovedImage())
            if row["id"] not in image.removed_ids:
                image.removed_ids.add(row["id"])
                newly_tracked_hashes.add(image_hash)
        return newly_tracked_hashes

    def _select_tracked_items(self, items: pa.Table) -> pa.Table:
        """Return the rows of `items` whose image is a removed item's."""
        return items.filter(pc.is_in(items[IMAGE_HASH_COLUMN], pa.array(self._images, pa.string())))

    def _drop_restored_images(self) -> None:
        """Discard the records of the removed images whose item ids have all been restored."""
        removed_ids = self.removed_ids
        for image in self._images.values():
            image.removed_ids &= removed_ids
        self._images = {image_hash: image for image_hash, image in self._images.items() if image.removed_ids}


@contextmanager
def edit_tombstones(file: StoragePath) -> Iterator[TombstoneEditor]:
    """Lock `file`, the list of removed items, and yield an editor. Changes are saved unless the block raises."""
    with acquire_lock(file):
        editor = TombstoneEditor(file)
        yield editor
        editor.save_changes()


def _classify_keys(
    keys: Sequence[str],
    kind: KeyKind | None,
    ids: Collection[str],
    groups: dict[str, set[str]],
    action: Literal["removed", "restored"],
) -> tuple[set[str], set[str]]:
    """Return the `keys` that are in `ids` and those that are in `groups`, or raise for an unknown or ambiguous key.

    `kind` restricts all keys to items or to groups, and `action` is used in the error messages.
    """
    item_keys = {key for key in keys if key in ids and kind != "group"}
    group_keys = {key for key in keys if key in groups and kind != "item"}
    if unknown_keys := [repr(key) for key in keys if key not in item_keys and key not in group_keys]:
        subject = f"{'removed ' if action == 'restored' else ''}{kind or 'item or group'}"
        key_list = ", ".join(unknown_keys[:_MAX_KEYS_IN_MESSAGE])
        if len(unknown_keys) > _MAX_KEYS_IN_MESSAGE:
            key_list += f" and {len(unknown_keys) - _MAX_KEYS_IN_MESSAGE:,} more"
        raise ItemNotFoundError(f"No {subject} is named {key_list}; nothing was {action}.")
    for key in sorted(item_keys & group_keys):
        if any(strip_hash_suffix(member) != key for member in groups[key]):
            raise UserError(
                f"{key!r} is ambiguous: it is the id of an item, and of a group of {len(groups[key]):,} items. "
                f"Add --item or --group; nothing was {action}."
            )
    return item_keys, group_keys
