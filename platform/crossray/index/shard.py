"""Searches one shard of a snapshot by vector and by keywords.

This module must not import torch, because a replica that holds only a shard loads no model. `vector_item_map` defines
the term *entry*.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from crossray.data.schema import IMAGE_HASH_COLUMN
from crossray.index import files
from crossray.index.distinct import select_distinct
from crossray.index.filters import evaluate_condition
from crossray.index.keyword_index import KeywordIndex
from crossray.index.query import FilterCondition, Hit, SearchOptions
from crossray.index.snapshot import Snapshot, get_shard_directory
from crossray.index.tombstones import TombstoneFilter, Tombstones
from crossray.index.tuning import TUNING_RESULT_SERIALIZER
from crossray.index.vector_index import SearchParameters, VectorFilter, open_vector_index
from crossray.index.vector_item_map import VectorItemMap
from crossray.modality import MODALITIES, Modality
from crossray.storage import StoragePath, acquire_local_shared_lock, download_to_cache

_DEPTH_GROWTH_FACTOR = 4  # applied to the search depth when deduplication or a filter leaves too few hits
_MAX_SEARCH_DEPTH = 50_000  # vectors or keyword matches; bounds how long one query can delay the others
_MIN_KEYWORD_CANDIDATES = 100  # keyword matches that are also scored by vector
_MAX_CAPTION_KEYWORDS = 8  # keywords that are looked for in each caption of a matching item
_UNMATCHED_CAPTION_WEIGHT = 0.5
_SELECTIVE_FILTER_FRACTION = 0.9  # a filter is selective if it allows less than this fraction of the vectors
_FILTER_CACHE_SIZE = 32


class ShardQuery(NamedTuple):
    """The query that every shard receives. A shard ignores `options.offset` and returns its top `options.k`."""

    modality: Modality  # of the query, which selects the tuned search parameters
    vector: np.ndarray | None  # None for a search by keywords alone
    options: SearchOptions
    with_tokens: bool = False  # whether to return the token features that a reranker needs


class Candidate(NamedTuple):
    """A shard's hit, with the data needed to merge and rerank it."""

    hit: Hit
    entry: int  # identifies the hit within its shard
    keyword_score: float  # the BM25 score; after merging, the part of `hit["score"]` that is due to keywords
    tokens: bytes | None


class StoredItem(NamedTuple):
    """The stored embedding that represents an item when it is used as a query."""

    modality: Modality
    vector: np.ndarray
    tokens: bytes | None


