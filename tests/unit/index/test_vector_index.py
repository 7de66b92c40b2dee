"""Approximate search against exact search, on synthetic vectors with a gap between the modalities."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossray.index.tuning import build_ivf_pq_index
from crossray.index.vector_index import open_vector_index, write_vectors

VECTOR_COUNT, EMBEDDING_DIM, TOPIC_COUNT = 12_000, 64, 60


def generate_vectors(vector_count, modality, seed):
    """Return unit vectors that cluster by topic, and the topic of each. Text vectors are mostly noise."""
    shared_rng, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    topic_centers = shared_rng.normal(size=(TOPIC_COUNT, EMBEDDING_DIM))
    image_offset, text_offset = shared_rng.normal(size=(2, EMBEDDING_DIM))
    topics = rng.integers(TOPIC_COUNT, size=vector_count)
    content = topic_centers[topics] + 0.7 * rng.normal(size=(vector_count, EMBEDDING_DIM))
    if modality == "image":
        vectors = content + image_offset
    else:
        vectors = 0.1 * content + rng.normal(size=content.shape) + text_offset
    return (vectors / np.linalg.norm(vectors, axis=1)[:, None]).astype(np.float32), topics


IMAGE_VECTORS, TOPICS = generate_vectors(VECTOR_COUNT, "image", 0)
QUERIES = {"image": generate_vectors(200, "image", 1)[0], "text": generate_vectors(200, "text", 2)[0]}
MASKS = {
    "every-second": np.arange(VECTOR_COUNT) % 2 == 0,
    "every-fifteenth": np.arange(VECTOR_COUNT) % 15 == 0,
    "twenty-topics": TOPICS < 20,
    "one-topic": TOPICS == 0,
}


@pytest.fixture(scope="module")
def vector_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("shard") / "image.f32"
    write_vectors(file, [IMAGE_VECTORS])
    return file


@pytest.fixture(scope="module")
def tuning_results(vector_file):
    return build_ivf_pq_index(vector_file, EMBEDDING_DIM, "image", generate_vectors(600, "text", 3)[0], 0.95)


@pytest.fixture(scope="module")
def index(vector_file, tuning_results):
    """The FAISS index that the `tuning_results` fixture wrote."""
    return open_vector_index(vector_file, EMBEDDING_DIM)


def measure_recall(index, queries, tuning_result, mask=None):
    """Return the mean recall at 10 of `index` against exact search, among the vectors in `mask`."""
    vector_filter, recalls = None if mask is None else index.build_filter(mask), []
    for query in queries:
        expected_rows = np.argsort(-np.where(True if mask is None else mask, IMAGE_VECTORS @ query, -2))[:10]
        rows, _ = index.search(query, 10, vector_filter, tuning_result.search_parameters)
        recalls.append(np.isin(expected_rows, rows).mean())
    return np.mean(recalls)


@pytest.mark.parametrize("modality", ["image", "text"])
def test_new_queries_reach_the_stored_recall(index, tuning_results, modality):
    result = tuning_results[modality]
    assert result.nprobe < index.list_count
    assert 0.94 < measure_recall(index, QUERIES[modality], result) == pytest.approx(result.recall, abs=0.03)


def test_parameters_tuned_for_images_miss_the_target_for_texts(index, tuning_results):
    assert measure_recall(index, QUERIES["text"], tuning_results["image"]) < 0.9


@pytest.mark.parametrize("modality", ["image", "text"])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_filter_keeps_the_recall_even_if_it_excludes_all_near_vectors(index, tuning_results, modality, mask):
    assert measure_recall(index, QUERIES[modality], tuning_results[modality], mask) > 0.93


@given(st.integers(1, 1000), st.integers(0, TOPIC_COUNT), st.integers(0, 199))
def test_search_returns_k_exact_scores_whenever_k_vectors_match(index, tuning_results, k, topic_count, query_index):
    mask, query = topic_count > TOPICS, QUERIES["text"][query_index]
    rows, scores = index.search(query, k, index.build_filter(mask), tuning_results["text"].search_parameters)
    assert len(set(rows)) == len(rows) == min(k, mask.sum())
    assert mask[rows].all()
    np.testing.assert_allclose(scores, np.sort(IMAGE_VECTORS[rows] @ query)[::-1], atol=1e-6)
