import pytest
import torch

from crossray.errors import UserError
from crossray.methods import METHODS
from crossray.training import loop
from crossray.training.checkpoint import TrainingState
from crossray.training.loop import run_training_loop
from helpers.stages import build_trainer, iterate_batches


def train_and_collect_losses(state, training_loader, validation_loader, save_checkpoint=lambda: None):
    """Run the training loop with a checkpoint after every step, and return the loss of each step."""
    losses = {}

    def log_event(step, event):
        losses.setdefault(step, event.get("loss"))

    batches = iterate_batches(state.trainer, training_loader, state.progress.step)
    run_training_loop(state, batches, validation_loader, log_event, save_checkpoint, checkpoint_seconds=0)
    return losses


@pytest.mark.parametrize("method", METHODS)
def test_resumed_run_equals_uninterrupted_run(base_model, training_loader, validation_loader, tmp_path, method):
    settings = {"epochs": 2, "batch_size": 32, "patience": 2, "method": method}
    uninterrupted, resumed = (TrainingState(build_trainer(base_model, training_loader, **settings)) for _ in range(2))

    def save_at_step_4():
        if uninterrupted.progress.step == 4:
            uninterrupted.write_files(tmp_path)

    expected_losses = train_and_collect_losses(uninterrupted, training_loader, validation_loader, save_at_step_4)
    resumed.read_files(tmp_path)
    resumed_losses = train_and_collect_losses(resumed, training_loader, validation_loader)
    assert resumed_losses == {step: expected_losses[step] for step in range(5, 13)}
    assert resumed.progress == uninterrupted.progress
    expected_weights = uninterrupted.trainer.root_module.state_dict()
    torch.testing.assert_close(resumed.trainer.root_module.state_dict(), expected_weights, atol=0, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_training_raises_validation_recall(base_model, training_loader, validation_loader, method):
    trainer = build_trainer(base_model, training_loader, epochs=10, patience=10, learning_rate=3e-3, method=method)
    state = TrainingState(trainer)
    train_and_collect_losses(state, training_loader, validation_loader)
    recalls = [report["mean_recall"] for report in state.progress.validations]
    assert max(recalls) > max(80, recalls[0] + 40)


@pytest.mark.parametrize(("recalls", "best_epoch"), [([10, 30, 20], 1), ([10, 10], 0)])
def test_early_stopping_restores_the_best_weights(base_model, training_loader, monkeypatch, recalls, best_epoch):
    state = TrainingState(build_trainer(base_model, training_loader, epochs=9, batch_size=96))
    weights_by_epoch = []

    def report_next_recall(trainer, _):
        weights_by_epoch.append({name: value.clone() for name, value in trainer.model.state_dict().items()})
        return {"mean_recall": recalls[len(weights_by_epoch) - 1]}

    monkeypatch.setattr(loop, "validate_model", report_next_recall)
    train_and_collect_losses(state, training_loader, None)
    assert state.progress.step == 2 * (len(recalls) - 1)
    torch.testing.assert_close(state.trainer.model.state_dict(), weights_by_epoch[best_epoch], atol=0, rtol=0)


def test_divergence_error_names_the_learning_rate(base_model, training_loader, validation_loader):
    state = TrainingState(build_trainer(base_model, training_loader, learning_rate=1e30))
    with pytest.raises(UserError, match="learning_rate"):
        train_and_collect_losses(state, training_loader, validation_loader)
