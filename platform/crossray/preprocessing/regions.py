"""Precomputed region features, which a dataset stores in place of an image, as the bytes of an .npy file."""

import io
from typing import Any

import numpy as np

from crossray.preprocessing.image import InvalidImageError

MAX_REGIONS = 256


def encode_regions(value: Any) -> bytes:
    """Validate a [regions, width] array, given as nested lists or .npy bytes, and return it as float16 .npy bytes."""
    try:
        array = np.load(io.BytesIO(value)) if isinstance(value, bytes) else value
        with np.errstate(over="ignore"):  # an overflow becomes infinity, which is rejected below
            regions = np.asarray(array, np.float16)
    except (ValueError, TypeError, EOFError, MemoryError):
        raise InvalidImageError(
            "region features must be an array of numbers, as nested lists or an .npy file"
        ) from None
    if regions.ndim != 2 or not regions.size or len(regions) > MAX_REGIONS:
        raise InvalidImageError(
            f"region features must have the shape [1 to {MAX_REGIONS}, width], not {list(regions.shape)}"
        )
    if not np.isfinite(regions).all():
        raise InvalidImageError("region features must be finite in fp16")
    buffer = io.BytesIO()
    np.save(buffer, regions)
    return buffer.getvalue()


def decode_regions(data: bytes, expected_dim: int | None = None) -> np.ndarray:
    """Return the array that `encode_regions` wrote as `data`.

    Raise `InvalidImageError` if `expected_dim` is given and each region's feature vector has another length.
    """
    regions: np.ndarray = np.load(io.BytesIO(data))
    if expected_dim and regions.shape[1] != expected_dim:
        raise InvalidImageError(f"the model takes region features of width {expected_dim}, not {regions.shape[1]}")
    return regions
