import pytest
import torch

from crossray.methods import METHODS
from helpers.distributed_training import compute_gradients_on_ranks
from helpers.stages import build_split_loader, build_trainer, compute_first_gradients

TINY_TOWER_LAYER_COUNT = 4
# An odd batch size gives one rank a padding row, and with chunk_size=1 some micro-batches have no image or no text.
DISTRIBUTED_CASES = [
    {"batch_size": 16},
    {"batch_size": 13, "trained_blocks": "all"},
    {"batch_size": 13, "chunk_size": 3},
    {"batch_size": 64, "chunk_size": 1, "captions_per_picture": 1},
    {"batch_size": 13, "chunk_size": 4, "token_share": 0.5, "method": "momentum"},
    {"batch_size": 13, "token_share": 0.5, "method": "late"},
    *({"batch_size": 13, "method": method} for method in METHODS if method != "contrastive"),
    {"batch_size": 13, "chunk_size": 4, "method": {"graph": 1, "momentum": 0.5, "mutual": 0.5}},
]


def assert_gradients_match(actual, expected):
    """Compare two results of `compute_first_gradients`, and check that the gradients are not all close to zero."""
    assert sum(gradient.abs().sum() for gradient in expected.values()) > expected["loss"] + 1
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_loss_and_gradients_on_two_ranks_match_one_process(base_model, training_loader, tmp_path):
    results_by_rank = compute_gradients_on_ranks(2, tmp_path, base_model, training_loader, DISTRIBUTED_CASES)
    for case, *rank_results in zip(DISTRIBUTED_CASES, *results_by_rank, strict=True):
        expected = compute_first_gradients(base_model, training_loader, **{**case, "chunk_size": None})
        for actual in rank_results:
            assert_gradients_match(actual, expected)


@pytest.mark.parametrize("trained_blocks", [2, "all"])
@pytest.mark.parametrize("chunk_size", [1, 5])
def test_gradient_caching_matches_full_batch_gradients(base_model, training_loader, trained_blocks, chunk_size):
    actual = compute_first_gradients(base_model, training_loader, trained_blocks=trained_blocks, chunk_size=chunk_size)
    assert_gradients_match(actual, compute_first_gradients(base_model, training_loader, trained_blocks=trained_blocks))


@pytest.mark.parametrize("trained_blocks", [0, 1, 3])
def test_cached_frozen_layers_give_the_same_gradients(base_model, dataset, training_loader, trained_blocks):
    frozen_layer_count = TINY_TOWER_LAYER_COUNT - trained_blocks
    cached_loader = build_split_loader(base_model, dataset.select_training_items(), frozen_layer_count)
    actual = compute_first_gradients(base_model, cached_loader, trained_blocks=trained_blocks)
    assert_gradients_match(actual, compute_first_gradients(base_model, training_loader, trained_blocks=trained_blocks))


def test_token_merging_changes_the_gradient_direction_only_slightly(base_model, training_loader):
    def compute_flat_gradient(token_fraction):
        gradients = compute_first_gradients(base_model, training_loader, token_share=token_fraction)
        return torch.cat([gradient.flatten() for name, gradient in gradients.items() if name != "loss"])

    assert 0.9 < torch.cosine_similarity(compute_flat_gradient(1), compute_flat_gradient(0.75), dim=0) < 1 - 1e-6


def test_only_the_top_blocks_and_heads_are_trainable(base_model, training_loader):
    names = build_trainer(base_model, training_loader, trained_blocks=1).trainable_parameters
    assert any("layers.3" in name for name in names)
    assert not any("embeddings" in name or "layers.2" in name for name in names)
