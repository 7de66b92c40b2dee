"""The rerankers that `late` and `graph` train must score a pair in a search as they do in training."""

import pytest
import torch

from crossray.model.rerankers import GraphReranker, LateInteractionReranker, TokenBatch, score_candidates
from helpers.loss_references import IMAGE_COUNT, TOKEN_DIM, build_random_batch, get_unpadded_tokens


@pytest.mark.parametrize("reranker_class", [LateInteractionReranker, GraphReranker])
@torch.no_grad()
def test_pair_score_is_the_same_alone_and_in_a_padded_batch(reranker_class):
    batch, reranker, rows = build_random_batch(1), reranker_class(TOKEN_DIM), torch.arange(IMAGE_COUNT)
    images, texts = TokenBatch.from_tower_output(batch.pictures), TokenBatch.from_tower_output(batch.texts)
    for row, batched_score in enumerate(reranker.score_pairs(images, texts, rows, rows).tolist()):
        regions, words = get_unpadded_tokens(batch.pictures, row).numpy(), get_unpadded_tokens(batch.texts, row).numpy()
        expected = pytest.approx(batched_score, abs=1e-5)
        assert score_candidates(reranker, regions, [words], query_is_image=True) == expected
        assert score_candidates(reranker, words, [regions], query_is_image=False) == expected
