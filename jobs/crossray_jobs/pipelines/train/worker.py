"""The function that each Ray Train worker runs. Rank 0 sends events to the driver, and never waits for MLflow.

An event is a pair of a step and a dict. The dict holds metrics, or one of the keys `leader`, `resumed` and `error`.
"""

import logging
from contextlib import closing
from typing import Any

import numpy as np
import ray
import ray.train
import ray.train.torch
import torch
from ray.train.collective import barrier
from ray.util.queue import Queue

from crossray.errors import CrossrayError, JobError, describe_full_disk
from crossray.modality import MODALITIES
from crossray.model.serialization import load_model, save_model
from crossray.storage import (
    AccessDeniedError,
    StorageError,
    is_complete,
    stage_directory,
    write_atomically,
    write_directory,
)
from crossray.training.checkpoint import TrainingState
from crossray.training.data_loading import prefetch_batches
from crossray.training.distributed import get_rank
from crossray.training.loop import run_training_loop
from crossray.training.trainer import Trainer
from crossray.training.validation import tune_reranker_weight
from crossray_cluster.devices import get_assigned_device
from crossray_cluster.ray_compat import get_system_memory_bytes
from crossray_jobs.pipelines.train.data_config import iterate_rank_batches
from crossray_jobs.pipelines.train.worker_config import WorkerConfig, get_trained_model_path


def train_on_worker(config_reference: ray.ObjectRef[Any], events: Queue, thread_count: int, log_level: str) -> None:
    """Train from the latest checkpoint of the `WorkerConfig` in `config_reference`, and save the best model.

    An error that a retry cannot fix is sent to the driver through `events`. Any other error is raised.
    """
    logging.getLogger("ray.data").setLevel(log_level)
    config: WorkerConfig = ray.get(config_reference)
    event_actor: Any = events.actor
    is_leader = get_rank() == 0
    if is_leader:  # this blocks, so that it raises if the driver has already cancelled the run
        events.put((0, {"leader": ray.get_runtime_context().current_actor}))

    def send_event(step: int, event: dict[str, Any]) -> None:
        if is_leader:
            event_actor.put.remote((step, event))  # unlike `events.put`, this does not block

    state = TrainingState(_build_trainer(config, thread_count))
    if state.load_latest_checkpoint(config.checkpoint_directory):
        send_event(state.progress.step, {"resumed": True})
    if is_leader:
        write_atomically(config.first_step_file, str(state.progress.step).encode())

    def save_checkpoint() -> None:
        if is_leader:
            state.save_checkpoint(config.checkpoint_directory)
        barrier()

    try:
        with closing(prefetch_batches(state.trainer, config.training_loader, iterate_rank_batches())) as batches:
            checkpoint_seconds = config.resources.checkpoint_seconds
            run_training_loop(state, batches, config.validation_loader, send_event, save_checkpoint, checkpoint_seconds)
        if is_leader:
            _save_best_model(state, config, events)
    except Exception as error:
        if full_disk_message := describe_full_disk(error):
            events.put((state.progress.step, {"error": JobError(full_disk_message)}))
        elif isinstance(error, CrossrayError) and not _is_storage_outage(error):
            events.put((state.progress.step, {"error": error}))
        else:
            raise


def _is_storage_outage(error: Exception) -> bool:
    """Return whether `error` is an S3 failure that a retry may fix, unlike denied access."""
    return isinstance(error, StorageError) and not isinstance(error, AccessDeniedError)


def _save_best_model(state: TrainingState, config: WorkerConfig, events: Queue) -> None:
    """Tune the reranker's weight, send the best epoch's metrics as the event `best`, and save the model."""
    model, progress = state.trainer.model, state.progress
    if not progress.best_epoch:
        model.remove_reranker()  # it has its random initial weights again
    if model.reranker:
        metrics = tune_reranker_weight(state.trainer, config.validation_loader)
    else:
        metrics = progress.validations[progress.best_epoch]
    events.put((progress.step, {"best": {"epoch": progress.best_epoch, **metrics}}))
    torch.compiler.set_stance("force_eager")  # the golden vectors are computed on the CPU
    model.cpu()
    model.training_image_hashes = np.union1d(model.training_image_hashes, config.training_image_hashes)
    model_path = get_trained_model_path(config.run_directory)
    if not is_complete(model_path):
        with stage_directory(model_path) as staging_directory, write_directory(staging_directory) as local_directory:
            save_model(model, local_directory)


def _build_trainer(config: WorkerConfig, thread_count: int) -> Trainer:
    """Return a `Trainer` for the base model of `config` on this worker's device, with `thread_count` threads."""
    get_assigned_device()  # raises if torch cannot use the assigned GPU
    torch.set_num_threads(thread_count)
    model = load_model(config.base_model)
    if config.compile:
        for modality in MODALITIES:
            model.get_tower(modality).compile_layers(required=bool(config.resources.compile))
    cpu_memory_bytes = get_system_memory_bytes() // ray.train.get_context().get_local_world_size()
    return Trainer(
        model,
        config.method_options,
        config.batch_sampler,
        ray.train.torch.get_device(),
        config.precision,
        config.resources.chunk_size,
        cpu_memory_bytes,
    )
