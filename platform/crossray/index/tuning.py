"""Builds the FAISS index of a vector file, and finds the cheapest search parameters that reach a target recall.

Each query modality is tuned separately. A text is far from every image, so its nearest images are spread over many
more inverted lists than an image's are.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from crossray.index.files import FAISS_SUFFIX
from crossray.index.query import get_other_modality
from crossray.index.vector_index import IvfPqIndex, SearchParameters, VectorFile
from crossray.modality import Modality
from crossray.serialization import RecordSerializer

TUNING_QUERY_COUNT = 600  # two thirds select the parameters, and the remaining third measures their recall
_RECALL_K = 10
_BATCH_SIZE = 32768  # vectors
_TRAINING_SAMPLES_PER_LIST = 40
_CODEBOOK_SAMPLE_COUNT = 8192
_CANDIDATE_COUNTS = (32, 128, 512, 2048)
_NPROBE_STEP_COUNT = 64
_CANDIDATE_COST = 40  # rescoring one candidate takes as long as scanning this many 4-bit codes
_STANDARD_ERROR_MARGIN = 3  # by which the mean recall must exceed the target, to allow for sampling error
_TIE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class TuningResult:
    """The selected `SearchParameters`, and their recall at 10 on held-out queries."""

    nprobe: int
    candidate_count: int
    recall: float

    @property
    def search_parameters(self) -> SearchParameters:
        """The parameters to pass to `IvfPqIndex.search`."""
        return SearchParameters(self.nprobe, self.candidate_count)


TUNING_RESULT_SERIALIZER = RecordSerializer(TuningResult, lists="nprobe", shortlist="candidate_count", recall="recall")


def build_ivf_pq_index(
    file: Path, embedding_dim: int, modality: Modality, cross_modal_queries: np.ndarray, target_recall: float
) -> Mapping[Modality, TuningResult]:
    """Write a FAISS index next to the vector file `file`, and return its tuning result for each query modality.

    `modality` is that of the vectors in `file`, a sample of which serves as the queries of that modality.
    `cross_modal_queries` holds the query vectors of the other modality.
    """
    import faiss

    vectors, rng = VectorFile(file, embedding_dim), np.random.default_rng(0)
    faiss_index = _build_faiss_index(vectors, rng)
    with file.with_suffix(FAISS_SUFFIX).open("wb") as stream:  # through Python, so that a full disk raises OSError
        faiss.write_index(faiss_index, faiss.PyCallbackIOWriter(stream.write))
    index = IvfPqIndex(file, embedding_dim, faiss_index)
    same_modal_queries = vectors.read_rows(rng.permutation(vectors.vector_count)[:TUNING_QUERY_COUNT])
    return {
        modality: _tune_parameters(index, same_modal_queries, target_recall),
        get_other_modality(modality): _tune_parameters(index, cross_modal_queries, target_recall),
    }


def _build_faiss_index(vectors: VectorFile, rng: np.random.Generator) -> Any:
    """Train an IVF index with 4-bit product codes and 8-bit refinement on a sample of `vectors`, and add them all."""
    import faiss

    embedding_dim, vector_count = vectors.embedding_dim, vectors.vector_count
    list_count = min(int(4 * math.sqrt(vector_count)), vector_count // _TRAINING_SAMPLES_PER_LIST)
    sample = vectors.read_rows(rng.permutation(vector_count)[: list_count * _TRAINING_SAMPLES_PER_LIST])
    # The vectors of a modality share a large mean. Subtracting it changes no ranking, and saves the codes' bits.
    mean = sample.mean(0)
    sample -= mean
    # Centroids of equal norm keep the lists balanced, and the best-fitting norm minimizes the residuals to encode.
    kmeans = faiss.Kmeans(embedding_dim, list_count, niter=10, spherical=True, min_points_per_centroid=1)
    kmeans.train(sample)
    centroid_norm = max(float(kmeans.index.search(sample[:_CODEBOOK_SAMPLE_COUNT], 1)[0].mean()), 1e-6)
    subquantizer_count = embedding_dim if embedding_dim % 2 else embedding_dim // 2
    factory_string = f"IVF{list_count},PQ{subquantizer_count}x4fsr,Refine(SQ8)"
    index = faiss.index_factory(embedding_dim, factory_string, faiss.METRIC_INNER_PRODUCT)
    faiss.extract_index_ivf(index).quantizer.add(kmeans.centroids * centroid_norm)
    index.base_index.train(sample[:_CODEBOOK_SAMPLE_COUNT])
    index.refine_index.train(sample)
    index.is_trained = True
    del sample
    for start in range(0, vector_count, _BATCH_SIZE):
        index.add(vectors.read_range(start, _BATCH_SIZE) - mean)
    return index


def _tune_parameters(index: IvfPqIndex, queries: np.ndarray, target_recall: float) -> TuningResult:
    """Return the cheapest parameters with which `index` reaches `target_recall` on `queries`.

    A query from the indexed data finds itself or its pair too easily, so each query's best hit is not counted.
    """
    min_scores = compute_exact_top_scores(index, queries, _RECALL_K + 1)[:, -1] - _TIE_TOLERANCE
    selection_count = len(queries) * 2 // 3

    def measure_recalls(parameters: SearchParameters, query_range: slice) -> np.ndarray:
        """Return the recall at 10 of each query in `query_range` with `parameters`.

        A hit is correct if it scores at least as high as the 11th hit of exact search. One correct hit is subtracted,
        since the query's own item is always found.
        """
        correct_counts = [
            (index.search(query, _RECALL_K + 1, None, parameters)[1] >= min_score).sum()
            for query, min_score in zip(queries[query_range], min_scores[query_range], strict=True)
        ]
        return (np.array(correct_counts) - 1).clip(0) / _RECALL_K

    @cache
    def reaches_target(parameters: SearchParameters) -> bool:
        """Return whether `parameters` reach `target_recall` on the selection queries, with a sampling margin."""
        recalls = measure_recalls(parameters, slice(selection_count))
        margin = _STANDARD_ERROR_MARGIN * recalls.std() / math.sqrt(selection_count)
        return bool(recalls.mean() - margin >= target_recall)

    def estimate_cost(parameters: SearchParameters) -> float:
        """Return the cost of one search with `parameters`, in units of scanning one 4-bit code."""
        scanned_count = parameters.nprobe * index.vector_count / index.list_count
        return scanned_count + _CANDIDATE_COST * parameters.candidate_count

    nprobes = np.unique(np.geomspace(1, index.list_count, _NPROBE_STEP_COUNT).round().astype(int)).tolist()
    best = full_scan = SearchParameters(index.list_count, 0)  # scans the 8-bit codes of all vectors
    for candidate_count in reversed(_CANDIDATE_COUNTS):
        options = (SearchParameters(nprobe, candidate_count) for nprobe in nprobes[:-1])
        cheaper_options = [option for option in options if estimate_cost(option) < estimate_cost(best)]
        if cheaper_options and (best == full_scan or reaches_target(cheaper_options[-1])):
            first_sufficient = bisect_left(cheaper_options, True, key=reaches_target)  # recall rises with nprobe
            if first_sufficient < len(cheaper_options):
                best = cheaper_options[first_sufficient]
    held_out_recall = float(measure_recalls(best, slice(selection_count, None)).mean())
    return TuningResult(best.nprobe, best.candidate_count, held_out_recall)


def compute_exact_top_scores(vectors: VectorFile, queries: np.ndarray, k: int) -> np.ndarray:
    """Return the `k` highest inner products of each query with `vectors`, as [Q, k] in descending order."""
    top_scores = np.full((len(queries), k), -np.inf, np.float32)
    for start in range(0, vectors.vector_count, _BATCH_SIZE):
        scores = np.hstack([top_scores, queries @ vectors.read_range(start, _BATCH_SIZE).T])
        top_scores = np.partition(scores, -k, axis=1)[:, -k:]
    return np.sort(top_scores)[:, ::-1]
