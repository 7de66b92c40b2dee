"""Nearest-neighbor search over the vectors of one modality in one shard.

`FlatIndex` scans a small set of vectors exactly. `IvfPqIndex` searches a large set with FAISS in three stages: 4-bit
codes in the nearest inverted lists, 8-bit codes for the best candidates, and float32 vectors from disk for the last
few. Both therefore return exact scores.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crossray.index.files import FAISS_SUFFIX

_FLOAT32_BYTES = 4
_EXTRA_RESCORED_CANDIDATES = 6  # rescore k + 6 in float32, since the 8-bit codes can reorder ranks near k
_MAX_EXACT_FILTER_ROWS = 512  # if a filter allows at most this many vectors, all of them are scored in float32
_MIN_SCANNED_PER_HIT = 50  # vectors in the probed lists
_MIN_CANDIDATES_PER_HIT = 3  # rescored with 8-bit codes, in addition to `SearchParameters.candidate_count`


class SearchParameters(NamedTuple):
    """The parameters that trade the speed of an `IvfPqIndex` search for its recall."""

    nprobe: int  # the number of inverted lists to scan
    candidate_count: int  # the number of candidates to rescore with 8-bit codes


@dataclass(frozen=True)
class VectorFilter:
    """The vectors that a search may return, as either `rows`, or `bitmap` together with `list_counts`."""

    allowed_count: int
    rows: np.ndarray | None  # the allowed rows, if they are scored exactly
    bitmap: np.ndarray | None = None  # one bit per vector, for FAISS
    list_counts: np.ndarray | None = None  # the number of allowed vectors in each inverted list


def write_vectors(file: Path, batches: Iterable[np.ndarray]) -> None:
    """Write the float32 `batches` to `file` as consecutive rows, without a header."""
    with file.open("wb") as stream:
        stream.writelines(batch.tobytes() for batch in batches)


def open_vector_index(file: Path, embedding_dim: int) -> FlatIndex | IvfPqIndex:
    """Open the vectors in `file`, with the FAISS index next to it if there is one."""
    faiss_file = file.with_suffix(FAISS_SUFFIX)
    if not faiss_file.exists():
        return FlatIndex(file, embedding_dim)
    import faiss

    return IvfPqIndex(file, embedding_dim, faiss.read_index(str(faiss_file)))


class VectorFile:
    """A file of float32 rows.

    Rows are read rather than memory-mapped, so that those which searches touch do not accumulate in the process.
    """

    def __init__(self, file: Path, embedding_dim: int) -> None:
        """Open `file`, whose rows are float32 vectors of length `embedding_dim`, without reading it."""
        self.embedding_dim = embedding_dim
        self._row_bytes = _FLOAT32_BYTES * embedding_dim
        self._descriptor = os.open(file, os.O_RDONLY)
        self.vector_count = file.stat().st_size // self._row_bytes
        weakref.finalize(self, os.close, self._descriptor)

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the vectors at the indices `rows`, as a writable array."""
        descriptor, row_bytes = self._descriptor, self._row_bytes
        offsets = (rows.astype(np.int64) * row_bytes).tolist()
        if hasattr(os, "posix_fadvise"):  # lets the disk fetch the rows concurrently
            for offset in offsets:
                os.posix_fadvise(descriptor, offset, row_bytes, os.POSIX_FADV_WILLNEED)
        data = bytearray().join([os.pread(descriptor, row_bytes, offset) for offset in offsets])
        return np.frombuffer(data, np.float32).reshape(len(rows), self.embedding_dim)

    def read_range(self, start: int, max_count: int) -> np.ndarray:
        """Return `max_count` consecutive vectors from row `start`, or fewer at the end of the file."""
        data = os.pread(self._descriptor, self._row_bytes * max_count, self._row_bytes * start)
        return np.frombuffer(data, np.float32).reshape(-1, self.embedding_dim)


