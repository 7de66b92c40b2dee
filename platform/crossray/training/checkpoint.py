"""Saves and loads the state that a training run needs in order to resume, as safetensors and JSON.

A checkpoint omits the frozen weights, which are in the base model. It also omits the random state and the learning
rate, which are functions of the step index.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from crossray.methods.momentum import Momentum
from crossray.methods.mutual import GraphLayer, Mutual
from crossray.methods.weighted_sum import WeightedMethodSum
from crossray.modality import STORED_MODALITY_NAMES
from crossray.model.dual_encoder import DualEncoder
from crossray.serialization import RecordSerializer
from crossray.storage import (
    StoragePath,
    delete_directory,
    download_to_cache,
    find_latest_complete,
    read_manifest,
    stage_directory,
    write_directory,
    write_manifest,
)
from crossray.training.trainer import Trainer

CHECKPOINT_FORMAT_VERSION = 1
_WEIGHTS_FILE = "weights.safetensors"
_OPTIMIZER_FILE = "optimizer.safetensors"
_BEST_WEIGHTS_FILE = "best.safetensors"
_PROGRESS_FILE = "progress.json"
# A tensor is stored under its path of attribute names. These attributes have another name in format 1.
_STORED_ATTRIBUTE_NAMES: Mapping[tuple[type[nn.Module], str], str] = {
    (DualEncoder, "image"): STORED_MODALITY_NAMES["image"],
    (WeightedMethodSum, "methods"): "parts",
    (Momentum, "ema_weights"): "slow",
    (Momentum, "image_queue"): "picture_queue",
    (Mutual, "image_graph"): "picture_graph",
    (GraphLayer, "attribute_projection"): "attributes",
    (GraphLayer, "self_projection"): "own",
    (GraphLayer, "neighbor_projection"): "neighbours",
}


def get_stored_tensor_name(root_module: nn.Module, name: str) -> str:
    """Return the key under which a checkpoint stores the tensor `name` of the state dict of `root_module`."""
    owner: object = root_module
    stored_attributes = []
    for attribute in name.split("."):
        stored_attributes.append(_get_stored_attribute_name(owner, attribute))
        owner = getattr(owner, attribute, None)
    return ".".join(stored_attributes)


def _get_stored_attribute_name(owner: object, attribute: str) -> str:
    """Return the name that checkpoints use for `attribute` of `owner`, which differs only if it was renamed."""
    for (owner_class, renamed_attribute), stored_name in _STORED_ATTRIBUTE_NAMES.items():
        if attribute == renamed_attribute and isinstance(owner, owner_class):
            return stored_name
    return attribute


@dataclass
class TrainingProgress:
    """How far a run has come, and which of its epochs is the best.

    Attributes:
        step: The number of completed steps.
        validations: The validation report before the first step, followed by the report after each epoch.
        best_epoch: An index into `validations`, so 0 is the model before training.
        epoch_loss: The sum of the losses of the current epoch's completed steps.
    """

    step: int = 0
    validations: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    epoch_loss: float = 0.0

    def end_epoch(self, report: dict[str, Any], steps_per_epoch: int, metric: str) -> None:
        """Record the validation `report`, with the epoch's mean training loss, and update `best_epoch`.

        `metric` is "loss" to prefer the lowest training loss, or else the key of `report` to maximize. On a tie, the
        earlier epoch stays the best. The first call records the model before training, which has no training loss.
        """
        if self.validations:
            report = {**report, "training_loss": self.epoch_loss / steps_per_epoch}
            best_report = self.validations[self.best_epoch]
            if metric == "loss":
                is_best = report["training_loss"] < best_report.get("training_loss", math.inf)
            else:
                is_best = report[metric] > best_report[metric]
            if is_best:
                self.best_epoch = len(self.validations)
        self.validations.append(report)
        self.epoch_loss = 0.0

    @property
    def epochs_since_best(self) -> int:
        """The number of epochs that were completed after the best one."""
        return len(self.validations) - 1 - self.best_epoch


_PROGRESS_SERIALIZER = RecordSerializer(
    TrainingProgress, step="step", validations="validations", best_epoch="best_epoch", epoch_loss="epoch_loss"
)


class TrainingState:
    """The state of a run: the trainer's weights and optimizer, the progress, and the best epoch's weights."""

    def __init__(self, trainer: Trainer) -> None:
        """Start at step 0, and map the tensor names of `trainer` to the names that checkpoints use."""
        self.trainer = trainer
        self.progress = TrainingProgress()
        self.best_weights: dict[str, Tensor] = {}
        root_module = trainer.root_module
        self._stored_names = {name: get_stored_tensor_name(root_module, name) for name in root_module.state_dict()}
        self._names_by_stored_name = {stored_name: name for name, stored_name in self._stored_names.items()}

    def store_best_weights(self) -> None:
        """Copy the model's trainable weights to `best_weights`, in CPU memory."""
        self.best_weights = {
            name: parameter.detach().to("cpu", copy=True)
            for name, parameter in self.trainer.trainable_parameters.items()
            if name.startswith("model.")
        }

    def restore_best_weights(self) -> None:
        """Load `best_weights` into the model."""
        self.trainer.root_module.load_state_dict(self.best_weights, strict=False)

    def save_checkpoint(self, checkpoints_directory: StoragePath) -> None:
        """Write a checkpoint for the current step into `checkpoints_directory`, and delete the older ones.

        They are deleted only after the new one is complete, so a killed process or a full disk cannot lose both.
        """
        directory = checkpoints_directory / f"{self.progress.step:012}"
        with stage_directory(directory) as staging_directory, write_directory(staging_directory) as local_directory:
            self.write_files(local_directory)
        for older_directory in {*checkpoints_directory.glob("[0-9]*")} - {directory}:
            delete_directory(older_directory)

    def load_latest_checkpoint(self, checkpoints_directory: StoragePath) -> bool:
        """Load the latest complete checkpoint in `checkpoints_directory`, and return whether there was one."""
        directory = find_latest_complete(checkpoints_directory)
        if directory is None:
            return False
        self.read_files(download_to_cache(directory))
        return True

    def write_files(self, directory: Path) -> None:
        """Write the files of one checkpoint into the existing local `directory`."""
        trainer = self.trainer
        weights = {name: parameter.detach() for name, parameter in trainer.trainable_parameters.items()}
        self._write_weights(weights | trainer.method.state_dict(prefix="method."), directory / _WEIGHTS_FILE)
        optimizer_state = {
            f"{self._stored_names[name]}/{state_key}": value
            for name, parameter in trainer.trainable_parameters.items()
            for state_key, value in trainer.optimizer.state.get(parameter, {}).items()
        }
        save_file(optimizer_state, directory / _OPTIMIZER_FILE)
        self._write_weights(self.best_weights, directory / _BEST_WEIGHTS_FILE)
        progress = _PROGRESS_SERIALIZER.serialize(self.progress)
        write_manifest(directory / _PROGRESS_FILE, CHECKPOINT_FORMAT_VERSION, progress)

    def read_files(self, directory: Path) -> None:
        """Restore the state from the checkpoint in the local `directory`."""
        trainer = self.trainer
        progress = read_manifest(directory / _PROGRESS_FILE, CHECKPOINT_FORMAT_VERSION)
        self.progress = _PROGRESS_SERIALIZER.deserialize(progress)
        trainer.root_module.load_state_dict(self._read_weights(directory / _WEIGHTS_FILE), strict=False)
        # The tensors that are kept are copied, because the files are memory-mapped and the next save deletes them.
        best_weights = self._read_weights(directory / _BEST_WEIGHTS_FILE)
        self.best_weights = {name: value.clone() for name, value in best_weights.items()}
        for key, value in load_file(directory / _OPTIMIZER_FILE).items():
            stored_name, state_key = key.split("/")
            parameter = trainer.trainable_parameters[self._names_by_stored_name[stored_name]]
            trainer.optimizer.state[parameter][state_key] = value.to(trainer.device, copy=True)

    def _write_weights(self, weights: Mapping[str, Tensor], file: Path) -> None:
        """Write `weights` to a safetensors `file`, under the tensor names of the checkpoint format."""
        save_file({self._stored_names.get(name, name): value for name, value in weights.items()}, file)

    def _read_weights(self, file: Path) -> dict[str, Tensor]:
        """Return the tensors of a safetensors `file`, keyed by their names in the state dict."""
        return {self._names_by_stored_name.get(name, name): value for name, value in load_file(file).items()}
