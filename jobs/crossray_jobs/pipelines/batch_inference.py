"""Fill feature caches on a Ray Data actor pool: tasks read and decode the inputs, and actors encode and write them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from crossray.errors import CrossrayError, WorkerLostError
from crossray.inference.engine import CONCURRENT_CALLS_PER_GPU, Engine
from crossray.inference.feature_cache import FeatureCache
from crossray.modality import Modality
from crossray.model.inputs import InputSource
from crossray.progress import ProgressCallback, track_progress
from crossray.storage import StoragePath
from crossray_cluster.devices import get_assigned_device
from crossray_cluster.ray_compat import map_batches_without_restarts
from crossray_cluster.ray_data import LOADER_CPUS, get_cached_object, pack_rows, unpack_rows
from crossray_cluster.resources import ClusterResources
from crossray_jobs.context import JobContext

if TYPE_CHECKING:
    from crossray.inference.encoder import Encoder

_ROWS_PER_BLOCK: dict[Modality, int] = {"image": 128, "text": 512}
_GPU_BLOCK_SIZE_FACTOR = 4
# Several processes with few threads each spend less time on synchronization than one process with many threads.
_MAX_THREADS_PER_ACTOR = 4
_MIN_ACTORS_PER_NODE = 4
_CORES_PER_LOADER = 4
_INT8_SPEEDUP = 2
_MIN_FLOPS_FOR_COMPILING = 1e17  # per actor
_MIN_FLOPS_PER_ACTOR = 1e13  # less work does not amortize loading another copy of the model
_MAX_IN_PROCESS_IMAGES = 200  # or four times as many texts: these are encoded before Ray would have started


@dataclass(frozen=True)
class EncodingTask:
    """The rows `row_indices` of `source`, to be encoded by one tower and stored in `cache`.

    With a `frozen_layer_count`, the output is the hidden states after that many layers. Otherwise it is the embeddings.
    """

    modality: Modality
    keys: pa.Array  # the cache key of each row of `source`
    source: InputSource
    row_indices: np.ndarray
    cache: FeatureCache
    flops_per_row: float
    frozen_layer_count: int | None = None

    @property
    def spec(self) -> _EncodingSpec:
        return _EncodingSpec(self.modality, self.source.is_cached, self.frozen_layer_count, self.cache)

    def select_missing_rows(self) -> EncodingTask:
        """Return this task without the rows that the cache holds by now."""
        is_cached, _ = self.cache.find_rows(self.keys.take(self.row_indices))
        return replace(self, row_indices=self.row_indices[~is_cached])

    def read_block(self, start: int, stop: int) -> tuple[list[str], list[bytes]]:
        """Return the cache keys and the tower inputs of `row_indices[start:stop]`."""
        row_indices = self.row_indices[start:stop]
        return self.keys.take(row_indices).to_pylist(), self.source.read_rows(row_indices)


class _EncodingSpec(NamedTuple):
    """The fields of an `EncodingTask` that an actor needs. They do not grow with the number of rows."""

    modality: Modality
    is_input_cached: bool
    frozen_layer_count: int | None
    cache: FeatureCache

    def encode_into_cache(self, encoder: Encoder, keys: list[str], rows: list[bytes]) -> None:
        """Run the tower inputs `rows` through `encoder`, and store each output in the cache under its key."""
        if self.frozen_layer_count is None:
            outputs = encoder.encode_rows(self.modality, rows, self.is_input_cached).serialize_rows()
        else:
            outputs = encoder.compute_hidden_states(self.modality, rows, self.frozen_layer_count)
        self.cache.add_rows(keys, outputs)


def compute_total_flops(tasks: list[EncodingTask], engine: Engine) -> float:
    """Return the cost of `tasks` in FLOPs at the engine's torch precision, discounting the work that runs in int8."""
    total_flops = 0.0
    for task in tasks:
        uses_int8 = task.modality in engine.graphs and not task.source.is_cached
        total_flops += len(task.row_indices) * task.flops_per_row / (_INT8_SPEEDUP if uses_int8 else 1)
    return total_flops


