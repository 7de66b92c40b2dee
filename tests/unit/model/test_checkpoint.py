"""Importing a transformers checkpoint rejects components that are inconsistent with each other."""

import json

import pytest
import transformers

import crossray
from crossray.errors import UserError
from crossray.model.pretrained import import_pretrained_model
from helpers import tiny_models


def update_json(file, section=None, **values):
    """Set `values` in the JSON `file`, at the top level or in the object `section`."""
    content = json.loads(file.read_text())
    (content[section] if section else content).update(values)
    file.write_text(json.dumps(content))


def delete_tokenizer(directory):
    for file in directory.glob("tokenizer*"):
        file.unlink()


def extend_vocabulary(directory):
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {f"word{index}": len(tiny_models.VOCABULARY) + index for index in range(9)}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))


def reduce_position_count(directory):
    update_json(directory / "config.json", "text_config", max_position_embeddings=9)


def reduce_layer_count(directory):
    update_json(directory / "config.json", "vision_config", num_hidden_layers=2)


def reduce_crop_size(directory):
    update_json(directory / "preprocessor_config.json", crop_size=24)


def replace_weights_with_lfs_pointer(directory):
    (directory / "model.safetensors").unlink()
    (directory / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "expected_message"),
    [
        (delete_tokenizer, r"no tokenizer files .*vocab\.json"),
        (extend_vocabulary, "tokenizer files .* more than vocab_size"),
        (reduce_position_count, r"config\.json.*\[9, 32\]"),
        (reduce_layer_count, "fewer layers"),
        (reduce_crop_size, r"preprocessor_config\.json.*24 x 24"),
        (replace_weights_with_lfs_pointer, r"LFS pointers instead of pytorch_model\.bin"),
    ],
)
def test_inconsistent_checkpoint_is_rejected_with_the_file_name(tmp_path, corrupt_checkpoint, expected_message):
    corrupt_checkpoint(tiny_models.write_checkpoint(tmp_path, "clip"))
    with pytest.raises(UserError, match=expected_message):
        crossray.load(str(tmp_path))


def test_chinese_clip_is_limited_to_its_training_context_length(tmp_path):
    config = transformers.AutoConfig.from_pretrained(tiny_models.write_checkpoint(tmp_path, "chinese_clip"))
    config.text_config.max_position_embeddings = 512
    transformers.ChineseCLIPModel(config).save_pretrained(tmp_path)
    assert import_pretrained_model(str(tmp_path)).text.spec.max_sequence_length == 52
