"""Merges validated rows into items, each with a unique id and a split."""

from collections import defaultdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from crossray.data.schema import IMAGE_HASH_COLUMN, ITEM_COLUMNS
from crossray.data.splits import SPLITS, assign_split_by_hash

ID_SUFFIX_LENGTH = 12  # characters of the image hash in `ID#hash`, the id of an item whose id has several images
SOURCE_ORDER = [("file", "ascending"), ("row", "ascending")]


def merge_rows_into_items(rows: pa.Table) -> tuple[pa.Table, int]:
    """Return the items that the validated `rows` describe, and the number of images that are in several splits.

    The items are in source order, whatever the order of `rows`. An item combines all rows that have the same id and the
    same image.
    """
    rows = rows.sort_by(SOURCE_ORDER)  # rows arrive in the order in which their read tasks finish
    id_counts = pc.value_counts(rows["id"])
    repeated_ids = id_counts.field("values").filter(pc.greater(id_counts.field("counts"), 1))
    has_repeated_id = pc.is_in(rows["id"], repeated_ids)
    rows_by_id = defaultdict(list)
    for row in rows.filter(has_repeated_id).to_pylist():
        rows_by_id[row["id"]].append(row)
    merged_items = [item for id_rows in rows_by_id.values() for item in _merge_rows_with_same_id(id_rows)]
    items = pa.concat_tables([rows.filter(pc.invert(has_repeated_id)), pa.Table.from_pylist(merged_items, rows.schema)])
    items = items.sort_by(SOURCE_ORDER).select(list(ITEM_COLUMNS))
    items = items.set_column(ITEM_COLUMNS.index("split"), "split", _assign_splits(items))
    return items, len(_find_cross_split_images(rows) | _find_cross_split_images(items))


def _find_cross_split_images(table: pa.Table) -> set[str]:
    """Return the hashes of the images that `table` lists in more than one split."""
    image_splits = table.select([IMAGE_HASH_COLUMN, "split"]).drop_null()
    split_counts = image_splits.group_by(IMAGE_HASH_COLUMN).aggregate([("split", "count_distinct")])
    return set(split_counts[IMAGE_HASH_COLUMN].filter(pc.greater(split_counts["split_count_distinct"], 1)).to_pylist())


def _merge_rows_with_same_id(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return one item for each distinct image in `rows`, with the captions of all that image's rows.

    If there are several images, each item's id gets a suffix from its image hash, and an id from the user's id column
    becomes the default group.
    """
    items_by_image: dict[str | None, dict[str, Any]] = {}
    for row in rows:
        item = items_by_image.setdefault(row[IMAGE_HASH_COLUMN], row)
        if item is not row:
            item["captions"] += row["captions"]
            item["label"] = item["label"] or row["label"]
            item["group"] = item["group"] or row["group"]
            # Test overrides validation, which overrides train, so that an image in two splits is not trained on.
            item["split"] = max(filter(None, (item["split"], row["split"])), key=SPLITS.index, default=None)
    if len(items_by_image) > 1:
        for image_hash, item in items_by_image.items():
            if item["has_explicit_id"]:
                item["group"] = item["group"] or item["id"]
            if image_hash:
                item["id"] += f"#{image_hash[:ID_SUFFIX_LENGTH]}"
    return list(items_by_image.values())


def _assign_splits(items: pa.Table) -> pa.Array:
    """Return the final split of each item.

    If the user marked no item as validation, that split is filled from the train and unmarked items by a hash of their
    group, image or id. The same applies to test. The remaining unmarked items become train.
    """
    provided_splits = items["split"].to_pylist()
    provided_split_names = set(provided_splits)
    hash_keys = pc.coalesce(items["group"], items[IMAGE_HASH_COLUMN], items["id"]).to_pylist()
    splits = []
    for split, hash_key in zip(provided_splits, hash_keys, strict=True):
        if split in (None, "train"):
            hashed_split = assign_split_by_hash(hash_key)
            split = "train" if hashed_split in provided_split_names else hashed_split
        splits.append(split)
    return pa.array(splits, pa.string())
