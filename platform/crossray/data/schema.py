"""Column names of a dataset's `items.parquet`. This module has no dependencies, so any layer above can import it.

The names are part of format 1 and of the dataset's fingerprint, so they cannot change.
"""

IMAGE_HASH_COLUMN = "picture"  # the hash of the item's stored image bytes; null for a text-only item
ITEM_COLUMNS = (
    "id",
    IMAGE_HASH_COLUMN,
    "pack",
    "offset",
    "size",
    "path",
    "captions",
    "label",
    "group",
    "split",
    "attributes",
)
