import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crossray.methods.contrastive import compute_symmetric_info_nce
from helpers.loss_references import compute_mean


def compute_reference_info_nce(logits, positive, ignore):
    row_losses = []
    for row, positives, ignored in zip(logits.tolist(), positive.tolist(), ignore.tolist(), strict=True):
        denominator = sum(math.exp(logit) for logit, is_ignored in zip(row, ignored, strict=True) if not is_ignored)
        positive_logits = [logit for logit, is_positive in zip(row, positives, strict=True) if is_positive]
        losses = [-math.log(math.exp(logit) / denominator) for logit in positive_logits]
        row_losses.append(compute_mean(losses) if losses else 0)
    return compute_mean(row_losses)


@given(st.integers(0, 999), st.integers(1, 6), st.integers(1, 9))
def test_symmetric_info_nce_matches_reference(seed, image_count, text_count):
    torch.manual_seed(seed)
    logits, pair_types = torch.randn(image_count, text_count) * 5, torch.randint(4, (image_count, text_count))
    positive, ignore = pair_types == 0, pair_types == 1
    image_loss = compute_reference_info_nce(logits, positive, ignore)
    text_loss = compute_reference_info_nce(logits.T, positive.T, ignore.T)
    expected = (image_loss + text_loss) / 2
    assert compute_symmetric_info_nce(logits, positive, ignore).item() == pytest.approx(expected, abs=1e-5)


def test_ignored_pairs_get_no_gradient():
    logits, positive = torch.randn(3, 3, requires_grad=True), torch.eye(3, dtype=torch.bool)
    ignore = positive.roll(1, 1)
    compute_symmetric_info_nce(logits, positive, ignore).backward()
    assert torch.equal(logits.grad == 0, ignore)
