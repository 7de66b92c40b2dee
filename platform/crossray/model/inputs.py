"""Reads and preprocesses a tower's inputs into the rows of bytes that `Tower.collate_rows` takes.

This module does not import torch, so that the processes that read and decode data start fast and use little memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from crossray.model.spec import TowerSpec
from crossray.preprocessing.image import decode_image
from crossray.preprocessing.regions import decode_regions, encode_regions
from crossray.preprocessing.text import normalize_text
from crossray.storage.packs import BlobColumn

if TYPE_CHECKING:
    import pyarrow as pa


def preprocess_image(file_content: bytes, tower: TowerSpec) -> bytes:
    """Return the input bytes for `tower`: the decoded and resized pixels of the image file `file_content`.

    For a tower that reads region features, `file_content` is an .npy file, and the row holds its validated features.
    Raises `InvalidImageError` if the file is unusable.
    """
    if tower.image_preprocessing:
        return tower.image_preprocessing.resize(decode_image(file_content)).tobytes()
    row = encode_regions(file_content)
    decode_regions(row, tower.hidden_size)  # raises if the feature dimension is wrong
    return row


def preprocess_text(text: str) -> bytes:
    """Return the input row for a text tower: `text`, normalized and encoded as UTF-8."""
    return normalize_text(text).encode()


@dataclass(frozen=True)
class TextColumn:
    """Preprocessed texts in memory, with the reading interface of `BlobColumn`."""

    column: pa.LargeBinaryArray

    def __len__(self) -> int:
        return len(self.column)

    def select(self, rows: np.ndarray) -> TextColumn:
        """Return the column of the texts at the indices `rows`."""
        return TextColumn(self.column.take(rows))

    def read(self) -> list[bytes]:
        """Return every text as UTF-8."""
        return list(self.column.to_pylist())


@dataclass(frozen=True)
class InputSource:
    """The inputs of one tower, readable by index: image files, region features, texts or cached hidden states."""

    blobs: BlobColumn | TextColumn
    image_tower: TowerSpec | None = None  # if set, `blobs` holds image files, which are preprocessed for this tower
    is_cached: bool = False  # whether `blobs` holds the output of the frozen layers

    def read_rows(self, rows: np.ndarray) -> list[bytes]:
        """Read the inputs at the indices `rows` as bytes for `Tower.collate_rows`. Images are decoded and resized."""
        contents = self.blobs.select(rows).read()
        if self.image_tower:
            return [preprocess_image(content, self.image_tower) for content in contents]
        return contents
