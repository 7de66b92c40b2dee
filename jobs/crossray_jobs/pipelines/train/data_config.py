"""Ray Data's role in training: for each rank, an ordered stream of its local batch of every step.

Ray's default split assigns rows to ranks in order of arrival. Assigning them with the batch sampler instead lets a
global batch hold each caption once across all ranks, and lets a run resume at the exact step with any worker count.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
import ray.data
import ray.train

from crossray.environment import configure_process
from crossray.training.data_loading import RawBatch
from crossray_cluster.ray_data import LOADER_CPUS, get_cached_object, pack_rows, unpack_rows

DATASET_NAME = "steps"
_PREFETCH_BYTES_PER_LOADER = 2**28


@dataclass(frozen=True)
class _RankLoader:
    """The Ray Data function that reads one rank's local batches."""

    config_reference: ray.ObjectRef[Any]  # to the WorkerConfig
    first_step: int
    rank: int
    world_size: int

    def load_batches(self, steps: pa.Table) -> Iterator[pa.Table]:
        """Yield a one-row table with the inputs of each step in the column `id`, skipping those before `first_step`."""
        config = get_cached_object(self.config_reference)
        for step in steps["id"].to_pylist():
            if step >= self.first_step:
                indices = config.batch_sampler.sample_batch(step)
                _, images, texts = config.training_loader.read_batch(indices, self.rank, self.world_size)
                yield pa.table({"step": [step], "images": pack_rows(images), "texts": pack_rows(texts)})


class PerRankDataConfig(ray.train.DataConfig):
    """Gives each rank its own pipeline over the step indices, with `loaders_per_rank` tasks in `runtime_env`."""

    def __init__(
        self, config_reference: ray.ObjectRef[Any], loaders_per_rank: int, runtime_env: dict[str, Any] | None
    ) -> None:
        super().__init__()
        self._config_reference = config_reference
        self._loaders_per_rank = loaders_per_rank
        self._runtime_env = runtime_env

    def configure(
        self, datasets: dict[str, ray.data.Dataset], world_size: int, *args: Any, **kwargs: Any
    ) -> list[dict[str, ray.data.DataIterator]]:
        """Return each rank's iterator. Ray Train calls this in its own actor, once every rank has asked for data."""
        if self._runtime_env:  # that actor takes no runtime_env, and needs S3's endpoint to read `first_step_file`
            os.environ.update(self._runtime_env["env_vars"])
            configure_process()
        first_step = int(ray.get(self._config_reference).first_step_file.read_bytes())
        prefetch_bytes = self._loaders_per_rank * _PREFETCH_BYTES_PER_LOADER
        iterators = []
        for rank in range(world_size):
            dataset = datasets[DATASET_NAME].map_batches(
                _RankLoader(self._config_reference, first_step, rank, world_size).load_batches,
                batch_size=None,
                batch_format="pyarrow",
                num_cpus=LOADER_CPUS,
                compute=ray.data.TaskPoolStrategy(size=self._loaders_per_rank),
                runtime_env=self._runtime_env,
            )
            options = dataset.context.execution_options
            options.preserve_order = True
            options.resource_limits = ray.data.ExecutionResources.for_limits(object_store_memory=prefetch_bytes)
            iterators.append({DATASET_NAME: dataset.iterator()})
        return iterators


def iterate_rank_batches() -> Iterator[RawBatch]:
    """Return this worker's local batches in step order. This blocks until every rank has called it."""
    shard = ray.train.get_dataset_shard(DATASET_NAME)
    assert shard is not None
    return (
        (step.as_py(), unpack_rows(images), unpack_rows(texts))
        for batch in shard.iter_batches(batch_size=None, batch_format="pyarrow")
        for step, images, texts in zip(batch["step"], batch["images"], batch["texts"], strict=True)
    )
