"""Answers a query from all shards of a snapshot: merges their candidates, reranks them, and returns one page."""

from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from crossray.errors import ItemNotFoundError, UserError
from crossray.index.distinct import select_distinct
from crossray.index.query import Hit, Query, QueryTerm, SearchOptions, get_other_modality
from crossray.index.shard import Candidate, Shard, ShardQuery, StoredItem
from crossray.index.snapshot import Snapshot
from crossray.inference.encoder_output import EncoderOutput, deserialize_tokens
from crossray.modality import Modality
from crossray.model.spec import ModelSpec
from crossray.preprocessing.text import normalize_text
from crossray.storage import StoragePath

if TYPE_CHECKING:
    from crossray.model.rerankers import Reranker

_MIN_QUERY_NORM = 1e-5  # below this, the direction of a sum of terms is rounding noise
_SCORE_DECIMALS = 5


class ShardSet(Protocol):
    """All shards of a snapshot, local or remote. Each method returns one result per shard, or raises."""

    def find_item(self, item_id: str) -> list[StoredItem | None]:
        """Return each shard's stored embedding of `item_id`, or None where the item is absent or removed."""
        ...

    def search(self, query: ShardQuery) -> list[list[Candidate]]:
        """Return each shard's best candidates for `query`, one list per shard."""
        ...


class LocalShardSet:
    """A `ShardSet` that loads all shards of `snapshot` into this process."""

    def __init__(self, snapshot: Snapshot, tombstones_file: StoragePath) -> None:
        """Load all shards of the index build `snapshot`. They hide the removed items that `tombstones_file` lists."""
        self._shards = [Shard(snapshot, index, tombstones_file) for index in range(snapshot.shard_count)]

    def find_item(self, item_id: str) -> list[StoredItem | None]:
        """Return each shard's stored embedding of `item_id`, or None where the item is absent or removed."""
        return [shard.find_item(item_id) for shard in self._shards]

    def search(self, query: ShardQuery) -> list[list[Candidate]]:
        """Return each shard's best candidates for `query`, one list per shard."""
        return [shard.search(query) for shard in self._shards]


