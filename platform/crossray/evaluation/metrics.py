"""Recall at k and mean average precision for image-text retrieval.

Each unique image queries all captions, and each caption queries all unique images. A result *matches* a query if both
have the same group id, and an image without a group forms a group with its captions. The metrics are:

- Recall@k: the fraction of queries with at least one match among their top k results, for k in `RECALL_CUTOFFS`.
- Mean recall: the mean of Recall@k over the three cutoffs and the two directions.
- Mean average precision (mAP): the mean of `compute_average_precision` over the queries that have a label, and then
  over the two directions. Here a result is relevant if it has the query's label.

Repeated captions have exactly equal scores. A query with tied results gets its expected recall under a random order of
the ties, so the metrics do not depend on the row order, and a collapsed model scores at chance level.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from crossray.data.pairs import PairIndex
from crossray.modality import Modality

RECALL_CUTOFFS = (1, 5, 10)
_MAX_SCORES_PER_BATCH = 2**23  # bounds the memory of one query-by-gallery similarity matrix
_MIN_QUERIES_PER_BATCH = 64  # with fewer, reading the gallery from memory dominates the matrix product

# Maps the index of a unique query and its cosines with the gallery's unique vectors to their final scores.
RerankFunction = Callable[[int, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class LabeledEmbeddings:
    """The N images or captions of a test set. Entries with the same content share a row of `vectors`."""

    vectors: np.ndarray  # [K, D] unit vectors
    vector_indices: np.ndarray  # [N] each entry's row of `vectors`
    group_ids: np.ndarray  # [N] an image and a caption match if their group ids are equal
    label_ids: np.ndarray  # [N] -1 for an entry without a label


@dataclass(frozen=True)
class QueryMetrics:
    """The metrics of each of the N queries in one search direction."""

    hits: np.ndarray  # [N, 3] the probability of a match in the top k, for each k in RECALL_CUTOFFS
    average_precision: np.ndarray  # [N] NaN for a query without a label
    group_ids: np.ndarray  # [N]

    def select_queries(self, mask: np.ndarray) -> QueryMetrics:
        """Return the metrics of the queries for which the boolean `mask` is true."""
        return QueryMetrics(self.hits[mask], self.average_precision[mask], self.group_ids[mask])


@dataclass(frozen=True)
class RetrievalMetrics:
    """The per-query metrics of one model on one test set, in both search directions."""

    image_to_text: QueryMetrics
    text_to_image: QueryMetrics

    @property
    def nonempty_directions(self) -> list[QueryMetrics]:
        """The metrics of image-to-text and of text-to-image search, omitting a direction that has no queries."""
        return [direction for direction in (self.image_to_text, self.text_to_image) if len(direction.group_ids)]

    @property
    def group_ids(self) -> np.ndarray:
        """The unique group ids of all queries, in ascending order."""
        return np.unique(np.concatenate([direction.group_ids for direction in self.nonempty_directions]))

    @property
    def mean_recall(self) -> float:
        """The mean of Recall@1, Recall@5 and Recall@10 over the directions that have queries, in percent."""
        return 100 * float(np.mean([direction.hits.mean() for direction in self.nonempty_directions]))

    def select_queries(self, image_mask: np.ndarray, caption_mask: np.ndarray) -> RetrievalMetrics:
        """Return the metrics of the image queries in `image_mask` and the caption queries in `caption_mask`.

        Only the queries are restricted: each of them was still ranked against the entire test set.
        """
        return RetrievalMetrics(
            self.image_to_text.select_queries(image_mask), self.text_to_image.select_queries(caption_mask)
        )

    def to_report(self) -> dict[str, Any]:
        """Return `r1`, `r5` and `r10` of each direction, `mean_recall`, and `map` if there are labels, in percent."""
        directions = {"image_to_text": self.image_to_text, "text_to_image": self.text_to_image}
        report: dict[str, Any] = {
            name: {f"r{k}": 100 * float(recall) for k, recall in zip(RECALL_CUTOFFS, metrics.hits.mean(0), strict=True)}
            for name, metrics in directions.items()
        }
        report["mean_recall"] = self.mean_recall
        if not np.isnan(self.image_to_text.average_precision).all():
            direction_means = [np.nanmean(metrics.average_precision) for metrics in directions.values()]
            report["map"] = 100 * float(np.mean(direction_means))
        return report


def compute_retrieval_metrics(
    pairs: PairIndex,
    image_vectors: np.ndarray,
    text_vectors: np.ndarray,
    rerank: Callable[[Modality, int, np.ndarray], np.ndarray] | None = None,
) -> RetrievalMetrics:
    """Return the metrics of searching the images and captions of `pairs` in both directions.

    Items that share an image count as one item.

    Args:
        pairs: Which images and captions belong together.
        image_vectors: One unit vector for each unique image.
        text_vectors: One unit vector for each unique text.
        rerank: A `RerankFunction` that takes the query's modality as an additional first argument.
    """
    group_ids, label_ids = pairs.compute_image_groups_and_labels()
    caption_image_indices = pairs.image_indices[pairs.item_indices]
    images = LabeledEmbeddings(image_vectors, np.arange(len(group_ids)), group_ids, label_ids)
    captions = LabeledEmbeddings(
        text_vectors, pairs.text_indices, group_ids[caption_image_indices], label_ids[caption_image_indices]
    )
    return RetrievalMetrics(
        compute_query_metrics(images, captions, partial(rerank, "image") if rerank else None),
        compute_query_metrics(captions, images, partial(rerank, "text") if rerank else None),
    )


def compute_query_metrics(
    queries: LabeledEmbeddings, gallery: LabeledEmbeddings, rerank: RerankFunction | None = None
) -> QueryMetrics:
    """Rank `gallery` by cosine similarity for each of `queries`, and return each query's hits and average precision.

    `rerank` affects only the hits, because average precision needs a ranking of the entire gallery.
    """
    gallery_by_group, gallery_by_label = _InvertedIndex(gallery.group_ids), _InvertedIndex(gallery.label_ids)
    queries_by_vector = _InvertedIndex(queries.vector_indices)
    query_count = len(queries.vector_indices)
    rank_counts = np.empty((query_count, 3), np.int64)  # the three arguments of `compute_expected_hits`
    average_precision = np.full(query_count, np.nan)
    for vector_index, cosines in enumerate(_iterate_cosines(queries.vectors, gallery.vectors)):
        query_indices = queries_by_vector[vector_index]
        scores = cosines.take(gallery.vector_indices)
        final_scores = rerank(vector_index, cosines).take(gallery.vector_indices) if rerank else scores
        sorted_scores = np.sort(scores) if (queries.label_ids[query_indices] >= 0).any() else None
        precision_by_label: dict[int, float] = {}
        for query_index in query_indices.tolist():
            match_scores = final_scores[gallery_by_group[queries.group_ids[query_index]]]
            best_match_score = match_scores.max()
            rank_counts[query_index] = (
                np.count_nonzero(final_scores > best_match_score),
                np.count_nonzero(final_scores == best_match_score),
                np.count_nonzero(match_scores == best_match_score),
            )
            label_id = int(queries.label_ids[query_index])
            if label_id >= 0 and sorted_scores is not None:
                if label_id not in precision_by_label:
                    relevant_scores = scores[gallery_by_label[label_id]]
                    precision_by_label[label_id] = compute_average_precision(sorted_scores, relevant_scores)
                average_precision[query_index] = precision_by_label[label_id]
    return QueryMetrics(compute_expected_hits(*rank_counts.T), average_precision, queries.group_ids)


def compute_expected_hits(
    higher_counts: np.ndarray, tied_counts: np.ndarray, tied_match_counts: np.ndarray
) -> np.ndarray:
    """Return the [N, 3] probabilities that each query has a match in its top k, for each k in `RECALL_CUTOFFS`.

    Results that tie with the query's best match are ordered uniformly at random. With h results above them, the query
    misses if the first k - h of the t tied results include none of the m tied matches:

        P(hit at k) = 1 - product over j in [0, k - h) of (1 - m / (t - j))

    Args:
        higher_counts: [N] h, the number of results that score higher than the best match.
        tied_counts: [N] t, the number of results with the best match's score, itself included.
        tied_match_counts: [N] m, the number of matches among those.
    """
    miss_probability = np.ones(len(higher_counts))
    hits_by_rank = []
    for rank in range(max(RECALL_CUTOFFS)):
        earlier_tie_counts = rank - higher_counts  # tied results ranked before `rank`, none of which was a match
        remaining_tie_counts = np.maximum(tied_counts - earlier_tie_counts, 1)
        miss_at_rank = np.clip(1 - tied_match_counts / remaining_tie_counts, 0, 1)
        miss_probability *= np.where(earlier_tie_counts >= 0, miss_at_rank, 1)
        hits_by_rank.append(1 - miss_probability)
    return np.stack([hits_by_rank[k - 1] for k in RECALL_CUTOFFS], axis=1)


def compute_average_precision(sorted_scores: np.ndarray, relevant_scores: np.ndarray) -> float:
    """Return one query's average precision: the mean of the precision at the rank of each relevant result.

        AP = mean over s in relevant_scores of count(relevant_scores >= s) / count(sorted_scores >= s)

    `sorted_scores` holds the scores of all results in ascending order. Tied results all take the last of their ranks,
    as in scikit-learn's `average_precision_score`. A query without relevant results gets 0.
    """
    if not len(relevant_scores):
        return 0.0
    relevant_scores = np.sort(relevant_scores)
    relevant_counts = len(relevant_scores) - np.searchsorted(relevant_scores, relevant_scores)
    ranks = len(sorted_scores) - np.searchsorted(sorted_scores, relevant_scores)
    return float(np.mean(relevant_counts / ranks))


def _iterate_cosines(query_vectors: np.ndarray, gallery_vectors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each query's cosines with all `gallery_vectors`, computing them in batches to bound memory."""
    batch_size = max(_MIN_QUERIES_PER_BATCH, _MAX_SCORES_PER_BATCH // len(gallery_vectors))
    for query_batch in torch.from_numpy(query_vectors).split(batch_size):
        cosines = (query_batch @ torch.from_numpy(gallery_vectors).T).numpy()
        if not np.isfinite(cosines).all():
            raise FloatingPointError("the model produced vectors that are not finite")
        yield from cosines


class _InvertedIndex:
    """Maps each integer in `values` to the indices at which it occurs."""

    def __init__(self, values: np.ndarray) -> None:
        """Sort `values`, so that the indices of any value can be found by binary search."""
        self._sort_order = np.argsort(values, kind="stable")
        self._sorted_values = values[self._sort_order].astype(np.int64)

    def __getitem__(self, value: int) -> np.ndarray:
        """Return the indices at which `value` occurs, in ascending order."""
        start, stop = self._sorted_values.searchsorted(value), self._sorted_values.searchsorted(value, "right")
        return self._sort_order[start:stop]
