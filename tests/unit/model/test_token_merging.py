"""Token merging is exact for duplicate tokens, and is skipped for towers with an attention mask."""

from unittest import mock

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from crossray.modality import MODALITIES
from crossray.model import spec
from crossray.model.pretrained import import_pretrained_model
from crossray.model.serialization import load_model, load_tower
from crossray.model.token_merging import merge_tokens
from crossray.model.towers import transformer
from crossray.model.towers.batch import TowerInputs
from helpers import tiny_models

ROW_COUNT, DISTINCT_TOKEN_COUNT, HIDDEN_SIZE = 5, 5, 32


@pytest.fixture(autouse=True)
def allow_merging_short_sequences(monkeypatch):
    """The tiny towers have fewer tokens than the minimum that merging otherwise keeps."""
    monkeypatch.setattr(spec, "_MIN_MERGED_TOKENS", 1)


def import_tiny_tower(directory, family, modality):
    return import_pretrained_model(str(tiny_models.write_checkpoint(directory, family))).get_tower(modality)


def generate_inputs_with_duplicates(tower, seed=0):
    """Return cached states for `tower` with five distinct tokens in each row. The first and the last are unique."""
    generator, length = torch.Generator().manual_seed(seed), tower.spec.max_sequence_length
    token_indices = torch.randint(2, DISTINCT_TOKEN_COUNT, (ROW_COUNT, length), generator=generator)
    token_indices[:, 0], token_indices[:, -1] = 0, 1
    distinct_tokens = torch.randn(ROW_COUNT, DISTINCT_TOKEN_COUNT, HIDDEN_SIZE, generator=generator)
    hidden_states = distinct_tokens.take_along_dim(token_indices[..., None], 1)
    return TowerInputs(hidden_states, torch.full((ROW_COUNT,), length), is_cached=True)


def compute_gradients(tower, vectors):
    """Return the gradients of an arbitrary scalar function of `vectors` for the trainable parameters of `tower`."""
    trainable_parameters = [parameter for parameter in tower.parameters() if parameter.requires_grad]
    return torch.autograd.grad(vectors[:, 0].sum(), trainable_parameters)


@pytest.mark.parametrize("seed", range(5))
def test_merging_preserves_the_token_sum_and_the_protected_token_in_any_batch(seed):
    hidden_states = torch.randn(6, 40, 16, generator=torch.Generator().manual_seed(seed))
    protected_position = torch.arange(6) * 7
    means, log_sizes, _ = merge_tokens(hidden_states, 9, protected_position)
    torch.testing.assert_close((means * log_sizes.exp()[..., None]).sum(1), hidden_states.sum(1), atol=1e-4, rtol=0)
    torch.testing.assert_close(means[:, 0], hidden_states[torch.arange(6), protected_position])
    single_row = merge_tokens(hidden_states[2:3], 9, protected_position[2:3])
    torch.testing.assert_close((single_row.means, single_row.log_sizes), (means[2:3], log_sizes[2:3]))


def test_identical_tokens_leave_empty_clusters_with_zero_weight():
    means, log_sizes, _ = merge_tokens(torch.ones(1, 20, 8), 4, torch.tensor([19]))
    assert means.isfinite().all()
    assert sorted(log_sizes.exp().round()[0].tolist()) == [0, 0, 1, 19]


@pytest.mark.parametrize(("family", "modality"), [("siglip", "image"), ("siglip", "text"), ("clip", "image")])
@pytest.mark.parametrize("frozen_layer_count", [2, 3])
def test_merging_duplicates_changes_neither_embeddings_nor_gradients(family, modality, frozen_layer_count, tmp_path):
    tower = import_tiny_tower(tmp_path, family, modality)
    tower.freeze_layers(frozen_layer_count)
    inputs = generate_inputs_with_duplicates(tower, seed=frozen_layer_count)
    with mock.patch.object(transformer, "merge_tokens", wraps=merge_tokens) as merge_spy:
        expected_vectors = tower(inputs).vectors
        vectors = tower(inputs._replace(token_fraction=6 / tower.spec.max_sequence_length)).vectors
    assert [call.args[1] for call in merge_spy.call_args_list] == [6]  # the cluster count of the only call
    torch.testing.assert_close(vectors, expected_vectors, atol=1e-4, rtol=1e-3)
    gradients, expected_gradients = compute_gradients(tower, vectors), compute_gradients(tower, expected_vectors)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("modality", MODALITIES)
def test_merging_duplicates_keeps_reranker_tokens_at_their_positions(base_model, modality):
    model = load_model(base_model)
    model.add_reranker("late", token_dim=8, grid_size=2, normalize=True)
    tower = model.get_tower(modality)
    tower.freeze_layers(2)
    last_layer_lengths = []
    tower.layers[-1].mlp.fc2.register_forward_hook(lambda _, __, output: last_layer_lengths.append(output.shape[1]))
    inputs, length = generate_inputs_with_duplicates(tower), tower.spec.max_sequence_length
    torch.testing.assert_close(tower(inputs._replace(token_fraction=6 / length)), tower(inputs), atol=1e-4, rtol=1e-3)
    assert last_layer_lengths == [6, length]


@pytest.mark.parametrize("modality", MODALITIES)
def test_merging_in_bf16_matches_fp32_without_merging(base_model, modality):
    tower = load_tower(base_model, modality)
    tower.freeze_layers(2)
    inputs = generate_inputs_with_duplicates(tower)
    with torch.autocast("cpu", torch.bfloat16):
        vectors = tower(inputs._replace(values=inputs.values.bfloat16(), token_fraction=0.5)).vectors
    expected_vectors = tower(inputs).vectors
    assert (vectors * expected_vectors).sum(1).min() > 0.999
    gradient = parameters_to_vector(compute_gradients(tower, vectors))
    expected_gradient = parameters_to_vector(compute_gradients(tower, expected_vectors))
    assert torch.cosine_similarity(gradient, expected_gradient, dim=0) > 0.99


@pytest.mark.parametrize(("family", "modality"), [("clip", "text"), ("siglip2", "image")])
def test_tower_with_attention_mask_does_not_merge(family, modality, tmp_path):
    tower = import_tiny_tower(tmp_path, family, modality)
    inputs = TowerInputs(torch.randn(2, 12, HIDDEN_SIZE), torch.tensor([12, 7]), is_cached=True)
    assert torch.equal(tower(inputs._replace(token_fraction=0.25)).vectors, tower(inputs).vectors)
