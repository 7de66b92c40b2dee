"""Validates the rows that the readers produce, and writes their images to a pack."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from crossray.data.missing_values import is_missing_text
from crossray.data.schema import IMAGE_HASH_COLUMN
from crossray.data.splits import SPLITS, parse_split_name
from crossray.errors import SystemFailure
from crossray.preprocessing.image import InvalidImageError, encode_for_storage, read_image_file
from crossray.preprocessing.regions import decode_regions, encode_regions
from crossray.storage import StoragePath, hash_bytes
from crossray.storage.packs import BlobColumn

ROW_VALIDATION_VERSION = 2  # part of a dataset's cache key; increment when the rules keep or reject different rows
MAX_TEXT_CHARACTERS = 100_000  # the limit for a row's id, its label, its group, and all its captions together
# The reject rate excludes this reason by comparing it with stored summaries, so its text cannot change.
DOWNLOAD_FAILED_REASON = "img2dataset did not get the picture"
VALIDATED_ROW_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "has_explicit_id": pa.bool_(),  # whether the id came from the user's id column
        IMAGE_HASH_COLUMN: pa.string(),
        "pack": pa.string(),
        "offset": pa.int64(),
        "size": pa.int64(),
        "captions": pa.list_(pa.large_string()),
        "label": pa.string(),
        "group": pa.string(),
        "split": pa.string(),
        "attributes": pa.large_string(),  # a JSON object
        "file": pa.large_string(),  # the name of the source file
        "row": pa.int64(),  # the row's number in that file
        "path": pa.large_string(),  # the image's file, unless the image was embedded in a table or archive
        "region_dim": pa.int64(),  # the length of each region's feature vector
        "reject_reason": pa.string(),  # null for a valid row
    }
)


@dataclass
class RawRow:
    """One row of any input format, before validation. Fields of type `Any` hold whatever the source file contained."""

    source_name: str  # the source file, relative to the root of the data
    row_number: int  # the line number in a text file, otherwise the zero-based index
    image_bytes: bytes | None = None
    image_file: str | None = None  # the full name of the file from which to read `image_bytes`
    regions: Any = None  # region features, in place of an image
    image_path: str | None = None  # the image's relative path or key, which is the default for `id`
    captions: list[Any] = field(default_factory=list)
    id: Any = None
    label: Any = None
    group: Any = None
    split: Any = None
    attributes: dict[str, Any] = field(default_factory=dict)
    reject_reason: str | None = None  # set by a reader that could not parse the row


def validate_rows(rows: Iterable[RawRow], pack_file: StoragePath) -> pa.Table:
    """Return one `VALIDATED_ROW_SCHEMA` row for each of `rows`, and write the valid rows' images to `pack_file`.

    An invalid row gets a `reject_reason`. Each distinct image is stored once. Without images no file is written. A pack
    is a file of concatenated byte strings, each addressed by offset and size.
    """
    records: list[dict[str, Any]] = []
    images_by_hash: dict[str, bytes] = {}
    # Consecutive rows often have the same image, one for each caption, so the last result is cached.
    read_image, encode_image = lru_cache(1)(read_image_file), lru_cache(1)(encode_for_storage)
    for row in rows:
        record, stored_image = _validate_row(row, read_image, encode_image)
        records.append(record)
        if stored_image:
            images_by_hash[record[IMAGE_HASH_COLUMN]] = stored_image
    if images_by_hash:
        blobs = BlobColumn.write(pack_file, list(images_by_hash.values()))
        offsets = dict(zip(images_by_hash, blobs.offsets.tolist(), strict=True))
        for record in records:
            if image_hash := record.get(IMAGE_HASH_COLUMN):
                record.update(pack=pack_file.name, offset=offsets[image_hash], size=len(images_by_hash[image_hash]))
    return pa.Table.from_pylist(records, VALIDATED_ROW_SCHEMA)


def reject_mismatched_region_dims(rows: pa.Table) -> pa.Table:
    """Return `rows` with a `reject_reason` on each row whose region feature dimension is not the most frequent one."""
    if rows["region_dim"].null_count == rows.num_rows:
        return rows
    expected_dim = pc.mode(rows["region_dim"])[0]["mode"]
    is_mismatched = pc.not_equal(rows["region_dim"], expected_dim).fill_null(False)
    reason = f"the other rows' region features have the width {expected_dim}"
    reject_reasons = pc.if_else(is_mismatched, reason, rows["reject_reason"])
    return rows.set_column(rows.column_names.index("reject_reason"), "reject_reason", reject_reasons)


def _validate_row(
    row: RawRow, read_image: Callable[[str], bytes], encode_image: Callable[[bytes], bytes]
) -> tuple[dict[str, Any], bytes | None]:
    """Validate `row`, and return its `VALIDATED_ROW_SCHEMA` record and the image bytes to store.

    If several checks fail, the last one gives the reject reason. The bytes are None for a rejected or text-only row.
    The caller fills in `pack`, `offset` and `size`.
    """
    reject_reason, stored_image, captions = row.reject_reason, None, []
    try:
        captions = _parse_captions(row.captions)
    except UnicodeDecodeError:
        reject_reason = "a caption is not UTF-8"
    try:
        if row.regions is not None:
            stored_image = encode_regions(row.regions)
        if row.image_file and not reject_reason:
            row.image_bytes = read_image(row.image_file)
        if row.image_bytes is not None:
            stored_image = _encode_row_image(row, encode_image)
        elif row.image_path and not reject_reason:
            reject_reason = "the image has a path but no bytes"
    except InvalidImageError as error:
        reject_reason = str(error)
    explicit_id, split_name, label, group = map(_convert_to_text, (row.id, row.split, row.label, row.group))
    for role, text in {"caption": "".join(captions), "id": explicit_id, "label": label, "group": group}.items():
        if text and len(text) > MAX_TEXT_CHARACTERS:
            reject_reason = f"the {role} text has more than {MAX_TEXT_CHARACTERS:,} characters ({len(text):,})"
            if role == "id":
                explicit_id = None  # keeps the oversized id out of the rejects file
    split = parse_split_name(split_name) if split_name else None
    if split_name and not split:
        reject_reason = f"the split is not one of {', '.join(SPLITS)} ({split_name!r})"
    if not reject_reason and stored_image is None and not captions:
        reject_reason = "the row has neither an image nor a caption"

    content = row.image_bytes or stored_image or json.dumps(captions).encode()
    record = {
        "id": explicit_id or _convert_to_text(row.image_path) or hash_bytes(content),
        "has_explicit_id": explicit_id is not None,
        "file": _escape_surrogates(row.source_name),
        "path": row.image_file and _escape_surrogates(row.image_file),
        "row": row.row_number,
    }
    if reject_reason:
        return {**record, "reject_reason": _escape_surrogates(reject_reason)}, None
    record |= {
        IMAGE_HASH_COLUMN: hash_bytes(stored_image) if stored_image else None,
        "region_dim": decode_regions(stored_image).shape[1] if stored_image and row.regions is not None else None,
        "captions": captions,
        "label": label,
        "group": group,
        "split": split,
        "attributes": json.dumps(row.attributes, default=str, sort_keys=True),
    }
    return record, stored_image


def _parse_captions(values: list[Any]) -> list[str]:
    """Return the `values` that are not missing, as text. Raise `UnicodeDecodeError` for bytes that are not UTF-8."""
    texts = (_convert_to_text(value.decode() if isinstance(value, bytes) else value) for value in values)
    return [text for text in texts if text]


def _encode_row_image(row: RawRow, encode_image: Callable[[bytes], bytes]) -> bytes:
    """Return `encode_image(row.image_bytes)`, adding the row's location to the message of a `SystemFailure`."""
    try:
        return encode_image(row.image_bytes or b"")
    except SystemFailure as error:
        raise SystemFailure(f"{error} It is row {row.row_number} of {row.source_name}.") from error


def _convert_to_text(value: Any) -> str | None:
    """Return a cell's `value` as stripped text that parquet can store, or None if the value is missing."""
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():  # pandas converts integers to floats if one is missing
        value = int(value)
    elif isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:  # a binary UUID or hash
            value = value.hex()
    text = _escape_surrogates(str(value)).strip()
    return None if is_missing_text(text) else text  # a float NaN has become "nan"


def _escape_surrogates(text: str) -> str:
    """Replace lone surrogates in `text` with backslash escapes, because parquet requires valid UTF-8.

    They occur in JSON strings that were truncated within an emoji, and in file names that are not UTF-8.
    """
    return text.encode(errors="backslashreplace").decode()
