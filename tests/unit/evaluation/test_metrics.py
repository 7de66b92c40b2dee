from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from crossray.data.pairs import PairIndex
from crossray.evaluation import metrics
from crossray.evaluation.metrics import RECALL_CUTOFFS, compute_expected_hits, compute_retrieval_metrics


def generate_test_set(seed, item_count):
    """Return labeled pairs with one to three captions per image, random image vectors, and noisy text vectors."""
    generator = np.random.default_rng(seed)
    item_indices = np.repeat(np.arange(item_count), generator.integers(1, 4, item_count))
    pairs = PairIndex(
        image_indices=np.arange(item_count),
        group_ids=np.full(item_count, -1),
        label_ids=generator.integers(0, 3, item_count),
        text_indices=np.arange(len(item_indices)),
        item_indices=item_indices,
    )
    image_vectors = generator.normal(size=(item_count, 4)).astype(np.float32)
    text_vectors = (image_vectors[item_indices] + generator.normal(size=(len(item_indices), 4))).astype(np.float32)
    return pairs, image_vectors, text_vectors


def create_unlabeled_pairs(image_indices, group_ids=None):
    """Return pairs in which item i has the image `image_indices[i]` and one unique caption."""
    indices, no_ids = np.arange(len(image_indices)), np.full(len(image_indices), -1)
    return PairIndex(image_indices, no_ids if group_ids is None else np.array(group_ids), no_ids, indices, indices)


@given(seed=st.integers(0, 999), item_count=st.integers(1, 30), scores_per_batch=st.sampled_from([1, 50, 2**23]))
def test_metrics_match_reference_for_any_batch_size(seed, item_count, scores_per_batch):
    pairs, image_vectors, text_vectors = generate_test_set(seed, item_count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "_MAX_SCORES_PER_BATCH", scores_per_batch)
        patch.setattr(metrics, "_MIN_QUERIES_PER_BATCH", 1)
        report = compute_retrieval_metrics(pairs, image_vectors, text_vectors).to_report()
    scores = image_vectors @ text_vectors.T
    is_match = np.arange(item_count)[:, None] == pairs.item_indices
    is_relevant = pairs.label_ids[:, None] == pairs.label_ids[pairs.item_indices]
    recalls, precisions = [], []
    for direction, orient in (("image_to_text", np.asarray), ("text_to_image", np.transpose)):
        ranked_matches = np.take_along_axis(orient(is_match), np.argsort(-orient(scores), axis=1), axis=1)
        expected_recalls = {f"r{k}": 100 * ranked_matches[:, :k].any(1).mean() for k in (1, 5, 10)}
        assert report[direction] == pytest.approx(expected_recalls)
        recalls += expected_recalls.values()
        precisions.append(
            average_precision_score(orient(is_relevant), orient(scores), average="samples") if item_count > 1 else 1
        )
    assert report["mean_recall"] == pytest.approx(np.mean(recalls))
    assert report["map"] == pytest.approx(100 * np.mean(precisions))


@pytest.mark.parametrize(
    ("higher_count", "tied_count", "tied_match_count"), [(0, 1, 1), (0, 4, 1), (3, 5, 2), (8, 6, 3), (12, 2, 1)]
)
def test_expected_hits_equal_the_mean_over_all_tie_orders(higher_count, tied_count, tied_match_count):
    tie_orders = permutations([True] * tied_match_count + [False] * (tied_count - tied_match_count))
    first_match_ranks = np.array([higher_count + order.index(True) for order in tie_orders])
    [hits] = compute_expected_hits(np.array([higher_count]), np.array([tied_count]), np.array([tied_match_count]))
    assert hits == pytest.approx([np.mean(first_match_ranks < k) for k in RECALL_CUTOFFS])


def test_collapsed_model_scores_chance_and_unlabeled_data_has_no_map():
    vectors = np.ones((100, 1), np.float32)
    report = compute_retrieval_metrics(create_unlabeled_pairs(np.arange(100)), vectors, vectors).to_report()
    assert report["text_to_image"] == pytest.approx({"r1": 1, "r5": 5, "r10": 10})
    assert "map" not in report


@pytest.mark.parametrize(("group_ids", "expected_recall"), [([-1, -1], 0), ([0, 0], 100)])
def test_another_image_is_a_hit_only_if_it_is_in_the_same_group(group_ids, expected_recall):
    pairs, vectors = create_unlabeled_pairs(np.arange(2), group_ids), np.eye(2, dtype=np.float32)
    report = compute_retrieval_metrics(pairs, vectors, vectors[[1, 0]]).to_report()
    assert report["text_to_image"]["r1"] == expected_recall


def test_items_that_share_an_image_count_as_one():
    image_indices, vectors = np.repeat(np.arange(50), 5), np.eye(50, dtype=np.float32)
    report = compute_retrieval_metrics(
        create_unlabeled_pairs(image_indices), vectors, vectors[image_indices]
    ).to_report()
    assert report["mean_recall"] == 100