class SearchIndex:
    """Searches `shards`, which the model `model_spec` embedded. `reranker` is that model's, if it has one."""

    def __init__(self, shards: ShardSet, model_spec: ModelSpec, reranker: "Reranker | None" = None) -> None:
        self._shards, self._model_spec, self._reranker = shards, model_spec, reranker

    def get_item_embedding(self, item_id: str) -> tuple[Modality, EncoderOutput]:
        """Return the modality and stored embedding of the item's image, or else of its first caption.

        Raises `ItemNotFoundError` if the item is unknown or removed.
        """
        item = next(filter(None, self._shards.find_item(item_id)), None)
        if not item:
            raise ItemNotFoundError(f"The index has no item {item_id!r}.")
        tokens = [deserialize_tokens(item.tokens, self._model_spec.text)] if item.tokens else None
        return item.modality, EncoderOutput(item.vector[None], tokens)

    def search(self, query: Query) -> list[Hit]:
        """Return the hits for `query`, best first. Its text and image terms must already be encoded.

        The reranker applies only to a cross-modal query that consists of a single text, image or item.
        """
        options, reranker_spec = query.options, self._model_spec.reranker
        modality, vector, tokens = self._combine_terms(query)
        rerank_count = 0
        if reranker_spec and reranker_spec.interpolation_weight and tokens is not None and modality != options.target:
            rerank_count = reranker_spec.candidate_count
        page_end = options.offset + options.k
        depth = max(page_end, rerank_count)
        shard_results = self._shards.search(ShardQuery(modality, vector, replace(options, k=depth), rerank_count > 0))
        if len(shard_results) == 1 and not options.keywords:
            candidates = shard_results[0]  # already sorted and distinct
        else:
            candidates = _merge_candidates(shard_results, options, depth)
        if rerank_count and tokens is not None and candidates:
            candidates = self._rerank_candidates(tokens, candidates, options.target)
        return [candidate.hit for candidate in candidates[options.offset : page_end]]

    def _combine_terms(self, query: Query) -> tuple[Modality, np.ndarray | None, np.ndarray | None]:
        """Return the modality, the unit vector and the token features of the weighted sum of the query's terms.

        Only a single term has token features. A mix or a raw vector has no known modality, so it counts as
        cross-modal, which selects the more thorough search parameters. The vector is None if there are no terms.
        """
        cross_modality = get_other_modality(query.options.target)
        resolved_terms = [self._resolve_term(term, cross_modality) for term in query.terms]
        if not resolved_terms:
            return cross_modality, None, None
        if len(resolved_terms) == 1 and query.terms[0].weight > 0:
            modality, output = resolved_terms[0]
            return modality, output.vectors[0], output.tokens[0] if output.tokens else None
        weights = _normalize_vector(np.array([term.weight for term in query.terms]))
        weighted_sum = weights @ np.vstack([output.vectors for _, output in resolved_terms])
        if np.linalg.norm(weighted_sum) < _MIN_QUERY_NORM:
            raise UserError("The terms of the query cancel each other: their weighted sum is zero.")
        return cross_modality, _normalize_vector(weighted_sum), None

    def _resolve_term(self, term: QueryTerm, vector_modality: Modality) -> tuple[Modality, EncoderOutput]:
        """Return the modality and the embedding of `term`. A raw vector is assigned `vector_modality`."""
        if term.kind == "item":
            return self.get_item_embedding(term.value)
        if term.kind != "vector":
            return term.kind, term.value
        embedding_dim = self._model_spec.text.embedding_dim
        if len(term.value) != embedding_dim:
            raise UserError(f"The query vector has {len(term.value)} dimensions, expected {embedding_dim}.")
        return vector_modality, EncoderOutput(_normalize_vector(np.array(term.value))[None])

    def _rerank_candidates(
        self, query_tokens: np.ndarray, candidates: list[Candidate], target: Modality
    ) -> list[Candidate]:
        """Interpolate each candidate's cosine with its reranker score, and return the candidates in the new order."""
        from crossray.model.rerankers import score_candidates  # imports torch, which other searches do not need

        assert self._model_spec.reranker and self._reranker
        tokens = [deserialize_tokens(candidate.tokens or b"", self._model_spec.text) for candidate in candidates]
        cosines = np.array([candidate.hit["score"] - candidate.keyword_score for candidate in candidates], np.float32)
        reranker_scores = score_candidates(self._reranker, query_tokens, tokens, target == "text")
        scores = self._model_spec.reranker.interpolate_scores(cosines, reranker_scores)
        for candidate, score in zip(candidates, scores.tolist(), strict=True):
            candidate.hit["score"] = score + candidate.keyword_score
        return _sort_by_score(candidates)


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    """Return `vector` scaled to unit length in float32, or raise `UserError` if it is zero."""
    if not vector.any():
        raise UserError("A query vector, or the weights of a mix, cannot be all zeros.")
    scaled = vector / np.abs(vector).max()  # so that squaring cannot overflow
    unit_vector: np.ndarray = (scaled / np.linalg.norm(scaled)).astype(np.float32)
    return unit_vector


def _merge_candidates(shard_results: list[list[Candidate]], options: SearchOptions, max_count: int) -> list[Candidate]:
    """Return the best `max_count` candidates of all shards, after adding keyword scores and removing duplicates."""
    # A shard lists its keyword matches last, so each replaces the candidate for the same entry from the vector search.
    candidates_by_entry = {
        (shard_index, candidate.entry): candidate
        for shard_index, shard_candidates in enumerate(shard_results)
        for candidate in shard_candidates
    }
    candidates = _sort_by_score(_add_keyword_scores(list(candidates_by_entry.values()), options.keyword_weight))
    if not options.distinct:
        return candidates[:max_count]
    hits = [candidate.hit for candidate in candidates]
    group_keys = (hit["group"] for hit in hits)
    caption_keys = (normalize_text(hit["text"] or "") if options.target == "text" else None for hit in hits)
    return [candidates[position] for position in select_distinct(group_keys, caption_keys, max_count)]


def _add_keyword_scores(candidates: list[Candidate], keyword_weight: float) -> list[Candidate]:
    """Scale the BM25 scores so that the highest equals `keyword_weight`, and add them to the scores of the hits."""
    max_bm25_score = max((candidate.keyword_score for candidate in candidates), default=0)
    if not max_bm25_score:
        return candidates
    scaled_candidates = [
        candidate._replace(keyword_score=keyword_weight * candidate.keyword_score / max_bm25_score)
        for candidate in candidates
    ]
    for candidate in scaled_candidates:
        candidate.hit["score"] += candidate.keyword_score
    return scaled_candidates


def _sort_by_score(candidates: list[Candidate]) -> list[Candidate]:
    """Return `candidates` by descending score, with ties in their original order.

    Scores are rounded for the comparison, because the same vector's score can differ in its last bit between shards.
    """
    return sorted(candidates, key=lambda candidate: -round(candidate.hit["score"], _SCORE_DECIMALS))
