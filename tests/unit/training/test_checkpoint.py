import json
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch import nn

from crossray.methods import METHODS
from crossray.training.checkpoint import TrainingProgress, TrainingState, get_stored_tensor_name
from helpers.stages import build_trainer, iterate_batches

FORMAT_1_NAMES_FILE = Path(__file__).parents[2] / "fixtures" / "format_1_names.json"


def test_loss_metric_selects_the_epoch_with_the_lowest_training_loss():
    progress = TrainingProgress()
    for recall, loss in [(50, 0), (40, 8), (30, 4), (60, 6)]:
        progress.epoch_loss = loss
        progress.end_epoch({"mean_recall": recall}, steps_per_epoch=2, metric="loss")
    assert progress.best_epoch == 2


@pytest.mark.parametrize("method", METHODS)
def test_checkpoint_files_use_the_tensor_names_of_format_1(base_model, training_loader, tmp_path, method):
    state = TrainingState(build_trainer(base_model, training_loader, method=method))
    state.trainer.run_step(next(iterate_batches(state.trainer, training_loader)))
    state.store_best_weights()
    state.write_files(tmp_path)
    weight_names = set(load_file(tmp_path / "weights.safetensors"))
    expected_names = json.loads(FORMAT_1_NAMES_FILE.read_text())["tensors"][method]
    assert sorted(name for name in weight_names if ".backbone." not in name) == expected_names
    assert any(name.startswith("model.picture.backbone.") for name in weight_names)
    assert set(load_file(tmp_path / "best.safetensors")) == {name for name in weight_names if name.startswith("model.")}
    assert {key.partition("/")[0] for key in load_file(tmp_path / "optimizer.safetensors")} <= weight_names


def test_attributes_of_a_user_defined_module_are_stored_without_translation():
    module = nn.ModuleDict({"image": nn.ModuleDict({"ema_weights": nn.Linear(1, 1)})})
    assert get_stored_tensor_name(module, "image.ema_weights.bias") == "image.ema_weights.bias"
