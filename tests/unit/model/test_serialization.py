"""Saving and loading a model: its directory layout, its cache keys and the checks at load time."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import crossray
from crossray.errors import UserError
from crossray.model.serialization import load_model, load_tower, save_model
from crossray.model.spec import ModelSpec


@pytest.fixture
def model_copy(base_model, tmp_path):
    return shutil.copytree(base_model, tmp_path / "model")


def replace_tensors(file, tensors):
    """Replace `file` by renaming a new one, because the tensors that were loaded from it may be memory-mapped."""
    save_file(tensors, file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)


def test_tower_directories_have_their_format_1_names(base_model):
    assert sorted(path.name for path in base_model.iterdir() if path.is_dir()) == ["picture", "text"]


def test_changing_the_top_layer_keeps_only_unaffected_cache_keys(base_model, tmp_path):
    model = load_model(base_model)
    with torch.no_grad():
        model.image.layers[3].mlp.fc1.bias += 1
    save_model(model, tmp_path)
    before, after = ModelSpec.from_directory(base_model), ModelSpec.from_directory(tmp_path)
    assert before.image.compute_cache_key("bf16", 3) == after.image.compute_cache_key("bf16", 3)
    assert before.text.compute_cache_key("bf16") == after.text.compute_cache_key("bf16")
    assert after.text.compute_cache_key("bf16") != after.text.compute_cache_key("fp32")
    assert before.image.compute_cache_key("bf16") != after.image.compute_cache_key("bf16")
    assert before.fingerprint != after.fingerprint


def test_modified_weights_fail_the_golden_vector_check(model_copy):
    weights_file = model_copy / "text" / "model.safetensors"
    replace_tensors(weights_file, {name: tensor.flip(0) for name, tensor in load_file(weights_file).items()})
    with pytest.raises(UserError, match="golden vectors"):
        crossray.load(str(model_copy)).encode_texts("blue")


def test_unexpected_head_weights_are_rejected_by_name(model_copy):
    replace_tensors(model_copy / "text" / "heads.safetensors", {"unknown.weight": torch.zeros(1)})
    with pytest.raises(UserError, match=r"heads\.safetensors does not match .* unknown\.weight"):
        load_tower(model_copy, "text")


def test_newer_format_is_rejected(model_copy):
    manifest_file = model_copy / "crossray.json"
    manifest_file.write_text(manifest_file.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(UserError, match=r"[Uu]pgrade"):
        crossray.load(str(model_copy))
