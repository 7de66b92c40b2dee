"""The training loop, with validation after each epoch, checkpoints and early stopping."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from crossray.errors import UserError
from crossray.training.checkpoint import TrainingState
from crossray.training.data_loading import SplitLoader
from crossray.training.distributed import all_reduce_max
from crossray.training.trainer import LocalBatch
from crossray.training.validation import validate_model


def run_training_loop(
    state: TrainingState,
    batches: Iterator[LocalBatch],
    validation_loader: SplitLoader,
    log_event: Callable[[int, dict[str, Any]], None],
    save_checkpoint: Callable[[], None],
    checkpoint_seconds: float,
) -> None:
    """Train until the last epoch or an early stop, and then load the best epoch's weights into the model.

    The model is validated before the first step and after each epoch. Every rank must call this function.

    Args:
        state: The trainer and its progress, either new or loaded from a checkpoint.
        batches: This rank's batches in order, starting at `state.progress.step`.
        validation_loader: The validation sample.
        log_event: Receives the number of completed steps and the metrics of each step or validation.
        save_checkpoint: Called on every rank after each validation, and after a step when a checkpoint is due.
        checkpoint_seconds: The interval between checkpoints within an epoch.

    Raises:
        UserError: If the gradient norm becomes infinite or NaN.
    """
    trainer, progress = state.trainer, state.progress
    batch_sampler, settings = trainer.batch_sampler, trainer.batch_sampler.settings
    last_checkpoint_time = time.monotonic()

    def save_and_reset_timer() -> None:
        """Save a checkpoint, and restart the interval until the next one."""
        nonlocal last_checkpoint_time
        save_checkpoint()
        last_checkpoint_time = time.monotonic()

    def is_checkpoint_due() -> bool:
        """Return whether `checkpoint_seconds` have passed on any rank since the last checkpoint."""
        # The ranks' clocks differ, and all ranks must save at the same step.
        is_due_locally = time.monotonic() - last_checkpoint_time >= checkpoint_seconds
        return bool(all_reduce_max(int(is_due_locally), trainer.device))

    def validate_and_save() -> None:
        """Validate the model, keep its weights if this epoch is the best, log the metrics and save a checkpoint."""
        report = validate_model(trainer, validation_loader)
        progress.end_epoch(report, batch_sampler.steps_per_epoch, settings.keep)
        if progress.epochs_since_best == 0:
            state.store_best_weights()
        log_event(progress.step, {"epoch": len(progress.validations) - 1, "validation": progress.validations[-1]})
        save_and_reset_timer()

    if not progress.validations:
        validate_and_save()
    while progress.step < batch_sampler.step_count and progress.epochs_since_best < settings.patience:
        start_time = time.monotonic()
        batch = next(batches)
        assert batch.indices.step == progress.step, f"expected step {progress.step}, got {batch.indices.step}"
        metrics = trainer.run_step(batch)
        if not math.isfinite(metrics["gradient_norm"]):
            raise UserError(
                f"Training diverged at step {progress.step}: the gradient norm is {metrics['gradient_norm']}. "
                f"Lower training.learning_rate, which is {settings.peak_learning_rate:g}."
            )
        progress.step += 1
        progress.epoch_loss += metrics["loss"]
        seconds = time.monotonic() - start_time
        images_per_second = len(batch.indices.images) / seconds
        log_event(progress.step, {**metrics, "seconds": seconds, "pictures_per_second": images_per_second})
        if progress.step % batch_sampler.steps_per_epoch == 0:
            validate_and_save()
        elif is_checkpoint_due():
            save_and_reset_timer()
    state.restore_best_weights()
