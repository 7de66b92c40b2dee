"""Packs: files of concatenated byte strings that are addressed by offset and size.

Images and cached features are stored in packs, and tables hold only their addresses. A shuffle, merge or join then
moves a few bytes per row, and any row can be read alone, which Parquet's row groups do not allow.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from crossray.storage.atomic import write_atomically
from crossray.storage.backend import get_backend
from crossray.storage.paths import StoragePath

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class BlobColumn:
    """A column of N byte strings that stay in their packs until `read` is called."""

    directory: StoragePath  # holds the packs
    pack_names: Sequence[str]
    pack_indices: np.ndarray  # [N] indices into pack_names
    offsets: np.ndarray  # [N] in bytes
    sizes: np.ndarray  # [N] in bytes

    @classmethod
    def write(cls, path: StoragePath, rows: Sequence[bytes]) -> BlobColumn:
        """Concatenate `rows` into the file `path` atomically, and return a column of their offsets and sizes."""
        write_atomically(path, b"".join(rows))
        sizes = np.array([len(row) for row in rows], np.int64)
        return cls(path.parent, [path.name], np.zeros(len(rows), np.int32), sizes.cumsum() - sizes, sizes)

    @classmethod
    def from_table(cls, directory: StoragePath, table: pa.Table) -> BlobColumn:
        """Return the byte strings that `table` locates by `pack` (a file in `directory`), `offset` and `size`.

        Nothing is read until `read` is called.
        """
        packs = table["pack"].combine_chunks().dictionary_encode()
        offsets, sizes = table["offset"].to_numpy(), table["size"].to_numpy()
        return cls(directory, packs.dictionary.to_pylist(), packs.indices.to_numpy(), offsets, sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def select(self, rows: np.ndarray) -> BlobColumn:
        """Return the column of `rows`, which are indices or a mask. Nothing is read."""
        return replace(self, pack_indices=self.pack_indices[rows], offsets=self.offsets[rows], sizes=self.sizes[rows])

    def read(self) -> list[bytes]:
        """Read and return the byte string of every row, in the column's order."""
        backend = get_backend(self.directory)
        row_groups = self._group_rows(backend.max_read_gap_bytes)
        blobs = [b""] * len(self)
        for rows, group_blobs in zip(row_groups, backend.map_reads(self._read_group, row_groups), strict=True):
            for row, blob in zip(rows.tolist(), group_blobs, strict=True):
                blobs[row] = blob
        return blobs

    def _group_rows(self, max_gap_bytes: int | None) -> list[np.ndarray]:
        """Return the row indices in storage order, split at each new file and at each gap over `max_gap_bytes`."""
        if not len(self):
            return []
        order = np.lexsort((self.offsets, self.pack_indices))
        starts_group = np.diff(self.pack_indices[order]) != 0
        if max_gap_bytes is not None:
            starts_group |= np.diff(self.offsets[order]) - self.sizes[order][:-1] > max_gap_bytes
        return np.split(order, np.flatnonzero(starts_group) + 1)

    def _read_group(self, rows: np.ndarray) -> list[bytes]:
        """Return the byte strings at the indices `rows`, which must be in one file and sorted by offset."""
        pack_file = self.directory / self.pack_names[self.pack_indices[rows[0]]]
        sizes = self.sizes[rows].tolist()
        blobs = get_backend(pack_file).read_ranges(pack_file, self.offsets[rows].tolist(), sizes)
        if list(map(len, blobs)) != sizes:
            raise OSError(f"{pack_file} is shorter than it was written; delete {self.directory} to rebuild it")
        return blobs
