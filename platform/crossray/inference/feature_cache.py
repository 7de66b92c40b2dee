"""A persistent cache of a tower's output, keyed by the hash of each input.

The same class stores the hidden states of frozen layers and final embeddings. A cache grows by small segments that are
committed atomically, so a killed job loses at most the segments in progress, and any later job on any dataset reuses
the rest. A segment is a pack file of values and a parquet file that lists their keys and locations.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from crossray.storage import StoragePath, create_private_directory, map_concurrently, write_atomically
from crossray.storage.packs import BlobColumn

_ENTRY_SCHEMA = pa.schema({"key": pa.string(), "pack": pa.string(), "offset": pa.int64(), "size": pa.int64()})


@dataclass(frozen=True)
class FeatureCache:
    """The cache in `directory`, which holds the output of one tower under one engine."""

    directory: StoragePath

    def add_rows(self, keys: Sequence[str], rows: Sequence[bytes]) -> None:
        """Store each of `rows` under its key in `keys`, in a new file of concatenated values.

        A parquet file with the keys and offsets is written last, which commits the values.
        """
        create_private_directory(self.directory)
        pack_file = self.directory / f"{uuid.uuid4().hex}.pack"
        blobs = BlobColumn.write(pack_file, rows)
        entries = pa.table([keys, [pack_file.name] * len(keys), blobs.offsets, blobs.sizes], schema=_ENTRY_SCHEMA)
        buffer = pa.BufferOutputStream()
        pq.write_table(entries, buffer)
        write_atomically(pack_file.with_name(f"{pack_file.stem}.parquet"), buffer.getvalue().to_pybytes())

    def find_rows(self, keys: pa.Array) -> tuple[np.ndarray, BlobColumn]:
        """Return a mask of the `keys` that are cached, and the values of those keys in the same order."""
        entries = self._read_entries()
        entry_indices = pc.index_in(keys, entries["key"])
        is_cached = entry_indices.is_valid().to_numpy(zero_copy_only=False)
        return is_cached, BlobColumn.from_table(self.directory, entries.take(entry_indices.drop_null()))

    def require_rows(self, keys: pa.Array) -> BlobColumn:
        """Return the value of each of `keys`. Raises `OSError` if any of them is not cached."""
        is_cached, blobs = self.find_rows(keys)
        if not is_cached.all():
            raise OSError(
                f"The cache {self.directory} lacks {(~is_cached).sum():,} of the {len(keys):,} values that were just "
                "computed. It may have been deleted while the job was running."
            )
        return blobs

    def _read_entries(self) -> pa.Table:
        """Return the key, file, offset and size of every cached value. Each immutable parquet file is read once."""
        segment_names = sorted(file.name for file in self.directory.glob("*.parquet"))
        loaded_segments = _get_loaded_segments(self.directory)
        new_names = [name for name in segment_names if name not in loaded_segments]
        new_segments = map_concurrently(_read_segment, (self.directory / name for name in new_names))
        loaded_segments.update(zip(new_names, new_segments, strict=True))
        return pa.concat_tables([_ENTRY_SCHEMA.empty_table(), *(loaded_segments[name] for name in segment_names)])


@lru_cache(8)
def _get_loaded_segments(cache_directory: StoragePath) -> dict[str, pa.Table]:
    """Return this process's mutable cache of the parquet tables read from `cache_directory`, by file name."""
    return {}


def _read_segment(segment_file: StoragePath) -> pa.Table:
    """Read the parquet `segment_file`, which lists the keys and locations of one batch of cached values."""
    return pq.ParquetFile(pa.BufferReader(segment_file.read_bytes())).read(use_threads=False)
