import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crossray.methods.late import Late
from crossray.model import rerankers
from crossray.model.rerankers import LateInteractionReranker, TokenBatch
from helpers.loss_references import (
    IMAGE_COUNT,
    SEEDS,
    TEXT_COUNT,
    build_method,
    build_random_batch,
    compute_cross_entropy,
    compute_mean,
    get_unpadded_tokens,
)


def compute_reference_score(regions, words):
    products = [[float(region @ word) for word in words] for region in regions]
    rows_and_columns = [*products, *zip(*products, strict=True)]
    return compute_mean(math.log(1 + max(0, *values)) for values in rows_and_columns)


def compute_reference_info_nce(logits, positive, ignore):
    def compute_pair_loss(row, ignored, positive_column):
        other_logits = [logit for column, logit in enumerate(row) if column != positive_column and not ignored[column]]
        return compute_cross_entropy(row[positive_column], other_logits)

    return compute_mean(
        compute_mean(compute_pair_loss(row, ignored, column) for column in positives.nonzero())
        for row, positives, ignored in zip(logits, positive, ignore, strict=True)
    )


def test_late_interaction_score_matches_known_value():
    regions = TokenBatch(torch.tensor([[[1, -1], [0.5, 3], [-2, -1]]]), torch.ones(1, 3, dtype=torch.bool))
    words = TokenBatch(torch.eye(2)[None], torch.ones(1, 2, dtype=torch.bool))
    reranker = LateInteractionReranker(2)
    assert reranker(regions, words).item() == pytest.approx(0.831777, abs=1e-6)
    assert reranker.compute_active_fraction(regions, words).item() == pytest.approx(4 / 5)


@given(SEEDS, st.sampled_from([1, 50, 2**22]), st.booleans())
def test_late_loss_matches_reference_for_any_tile_size_and_padding(model, seed, scores_per_tile, follows_patent):
    batch, scale = build_random_batch(seed), 1 if follows_patent else 40
    images = [get_unpadded_tokens(batch.pictures, row) for row in range(IMAGE_COUNT)]
    texts = [get_unpadded_tokens(batch.texts, row) for row in range(TEXT_COUNT)]
    logits = [[scale * compute_reference_score(regions, words) for words in texts] for regions in images]
    image_loss = compute_reference_info_nce(logits, batch.positive, batch.ignore)
    text_loss = compute_reference_info_nce(zip(*logits, strict=True), batch.positive.T, batch.ignore.T)
    expected = image_loss if follows_patent else (image_loss + text_loss) / 2

    method = build_method(Late, model, normalise=not follows_patent, both_ways=not follows_patent, vector_weight=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rerankers, "_SCORES_PER_TILE", scores_per_tile)
        loss = method(batch)["loss"]
    assert loss.item() == pytest.approx(expected, abs=1e-5 * scale)