class Shard:
    """Shard `shard_index` of `snapshot`, loaded for search. It hides the items that `tombstones_file` lists."""

    def __init__(self, snapshot: Snapshot, shard_index: int, tombstones_file: StoragePath) -> None:
        """Load the vectors, keyword index and items of shard `shard_index` of the index build `snapshot`.

        `tombstones_file` lists the removed items, which searches exclude.
        """
        acquire_local_shared_lock(snapshot.directory)
        directory, manifest = download_to_cache(get_shard_directory(snapshot.directory, shard_index)), snapshot.manifest
        self._search_parameters = {
            target: {
                query_modality: TUNING_RESULT_SERIALIZER.deserialize(result).search_parameters
                for query_modality, result in results.items()
            }
            for target, results in manifest.shard_tunings[shard_index].items()
        }
        self._keyword_index = KeywordIndex(directory)
        self._vector_indexes = {
            modality: open_vector_index(directory / files.get_vector_file_name(modality), manifest.embedding_dim)
            for modality in MODALITIES
        }
        self._token_tables = {
            modality: files.import_lance().dataset(str(path))
            for modality in MODALITIES
            if (path := directory / files.get_token_file_name(modality)).exists()
        }
        self._items = snapshot.read_shard_items(shard_index)
        self._attribute_columns = {
            name: files.get_attribute_column_name(index) for index, name in enumerate(manifest.inputs.attributes)
        }
        self._hit_fields = self._items.select(
            ["id", "label", "group", IMAGE_HASH_COLUMN, "captions", *self._attribute_columns.values()]
        )
        self._item_maps = self._build_item_maps()
        self._group_codes = self._encode_groups()
        self._tombstone_filter = TombstoneFilter(self._items, tombstones_file)
        self._get_filters = lru_cache(_FILTER_CACHE_SIZE)(self._build_filters)

    def find_item(self, item_id: str) -> StoredItem | None:
        """Return the stored embedding of the image of `item_id`, or else of its first caption.

        Return None if this shard lacks the item, or if the item was removed.
        """
        item_row = self._tombstone_filter.find_row(item_id)
        if item_row is None:
            return None
        [item] = self._items.slice(item_row, 1).to_pylist()
        modality: Modality = "image" if item[files.IMAGE_ROW_COLUMN] >= 0 else "text"
        vector_row = item[files.IMAGE_ROW_COLUMN] if modality == "image" else item[files.TEXT_ROWS_COLUMN][0]
        rows = np.array([vector_row])
        [vector], [tokens] = self._vector_indexes[modality].read_rows(rows), self._read_tokens(modality, rows)
        return StoredItem(modality, vector, tokens)

    def search(self, query: ShardQuery) -> list[Candidate]:
        """Return the best `query.options.k` candidates by vector, followed by the best keyword matches, if any."""
        options = query.options
        tombstones = self._tombstone_filter.get_tombstones()
        item_mask, vector_filter = self._get_filters(options.target, options.conditions, tombstones)
        candidates = self._search_vectors(query, item_mask, vector_filter) if query.vector is not None else []
        if options.keywords:
            candidates += self._search_keywords(query, options.keywords, item_mask)
        return candidates

    def _build_item_maps(self) -> dict[Modality, VectorItemMap]:
        """Return the map between vectors and items for each modality."""
        image_rows = self._items[files.IMAGE_ROW_COLUMN].to_numpy()
        text_rows = self._items[files.TEXT_ROWS_COLUMN].combine_chunks()
        has_image = image_rows >= 0
        return {
            "image": VectorItemMap.from_rows(
                image_rows[has_image], np.flatnonzero(has_image), self._vector_indexes["image"].vector_count
            ),
            "text": VectorItemMap.from_rows(
                text_rows.flatten().to_numpy(),
                text_rows.value_parent_indices().to_numpy(),
                self._vector_indexes["text"].vector_count,
            ),
        }

    def _encode_groups(self) -> np.ndarray | None:
        """Return an integer code for each item's group (-1 for none), or None if no item has a group."""
        groups = self._items["group"].combine_chunks()
        if groups.null_count == len(groups):
            return None
        codes: np.ndarray = groups.dictionary_encode().indices.fill_null(-1).to_numpy()
        return codes

    def _build_filters(
        self, target: Modality, conditions: tuple[FilterCondition, ...], tombstones: Tombstones
    ) -> tuple[np.ndarray | None, VectorFilter | None]:
        """Return the mask of the items that satisfy `conditions` and are not removed, and a filter for their vectors.

        Both are None if every item is allowed.
        """
        item_mask = ~self._tombstone_filter.get_removed_mask(tombstones)
        for condition in conditions:
            column_name = self._attribute_columns.get(condition.field, "label")
            item_mask &= evaluate_condition(self._items[column_name], condition)
        if item_mask.all():
            return None, None
        vector_mask = self._item_maps[target].compute_vector_mask(item_mask)
        return item_mask, self._vector_indexes[target].build_filter(vector_mask)

    def _search_vectors(
        self, query: ShardQuery, item_mask: np.ndarray | None, vector_filter: VectorFilter | None
    ) -> list[Candidate]:
        """Return the `k` allowed entries nearest to `query.vector`, searching deeper until that many are distinct.

        An entry is one image, or one caption, of one item.
        """
        assert query.vector is not None
        options = query.options
        vector_index, item_map = self._vector_indexes[options.target], self._item_maps[options.target]
        parameters = self._select_search_parameters(query, vector_filter)
        max_entries_per_vector: int | None = options.k
        if options.distinct and self._group_codes is not None:
            max_entries_per_vector = None  # any number of a vector's entries may be in groups that are already selected
        elif options.distinct and options.target == "text":
            max_entries_per_vector = 1  # the others have the same caption
        depth = options.k
        while True:
            vector_rows, scores = vector_index.search(query.vector, depth, vector_filter, parameters)
            entries, vector_positions = item_map.find_vector_entries(vector_rows, item_mask, max_entries_per_vector)
            selected = self._select_entries(options, entries, options.k)
            if len(selected) == options.k or len(vector_rows) < depth or depth >= _MAX_SEARCH_DEPTH:
                cosines = scores[vector_positions[selected]]
                return self._build_candidates(query, entries[selected], cosines, np.zeros(len(selected)))
            depth = min(depth * _DEPTH_GROWTH_FACTOR, _MAX_SEARCH_DEPTH)

    def _select_search_parameters(
        self, query: ShardQuery, vector_filter: VectorFilter | None
    ) -> SearchParameters | None:
        """Return the FAISS parameters tuned for the query's modality, or None if the target is searched exactly.

        A selective filter gets the most thorough parameters, because the vectors that it allows can be as far from the
        query as those of the other modality are.
        """
        target = query.options.target
        parameters_by_modality = self._search_parameters.get(target, {})
        vector_count = self._vector_indexes[target].vector_count
        if vector_filter and vector_filter.allowed_count < _SELECTIVE_FILTER_FRACTION * vector_count:
            return max(parameters_by_modality.values(), default=None)
        return parameters_by_modality.get(query.modality)

    def _search_keywords(self, query: ShardQuery, keywords: str, item_mask: np.ndarray | None) -> list[Candidate]:
        """Return the allowed entries that match `keywords` best, each with its cosine to any `query.vector`.

        An entry is one image, or one caption, of one item.
        """
        options, item_map = query.options, self._item_maps[query.options.target]
        candidate_count = max(options.k, _MIN_KEYWORD_CANDIDATES)
        for depth in (_DEPTH_GROWTH_FACTOR * candidate_count, None):  # None reads all matches
            item_rows, item_scores = self._keyword_index.search(keywords, depth)
            is_exhausted = len(item_rows) != depth
            if item_mask is not None:
                is_allowed = item_mask[item_rows]
                item_rows, item_scores = item_rows[is_allowed], item_scores[is_allowed]
            item_rows = item_rows[:_MAX_SEARCH_DEPTH]
            entries, item_positions = item_map.find_item_entries(item_rows)
            if is_exhausted or len(self._select_entries(options, entries, candidate_count)) == candidate_count:
                break
        bm25_scores = item_scores[item_positions]
        if options.target == "text" and len(entries):
            bm25_scores = bm25_scores * self._compute_caption_weights(keywords, item_rows, item_positions)
        ranking = np.argsort(-bm25_scores, kind="stable")
        selected = ranking[self._select_entries(options, entries[ranking], candidate_count)]
        cosines = np.zeros(len(selected))
        if query.vector is not None:
            vector_rows = item_map.vector_rows[entries[selected]]
            cosines = self._vector_indexes[options.target].read_rows(vector_rows) @ query.vector
        return self._build_candidates(query, entries[selected], cosines, bm25_scores[selected])

    def _compute_caption_weights(self, keywords: str, item_rows: np.ndarray, item_positions: np.ndarray) -> np.ndarray:
        """Return a BM25 multiplier for each caption of `item_rows`. `item_positions` maps captions to those rows.

        BM25 scores an entire item. If some of an item's captions contain a keyword, its other captions get a lower
        weight, so that the matching ones rank first.
        """
        captions = pc.list_flatten(self._items["captions"].take(item_rows))
        words = keywords.split()[:_MAX_CAPTION_KEYWORDS]
        caption_matches = np.any([pc.match_substring(captions, word, ignore_case=True) for word in words], axis=0)
        item_has_match = np.isin(item_positions, item_positions[caption_matches])
        return np.where(caption_matches | ~item_has_match, 1, _UNMATCHED_CAPTION_WEIGHT)

    def _select_entries(self, options: SearchOptions, entries: np.ndarray, max_count: int) -> np.ndarray:
        """Return the positions in `entries` (ranked images or captions) of the first `max_count` hits.

        With `options.distinct`, an entry is skipped if an earlier hit has the same group or the same caption.
        """
        if not options.distinct or (self._group_codes is None and options.target == "image"):
            return np.arange(min(max_count, len(entries)))
        item_map, no_keys = self._item_maps[options.target], [None] * len(entries)
        group_codes = no_keys if self._group_codes is None else self._group_codes[item_map.item_rows[entries]].tolist()
        group_keys = (None if code == -1 else code for code in group_codes)
        caption_keys = item_map.vector_rows[entries].tolist() if options.target == "text" else no_keys
        return np.array(select_distinct(group_keys, caption_keys, max_count), int)

    def _build_candidates(
        self, query: ShardQuery, entries: np.ndarray, cosines: np.ndarray, bm25_scores: np.ndarray
    ) -> list[Candidate]:
        """Return a candidate for each of `entries`, with its item's fields and, if requested, its token features.

        An entry is one image, or one caption, of one item.
        """
        if not len(entries):
            return []
        target = query.options.target
        item_map = self._item_maps[target]
        fields = self._hit_fields.take(item_map.item_rows[entries]).to_pydict()
        captions, caption_indices = fields["captions"], item_map.get_caption_indices(entries).tolist()
        hits: list[Hit] = [
            {
                "id": fields["id"][row],
                "score": cosine,
                "text": captions[row][caption_indices[row]] if captions[row] else None,
                "label": fields["label"][row],
                "group": fields["group"][row],
                "attributes": {name: fields[column][row] for name, column in self._attribute_columns.items()},
                "image_hash": fields[IMAGE_HASH_COLUMN][row],
            }
            for row, cosine in enumerate(cosines.tolist())
        ]
        tokens = self._read_tokens(target, item_map.vector_rows[entries]) if query.with_tokens else [None] * len(hits)
        return list(map(Candidate, hits, entries.tolist(), bm25_scores.tolist(), tokens))

    def _read_tokens(self, modality: Modality, vector_rows: np.ndarray) -> Sequence[bytes | None]:
        """Return the serialized token features for each of `vector_rows`, or Nones if the model has no reranker."""
        if modality not in self._token_tables:
            return [None] * len(vector_rows)
        return list(self._token_tables[modality].take(vector_rows.tolist())[files.TOKENS_COLUMN].to_pylist())
