"""The train, validation and test splits: parsing their names, and assigning rows that have none."""

import re
from collections.abc import Sequence

from crossray.storage import hash_bytes

SPLITS = ("train", "validation", "test")
_SPLIT_BY_SPELLING = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def parse_split_name(name: str) -> str | None:
    """Return the canonical split for `name`, such as "validation" for "Val", or None if `name` is not recognized."""
    return _SPLIT_BY_SPELLING.get(name.strip().lower())


def infer_split_from_path(path_components: Sequence[str]) -> str | None:
    """Return the split that a path names, as in `train-00000.parquet` or `test/0.parquet`, or None.

    The last of `path_components` that names exactly one split decides.
    """
    for component in reversed(path_components):
        splits = {parse_split_name(word) for word in re.findall(r"[A-Za-z]+", component)} - {None}
        if len(splits) == 1:
            return splits.pop()
    return None


def assign_split_by_hash(key: str) -> str:
    """Return "train" for 80% of keys, "validation" for 10% and "test" for 10%.

    The result depends only on `key`, so adding or removing other rows never changes it.
    """
    bucket = int(hash_bytes(b"split:", key.encode()), 16) % 10
    return {0: "test", 1: "validation"}.get(bucket, "train")
