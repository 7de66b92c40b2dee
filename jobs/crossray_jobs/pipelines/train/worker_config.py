"""The configuration that the driver passes to the workers of a training run."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from crossray.model.spec import Precision
from crossray.storage import StoragePath
from crossray.training.batch_sampler import GlobalBatchSampler
from crossray.training.data_loading import SplitLoader
from crossray_jobs.settings import ResourceSettings


@dataclass(frozen=True)
class WorkerConfig:
    """Everything that the training workers and their data loaders need, independent of the number of workers."""

    run_directory: StoragePath
    base_model: StoragePath
    batch_sampler: GlobalBatchSampler
    method_options: dict[str, Any]  # not the method's settings class, whose import would load torch in every loader
    training_loader: SplitLoader
    validation_loader: SplitLoader
    training_image_hashes: np.ndarray
    precision: Precision
    resources: ResourceSettings
    compile: bool

    @property
    def checkpoint_directory(self) -> StoragePath:
        """The directory of Crossray's checkpoints.

        Ray Train's checkpoints are not used: it overwrites their list in place, so a kill or a full disk loses the run.
        """
        return self.run_directory / "checkpoints"

    @property
    def first_step_file(self) -> StoragePath:
        """The file in which rank 0 tells the data loaders at which step the run starts or resumes."""
        return self.run_directory / "first_step"


def get_trained_model_path(run_directory: StoragePath) -> StoragePath:
    """Return the directory in which a run saves its best model."""
    return run_directory / "model"
