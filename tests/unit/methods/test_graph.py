import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from crossray.methods.graph import Graph
from helpers.loss_references import (
    IMAGE_COUNT,
    SEEDS,
    TEXT_COUNT,
    TOKEN_DIM,
    build_method,
    build_random_batch,
    compute_mean,
    get_unpadded_tokens,
    list_anchor_scores,
)

ATTENTION_SCALE, MARGIN = 9, 0.2


def compute_cosine(first, second):
    return float(first @ second / max(first.norm(), 1e-8) / max(second.norm(), 1e-8))


def apply_attention(query, nodes):
    return torch.tensor([ATTENTION_SCALE * compute_cosine(query, node) for node in nodes]).softmax(0) @ nodes


def apply_graph_convolution(layer, nodes):
    adjacency = (layer.query(nodes) @ layer.key(nodes).T / math.sqrt(TOKEN_DIM)).softmax(1)
    return (adjacency @ nodes @ layer.weight.weight.T).relu()


def compute_reference_score(reranker, regions, words):
    """Return the sum of the three consistency scores of one unpadded pair."""
    nodes = torch.cat([regions, words])
    joint_nodes = apply_graph_convolution(reranker.outer, apply_graph_convolution(reranker.inner, nodes) + nodes)

    def compute_token_consistency(token, network):
        decoupled = apply_attention(token, joint_nodes)
        return compute_cosine(decoupled + network(decoupled), token)

    local_score = compute_mean(compute_token_consistency(region, reranker.region_net) for region in regions)
    local_score += compute_mean(compute_token_consistency(word, reranker.word_net) for word in words)
    image, text = regions.mean(0), words.mean(0)
    attended_score = compute_cosine(image, apply_attention(text, regions))
    attended_score += compute_cosine(text, apply_attention(image, words))
    return local_score + attended_score + compute_cosine(image, text)


@settings(max_examples=10)
@given(SEEDS, st.sampled_from([2, 8]))
@torch.no_grad()
def test_graph_loss_matches_reference_on_unpadded_pairs(model, seed, candidate_count):
    batch = build_random_batch(seed)
    method = build_method(Graph, model, token_width=TOKEN_DIM, vector_weight=0, candidates=candidate_count)
    images = [get_unpadded_tokens(batch.pictures, row) for row in range(IMAGE_COUNT)]
    texts = [get_unpadded_tokens(batch.texts, row) for row in range(TEXT_COUNT)]
    scores = torch.tensor(
        [[compute_reference_score(model.reranker, regions, words) for words in texts] for regions in images]
    )

    def compute_hinge(anchor_scores, anchor_cosines):
        (positive_score, negative_scores), (_, negative_cosines) = anchor_scores, anchor_cosines
        candidates = sorted(zip(negative_cosines, negative_scores, strict=True), reverse=True)[:candidate_count]
        return max(0, MARGIN - positive_score + max((score for _, score in candidates), default=-math.inf))

    directions = zip(list_anchor_scores(scores, batch), list_anchor_scores(batch.cosines, batch), strict=True)
    expected = sum(compute_mean(map(compute_hinge, *direction)) for direction in directions)
    assert method(batch)["loss"].item() == pytest.approx(expected, abs=1e-4)
