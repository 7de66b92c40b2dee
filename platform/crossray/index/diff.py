"""Compares a dataset with a snapshot, to report what a refresh changes and to catch unintended changes."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossray.data.attributes import AttributeType, build_attribute_columns, get_attribute_type
from crossray.data.dataset import Dataset
from crossray.data.schema import IMAGE_HASH_COLUMN
from crossray.errors import UserError
from crossray.index.snapshot import Snapshot
from crossray.index.tombstones import TOMBSTONE_COLUMNS, Tombstones


def count_changes(previous: Snapshot | None, dataset: Dataset) -> dict[str, int]:
    """Return the counts `items`, `embedded`, `reused` and `removed` for replacing the index `previous` by `dataset`.

    An item is reused if `previous` has its id with the same image and captions, and embedded otherwise.
    """
    reused_count = removed_count = 0
    if previous:
        previous_items = previous.read_items(["id", IMAGE_HASH_COLUMN, "captions"])
        previous_rows = pc.index_in(dataset.items["id"], previous_items["id"].combine_chunks())  # null for a new id
        previous_keys = _build_content_keys(previous_items).take(previous_rows)
        is_unchanged = pc.equal(previous_keys, _build_content_keys(dataset.items))
        reused_count = pc.sum(is_unchanged.fill_null(False)).as_py()
        removed_count = previous_items.num_rows - (len(previous_rows) - previous_rows.null_count)
    return {
        "items": len(dataset),
        "embedded": len(dataset) - reused_count,
        "reused": reused_count,
        "removed": removed_count,
    }


def describe_excessive_drop(
    served: Snapshot, new_ids: pa.ChunkedArray, tombstones: Tombstones, max_drop: float
) -> str | None:
    """Return an error clause if `new_ids` lacks more than the fraction `max_drop` of the items in the index `served`.

    Return None otherwise. Items that the user removed, which `tombstones` lists, are not counted.
    """
    if served.find_damaged_file():  # its items may be unreadable, so compare only the counts
        served_count = served.manifest.item_count
        dropped_count = served_count - len(new_ids)
    else:
        items = served.read_items(TOMBSTONE_COLUMNS)
        served_ids = items["id"].filter(~tombstones.compute_removed_mask(items))
        served_count = len(served_ids)
        dropped_count = int(np.count_nonzero(~pc.is_in(served_ids, new_ids.combine_chunks()).to_numpy()))
    if dropped_count <= max_drop * served_count:
        return None
    return (
        f"{dropped_count:,} of the {served_count:,} indexed items would be dropped, more than "
        f"index.max_drop={max_drop} allows; if that is intended, add --allow-drop"
    )


def read_served_attributes(dataset: Dataset, served_types: Mapping[str, AttributeType]) -> dict[str, pa.Array]:
    """Return the columns of `dataset` for the attributes in `served_types`, which the index already serves.

    Raises `UserError` if one is missing or has another type, because clients' filters depend on it.
    """
    remedy = "The index serves this attribute; to change the served attributes, list them with --attributes."
    try:
        columns = build_attribute_columns(dataset.items, list(served_types))
    except UserError as error:
        raise UserError(f"{error} {remedy}") from None
    for name, column in columns.items():
        new_type = get_attribute_type(column)
        if new_type != served_types[name]:
            raise UserError(f"The attribute {name!r} was {served_types[name]} and is now {new_type}. {remedy}")
    return columns


def _build_content_keys(items: pa.Table) -> pa.ChunkedArray:
    """Return a string for each item that joins its image hash and its captions."""
    separator = pa.scalar("\0", pa.large_string())
    image_hashes = items[IMAGE_HASH_COLUMN].fill_null("").cast(pa.large_string())
    return pc.binary_join_element_wise(image_hashes, pc.binary_join(items["captions"], separator), separator)