class FlatIndex(VectorFile):
    """Exact search over vectors that are all in memory."""

    def __init__(self, file: Path, embedding_dim: int) -> None:
        """Read all float32 vectors of length `embedding_dim` from `file` into memory."""
        super().__init__(file, embedding_dim)
        self._vectors = np.fromfile(file, np.float32).reshape(-1, embedding_dim)

    def build_filter(self, vector_mask: np.ndarray) -> VectorFilter:
        """Return the filter that restricts `search` to the vectors in the boolean `vector_mask`."""
        return VectorFilter(int(vector_mask.sum()), np.flatnonzero(vector_mask))

    def search(
        self, query: np.ndarray, k: int, vector_filter: VectorFilter | None, parameters: SearchParameters | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and scores of the `k` allowed vectors nearest to `query`. `parameters` is ignored."""
        rows = vector_filter.rows if vector_filter and vector_filter.rows is not None else np.arange(self.vector_count)
        return _select_top_k(rows, (self._vectors @ query)[rows], k)


class IvfPqIndex(VectorFile):
    """Approximate search with a FAISS index that `tuning.build_ivf_pq_index` built."""

    def __init__(self, file: Path, embedding_dim: int, faiss_index: Any) -> None:
        """Open the vectors in `file` with their `faiss_index`, and record each vector's inverted list."""
        import faiss

        super().__init__(file, embedding_dim)
        self._faiss, self._faiss_index = faiss, faiss_index
        self._ivf_index: Any = faiss.extract_index_ivf(faiss_index)
        self.list_count: int = self._ivf_index.nlist
        self._list_indices = np.empty(self.vector_count, np.int32)  # the inverted list of each vector
        inverted_lists = self._ivf_index.invlists
        for list_index in range(self.list_count):
            if list_size := inverted_lists.list_size(list_index):
                self._list_indices[faiss.rev_swig_ptr(inverted_lists.get_ids(list_index), list_size)] = list_index

    def build_filter(self, vector_mask: np.ndarray) -> VectorFilter:
        """Return the filter that restricts `search` to the vectors in the boolean `vector_mask`."""
        allowed_count = int(vector_mask.sum())
        if allowed_count <= _MAX_EXACT_FILTER_ROWS:
            return VectorFilter(allowed_count, np.flatnonzero(vector_mask))
        list_counts = np.bincount(self._list_indices[vector_mask], minlength=self.list_count)
        return VectorFilter(allowed_count, None, np.packbits(vector_mask, bitorder="little"), list_counts)

    def search(
        self, query: np.ndarray, k: int, vector_filter: VectorFilter | None, parameters: SearchParameters | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and exact scores of the approximately `k` nearest allowed vectors, best first.

        The result has `k` rows whenever `vector_filter` allows that many. `parameters` is required.
        """
        assert parameters
        if vector_filter and vector_filter.rows is not None:
            rows = vector_filter.rows
        else:
            rows = self._search_codes(query[None], k + _EXTRA_RESCORED_CANDIDATES, vector_filter, parameters)
        return _select_top_k(rows, self.read_rows(rows) @ query, k)

    def _search_codes(
        self, query: np.ndarray, k: int, vector_filter: VectorFilter | None, parameters: SearchParameters
    ) -> np.ndarray:
        """Return the rows of the `k` allowed vectors whose quantized codes are nearest to `query` ([1, D]).

        A filter can exclude every vector near the query, so `nprobe` is raised until the probed lists contain as many
        allowed vectors as an unfiltered search would scan. If that covers all allowed vectors, or yields fewer than
        `k`, the 8-bit codes of all allowed vectors are scanned instead.
        """
        faiss, mean_list_size = self._faiss, self.vector_count / self.list_count
        scan_count = max(parameters.nprobe * mean_list_size, _MIN_SCANNED_PER_HIT * k)
        allowed_count = vector_filter.allowed_count if vector_filter else self.vector_count
        selector = faiss.IDSelectorBitmap(vector_filter.bitmap) if vector_filter else None
        if parameters.nprobe < self.list_count and allowed_count > scan_count:
            nprobe = round(scan_count / mean_list_size)
            if vector_filter and vector_filter.list_counts is not None:
                nearest_lists = self._ivf_index.quantizer.search(query, self.list_count)[1][0]
                cumulative_counts = vector_filter.list_counts[nearest_lists].cumsum()
                nprobe = max(nprobe, int(np.searchsorted(cumulative_counts, scan_count)) + 1)
            ivf_parameters = faiss.SearchParametersIVF(nprobe=nprobe, sel=selector)
            refine_parameters = faiss.IndexRefineSearchParameters(
                k_factor=_MIN_CANDIDATES_PER_HIT + parameters.candidate_count / k, base_index_params=ivf_parameters
            )
            rows: np.ndarray = self._faiss_index.search(query, k, params=refine_parameters)[1][0]
            if rows[-1] >= 0:  # FAISS pads a short result with -1
                return rows
        rows = self._faiss_index.refine_index.search(query, k, params=faiss.SearchParameters(sel=selector))[1][0]
        return rows[rows >= 0]


def _select_top_k(rows: np.ndarray, scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the best `k` of `rows` and their scores. Ties go to the lower row, so the order never depends on `k`."""
    threshold = np.partition(scores, -k)[-k] if k < len(scores) else -np.inf
    positions = np.flatnonzero(scores >= threshold)
    positions = positions[np.lexsort((rows[positions], -scores[positions]))[:k]]
    return rows[positions], scores[positions]
