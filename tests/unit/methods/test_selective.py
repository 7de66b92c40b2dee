from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crossray.methods.selective import Selective
from crossray.model.towers.batch import TowerOutput
from helpers.loss_references import SEEDS, build_method, build_random_batch, compute_mean, list_anchor_scores


def test_selective_loss_matches_known_value(model):
    scores = torch.tensor([[0.5, 0.495, 0.1], [0.3, 0.6, 0.55], [0.7, 0.2, 0.4]])
    batch = replace(
        build_random_batch(0, 3, 3),
        pictures=TowerOutput(scores),
        texts=TowerOutput(torch.eye(3)),
        positive=torch.eye(3, dtype=torch.bool),
        ignore=torch.zeros(3, 3, dtype=torch.bool),
    )
    metrics = build_method(Selective, model)(batch)
    assert metrics["loss"].item() == pytest.approx(0.265417, abs=1e-6)
    assert metrics["all_negatives_share"].item() == pytest.approx(1 / 6)


@given(SEEDS, st.sampled_from(["selective", "hardest", "all"]), st.integers(1, 5))
def test_selective_loss_matches_reference(model, seed, mining, image_count):
    margin, gap = 0.2, 0.1

    def compute_anchor_loss(positive_score, negative_scores):
        hinges = [max(0, margin + score - positive_score) for score in negative_scores]
        if not hinges:
            return 0
        is_within_gap = abs(positive_score - max(negative_scores)) < gap
        uses_all_negatives = mining == "all" or (mining == "selective" and is_within_gap)
        return compute_mean(hinges) if uses_all_negatives else max(hinges)

    batch = build_random_batch(seed, image_count)
    expected = compute_mean(
        compute_mean(compute_anchor_loss(*anchor) for anchor in direction)
        for direction in list_anchor_scores(batch.cosines, batch)
    )
    method = build_method(Selective, model, mining=mining, gap=gap)
    assert method(batch)["loss"].item() == pytest.approx(expected, abs=1e-5)