def fill_feature_caches(
    context: JobContext, title: str, model: StoragePath, engine: Engine, tasks: list[EncodingTask]
) -> None:
    """Run `tasks` with `model` and `engine`, under a progress bar named `title`. Small inputs run in this process.

    A cache holds each key once, so after the loss of a worker the rows that are still missing are encoded again.
    """
    tasks = _drop_empty_tasks(tasks)
    if not tasks:
        return
    block_count = sum(len(task.row_indices) / _ROWS_PER_BLOCK[task.modality] for task in tasks)
    if block_count * _ROWS_PER_BLOCK["image"] <= _MAX_IN_PROCESS_IMAGES and context.session.is_embedded:
        _encode_in_process(model, engine, tasks)
        return

    total_row_count = _count_rows(tasks)
    with track_progress(title, total_row_count, "inputs") as report_progress:

        def run_attempt(is_retry: bool) -> None:
            remaining = _drop_empty_tasks([task.select_missing_rows() for task in tasks]) if is_retry else tasks
            if remaining:
                dataset = _build_encoding_dataset(context, model, engine, remaining)
                _execute_dataset(dataset, total_row_count - _count_rows(remaining), report_progress)

        context.session.retry_on_worker_loss(run_attempt)


def _drop_empty_tasks(tasks: list[EncodingTask]) -> list[EncodingTask]:
    """Return those of `tasks` that have rows to encode."""
    return [task for task in tasks if len(task.row_indices)]


def _count_rows(tasks: list[EncodingTask]) -> int:
    """Return the total number of rows that `tasks` encode."""
    return sum(len(task.row_indices) for task in tasks)


def _encode_in_process(model: StoragePath, engine: Engine, tasks: list[EncodingTask]) -> None:
    """Run `tasks` with `model` and `engine` in this process, without Ray."""
    from crossray.inference.encoder import Encoder

    encoder = Encoder.from_engine(model, engine)
    for task in tasks:
        task.spec.encode_into_cache(encoder, *task.read_block(0, len(task.row_indices)))


def _execute_dataset(dataset: Any, completed_row_count: int, report_progress: ProgressCallback) -> None:
    """Run the encoding `dataset` to its end, and raise `WorkerLostError` for a failure that a retry may fix."""
    from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError, WorkerCrashedError

    try:
        for batch in dataset.iter_batches(batch_size=None):
            completed_row_count += int(batch["row_count"].sum())
            report_progress(completed_row_count)
    except (RayActorError, ObjectLostError, NodeDiedError, OutOfMemoryError, WorkerCrashedError) as error:
        constructor_error = getattr(getattr(error, "cause", None), "cause", None)
        if isinstance(constructor_error, CrossrayError):  # the next actor's constructor would raise it again
            raise constructor_error from None
        raise WorkerLostError(str(error)) from None


