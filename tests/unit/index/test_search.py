"""Search results against a brute-force reference, on one shard and on several."""

import operator

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossray.errors import ItemNotFoundError, UserError
from crossray.index.filters import parse_filter
from crossray.index.query import Query, QueryTerm, SearchOptions
from crossray.index.search import LocalShardSet, SearchIndex
from crossray.index.tombstone_editor import edit_tombstones
from crossray.index.tombstones import TOMBSTONE_COLUMNS
from crossray.inference.encoder_output import EncoderOutput
from crossray.model.spec import ModelSpec
from helpers.stages import prepare_rows, publish_index, search_queries
from helpers.synthetic_data import draw_bar_image

ATTRIBUTE_TYPES = {"price": "number", "a.b `c`": "number"}
OPERATORS = {"eq": operator.eq, "gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
SEEDS = st.integers(0, 999)
TARGETS = st.sampled_from(["image", "text"])
BOUNDS = st.integers(0, 14).map(lambda doubled: doubled / 2)
RANGES = st.dictionaries(st.sampled_from(list(OPERATORS)), BOUNDS, min_size=1, max_size=2)
LABELS = st.lists(st.sampled_from(["red", "blue", "it's", "absent"]), max_size=2)
FILTERS = st.fixed_dictionaries({}, optional={"label": LABELS, "price": RANGES, "a.b `c`": RANGES})
REMOVED_KEYS = st.lists(st.sampled_from(["g0", "g3", "twin", "red-top-0", "no image"]), max_size=2)


@pytest.fixture(scope="module")
def tombstones_file(tmp_path_factory):
    return tmp_path_factory.mktemp("tombstones") / "shop.json"


@pytest.fixture(scope="module")
def index(snapshot, base_model, tombstones_file):
    return SearchIndex(LocalShardSet(snapshot, tombstones_file), ModelSpec.from_directory(base_model))


@pytest.fixture(scope="module")
def item_vectors(collection_embeddings, tmp_path_factory):
    """The `image_vector` and `text_vectors` of each item, as `crossray embed` writes them."""
    directory = tmp_path_factory.mktemp("vectors")
    collection_embeddings.write_parquet(directory)
    return pq.read_table(directory).to_pylist()


def search_terms(index, *terms, **options):
    return index.search(Query(list(terms), SearchOptions(**options)))


def list_scores(hits):
    return [hit["score"] for hit in hits]


def open_index(directory, embeddings, model_directory, **index_parameters):
    snapshot = publish_index(directory / "indexes", embeddings, **index_parameters)
    shards = LocalShardSet(snapshot, directory / "tombstones.json")
    return SearchIndex(shards, ModelSpec.from_directory(model_directory))


def matches_filter(row, rules):
    comparisons = [(row.get(name), *rule) for name in ATTRIBUTE_TYPES for rule in rules.get(name, {}).items()]
    is_in_range = all(value is not None and OPERATORS[name](value, bound) for value, name, bound in comparisons)
    return is_in_range and row["label"] in rules.get("label", [row["label"]])


def score_by_brute_force(row, vectors, query, target):
    """Return `(score, (id, text, price))` for each hit that the item `row` can give."""
    if target == "text":
        candidates = zip(vectors["text_vectors"], row["captions"], strict=True)
    else:
        candidates = [(vectors["image_vector"], next(iter(row["captions"]), None))] if row["image"] else []
    return [(query @ vector, (row["id"], text, row.get("price"))) for vector, text in candidates]


@given(SEEDS, st.lists(st.tuples(TARGETS, st.integers(1, 70), FILTERS)), REMOVED_KEYS)
def test_search_is_exact_under_any_filter_and_removal(
    index, snapshot, tombstones_file, collection_rows, item_vectors, seed, requests, removed_keys
):
    queries = np.random.default_rng(seed).normal(size=(len(requests), 32)).astype(np.float32)
    options = [
        SearchOptions(target, k, parse_filter(rules, ATTRIBUTE_TYPES), distinct=False) for target, k, rules in requests
    ]
    with edit_tombstones(tombstones_file) as editor:
        editor.remove_keys(removed_keys, None, [snapshot.read_items(TOMBSTONE_COLUMNS)])
    try:
        results = search_queries(index, "text", EncoderOutput(queries), options)
    finally:
        with edit_tombstones(tombstones_file) as editor:
            editor.restore_keys(removed_keys, None)

    for query, (target, k, rules), hits in zip(queries, requests, results, strict=True):
        candidates = [
            candidate
            for row, vectors in zip(collection_rows, item_vectors, strict=True)
            if matches_filter(row, rules) and not {row["id"], row.get("group")} & set(removed_keys)
            for candidate in score_by_brute_force(row, vectors, query, target)
        ]
        expected_scores = sorted((score for score, _ in candidates), reverse=True)[:k]
        assert list_scores(hits) == pytest.approx(expected_scores, abs=1e-4)
        acceptable_hits = {fields for score, fields in candidates if score >= expected_scores[-1] - 1e-4}
        assert {(hit["id"], hit["text"], hit["attributes"]["price"]) for hit in hits} <= acceptable_hits
        assert len({(hit["id"], hit["text"]) for hit in hits}) == len(hits)


def test_item_embedding_is_the_image_or_else_the_first_caption(index, item_vectors):
    assert index.get_item_embedding("no caption")[1].vectors[0].tolist() == item_vectors[-2]["image_vector"]
    assert index.get_item_embedding("no image")[1].vectors[0].tolist() == item_vectors[-1]["text_vectors"][0]
    assert item_vectors[-1]["image_vector"] is None
    with pytest.raises(ItemNotFoundError):
        index.get_item_embedding("absent")


def test_index_without_captions_returns_no_text_hits(base_model, build_embeddings, tmp_path):
    dataset = prepare_rows(tmp_path, [{"image": draw_bar_image("red", "top", 0)}])
    index = open_index(tmp_path, build_embeddings(dataset), base_model)
    queries = EncoderOutput(np.ones((2, 32), np.float32))
    results = search_queries(index, "text", queries, [SearchOptions("image"), SearchOptions("text")])
    assert [len(hits) for hits in results] == [1, 0]


@given(SEEDS, TARGETS, st.integers(1, 9))
def test_distinct_pages_hold_the_best_hit_of_each_group_and_caption(index, seed, target, k):
    term = QueryTerm("vector", np.random.default_rng(seed).normal(size=32))
    pages = [search_terms(index, term, target=target, k=k, offset=offset) for offset in range(0, 3 * k, k)]
    expected_hits, selected_keys = [], set()
    for hit in search_terms(index, term, target=target, k=999, distinct=False):
        keys = {hit["group"], hit["text"].lower() if target == "text" else None} - {None}
        if not keys & selected_keys:
            expected_hits.append(hit)
            selected_keys |= keys
    actual_scores = [score for page in pages for score in list_scores(page)]
    assert actual_scores == pytest.approx(list_scores(expected_hits[: 3 * k]), abs=1e-4)


@pytest.mark.parametrize("shard_vectors", [1000, 70])
def test_pages_of_tied_hits_neither_repeat_nor_skip(tmp_path, base_model, build_embeddings, shard_vectors):
    rows = [{"id": str(seed), "image": draw_bar_image("red", "top", seed)} for seed in range(200)]
    tied_vectors = np.eye(32)[np.random.default_rng(0).integers(0, 3, len(rows))]
    embeddings = build_embeddings(prepare_rows(tmp_path, rows), tied_vectors)
    index = open_index(tmp_path, embeddings, base_model, shard_vectors=shard_vectors)
    term = QueryTerm("vector", [3, 2, 1, *[0] * 29])
    expected_ids = [hit["id"] for hit in search_terms(index, term, k=len(rows))]
    for page_size in (1, 7, 24):
        pages = (search_terms(index, term, k=page_size, offset=offset) for offset in range(0, len(rows), page_size))
        assert [hit["id"] for page in pages for hit in page] == expected_ids


def test_mix_is_the_weighted_sum_of_unit_vectors(index, item_vectors):
    first, second = (np.array(item_vectors[row]["image_vector"]) for row in (0, 9))
    mix_hits = search_terms(index, QueryTerm("vector", 1e300 * first, 2), QueryTerm("vector", second, -1))
    weighted_sum = 2 * first / np.linalg.norm(first) - second / np.linalg.norm(second)
    expected_hits = search_terms(index, QueryTerm("vector", weighted_sum))
    assert list_scores(mix_hits) == pytest.approx(list_scores(expected_hits), abs=1e-4)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([QueryTerm("item", "twin", 1), QueryTerm("item", "twin", -1)], "cancel"),
        ([QueryTerm("vector", [1])], "1 dimensions, expected 32"),
    ],
)
def test_search_rejects_terms_without_a_valid_direction(index, terms, message):
    with pytest.raises(UserError, match=message):
        search_terms(index, *terms)


def test_keywords_boost_their_match(index):
    term = QueryTerm("vector", np.ones(32))
    assert search_terms(index, term, keywords="TWIN", keyword_weight=50)[0]["id"] == "twin"
    assert search_terms(index, term, keywords="absent") == search_terms(index, term)


def test_keywords_are_not_parsed_as_a_query_language(index):
    assert [hit["id"] for hit in search_terms(index, keywords='twin" OR (')] == ["twin"]


def test_keywords_obey_filters(index):
    assert search_terms(index, keywords="twin", conditions=parse_filter({"label": "red"}, {})) == []


def test_keywords_rank_the_matching_captions_of_an_item_first(index):
    assert [hit["text"] for hit in search_terms(index, keywords="words", target="text")] == ["only words"]
    hits = search_terms(index, keywords="stripe", target="text", k=5)
    assert {hit["text"].split()[1] for hit in hits} == {"stripe"}
