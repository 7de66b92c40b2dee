"""Retrieval metrics of a two-stage search, in which a reranker reorders the candidates of a vector search."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from crossray.data.pairs import PairIndex
from crossray.evaluation.metrics import RetrievalMetrics, compute_retrieval_metrics
from crossray.inference.encoder_output import EncoderOutput
from crossray.modality import Modality
from crossray.model.rerankers import Reranker, score_candidates
from crossray.model.spec import RerankerSpec

# The weights of the reranker's score among which validation chooses. 0 disables reranking.
INTERPOLATION_WEIGHTS = (0.0, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)


@dataclass
class RerankingEvaluator:
    """Computes retrieval metrics with reranking, as a search would rank the results.

    The reranker's scores are cached, so evaluating another interpolation weight is cheap. The cache requires the same
    `candidate_count` in every call. `on_progress` receives the number of queries reranked so far.
    """

    pairs: PairIndex
    images: EncoderOutput
    texts: EncoderOutput
    reranker: Reranker
    on_progress: Callable[[int], None] = lambda query_count: None
    _cached_scores: dict[tuple[Modality, int], np.ndarray] = field(default_factory=dict)

    def compute_metrics(self, spec: RerankerSpec) -> RetrievalMetrics:
        """Return the metrics after reranking each query's `spec.candidate_count` nearest results.

        A candidate's final score interpolates its cosine and its reranker score. All other results rank last.
        """

        def rerank(query_modality: Modality, query_index: int, cosines: np.ndarray) -> np.ndarray:
            """Return one query's scores: its top `cosines` interpolated with reranker scores, and -inf elsewhere."""
            candidate_count = min(spec.candidate_count, len(cosines))
            candidate_indices = np.argpartition(-cosines, candidate_count - 1)[:candidate_count]
            reranker_scores = self._score_candidates(query_modality, query_index, candidate_indices)
            final_scores = np.full_like(cosines, -np.inf)
            final_scores[candidate_indices] = spec.interpolate_scores(cosines[candidate_indices], reranker_scores)
            return final_scores

        return compute_retrieval_metrics(
            self.pairs, self.images.vectors, self.texts.vectors, rerank if spec.interpolation_weight else None
        )

    def _score_candidates(
        self, query_modality: Modality, query_index: int, candidate_indices: np.ndarray
    ) -> np.ndarray:
        """Return the reranker's scores for one query's candidates, from the cache if the query was scored before."""
        cache_key = query_modality, query_index
        if cache_key not in self._cached_scores:
            is_image_query = query_modality == "image"
            queries, gallery = (self.images, self.texts) if is_image_query else (self.texts, self.images)
            assert queries.tokens and gallery.tokens
            candidate_tokens = [gallery.tokens[index] for index in candidate_indices]
            self._cached_scores[cache_key] = score_candidates(
                self.reranker, queries.tokens[query_index], candidate_tokens, is_image_query
            )
            self.on_progress(len(self._cached_scores))
        return self._cached_scores[cache_key]