def _build_encoding_dataset(context: JobContext, model: StoragePath, engine: Engine, tasks: list[EncodingTask]) -> Any:
    """Return a lazy Ray dataset that runs `tasks`, and yields the `row_count` of each block that it has cached."""
    import ray
    import ray.data

    session, settings = context.session, context.settings.resources
    resources = session.wait_for_workers(settings.workers, use_gpus=not engine.graphs, exclusive_gpus=False)
    gpus_per_actor = min(settings.gpus_per_encoder, resources.gpu_fraction) if resources.gpu_count else 0
    size_factor = _GPU_BLOCK_SIZE_FACTOR if gpus_per_actor else 1
    block_counts = [math.ceil(len(task.row_indices) / (_ROWS_PER_BLOCK[task.modality] * size_factor)) for task in tasks]
    total_flops = compute_total_flops(tasks, engine)
    useful_actor_count = max(settings.workers or 1, int(total_flops / _MIN_FLOPS_PER_ACTOR))
    actor_count = min(_count_actor_slots(resources, gpus_per_actor), sum(block_counts), useful_actor_count)
    blocks = [
        (task_index, start, stop)
        for task_index, (task, block_count) in enumerate(zip(tasks, block_counts, strict=True))
        for start, stop in _split_rows_evenly(len(task.row_indices), block_count, actor_count)
    ]
    if settings.compile is None:
        should_compile = bool(gpus_per_actor) and total_flops / actor_count >= _MIN_FLOPS_FOR_COMPILING
    else:
        should_compile = settings.compile and not engine.graphs
    loader_count = max(1, resources.total_core_count // (1 if gpus_per_actor else _CORES_PER_LOADER))
    concurrency = CONCURRENT_CALLS_PER_GPU if gpus_per_actor else 1

    inputs = session.create_index_dataset(len(blocks)).map_batches(
        _BlockLoader(ray.put((tasks, blocks))).load_blocks,
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=LOADER_CPUS,
        compute=ray.data.TaskPoolStrategy(size=loader_count),
        runtime_env=session.get_runtime_env(),
    )
    return map_batches_without_restarts(
        inputs,
        _EncoderActor,
        fn_constructor_kwargs={
            "specs": [task.spec for task in tasks],
            "model": model,
            "engine": engine,
            "thread_count": resources.compute_threads_per_process(actor_count),
            "should_compile": should_compile,
            "must_compile": bool(settings.compile),
        },
        batch_size=1,
        batch_format="pyarrow",
        num_cpus=resources.compute_cpus_per_process(actor_count),
        num_gpus=gpus_per_actor,
        compute=ray.data.ActorPoolStrategy(
            size=actor_count,
            max_tasks_in_flight_per_actor=2 * concurrency,
            max_concurrent_calls_per_actor=concurrency,
            enable_true_multi_threading=concurrency > 1,
        ),
        runtime_env=session.get_runtime_env(),
    )


def _count_actor_slots(resources: ClusterResources, gpus_per_actor: float) -> int:
    """Return how many encoder actors the cluster can run at once."""
    if gpus_per_actor:
        return resources.gpu_count * int(resources.gpu_fraction / gpus_per_actor)
    core_count = resources.cores_per_node
    return resources.node_count * max(min(core_count, _MIN_ACTORS_PER_NODE), core_count // _MAX_THREADS_PER_ACTOR)


def _split_rows_evenly(row_count: int, min_block_count: int, actor_count: int) -> Iterator[tuple[int, int]]:
    """Return the (start, stop) of blocks of equal size that cover `row_count` rows.

    `min_block_count` is rounded up to a multiple of `actor_count`, so that no actor is idle at the end.
    """
    block_count = min(row_count, math.ceil(min_block_count / actor_count) * actor_count)
    return pairwise(row_count * index // block_count for index in range(block_count + 1))


@dataclass(frozen=True)
class _BlockLoader:
    """The Ray Data function that turns block indices into tower inputs."""

    plan_reference: Any  # an ObjectRef to the tasks and each block's (task index, start, stop)

    def load_blocks(self, batch: pa.Table) -> Iterator[pa.Table]:
        """Yield a one-row table with the keys and inputs of each block in the column `id` of `batch`."""
        tasks, blocks = get_cached_object(self.plan_reference)
        for block_index in batch["id"].to_pylist():
            task_index, start, stop = blocks[block_index]
            keys, rows = tasks[task_index].read_block(start, stop)
            yield pa.table({"task_index": [task_index], "keys": [keys], "rows": pack_rows(rows)})


class _EncoderActor:
    """A Ray Data actor that holds one copy of the model, and encodes the blocks of `_BlockLoader` into their caches."""

    def __init__(
        self,
        specs: list[_EncodingSpec],
        model: StoragePath,
        engine: Engine,
        thread_count: int,
        should_compile: bool,
        must_compile: bool,
    ) -> None:
        import torch

        from crossray.inference.encoder import Encoder

        torch.set_num_threads(thread_count)
        self._specs, self._thread_count = specs, thread_count
        self._encoder = Encoder.from_engine(model, engine, get_assigned_device())
        if should_compile:
            for modality in {spec.modality for spec in specs}:
                self._encoder.get_tower(modality).compile_layers(required=must_compile)

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Encode the blocks in `batch` into their caches, and return a table with the total `row_count`."""
        import torch

        torch.set_num_threads(self._thread_count)  # the setting is per thread, and Ray Data may call from a new one
        row_count = 0
        blocks = zip(batch["task_index"].to_pylist(), batch["keys"].to_pylist(), batch["rows"], strict=True)
        for task_index, keys, packed_rows in blocks:
            self._specs[task_index].encode_into_cache(self._encoder, keys, unpack_rows(packed_rows))
            row_count += len(keys)
        return pa.table({"row_count": [row_count]})
