"""Ray datasets with Crossray's settings, and the encoding of a tower's input rows in their blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from threading import Lock
from typing import TYPE_CHECKING, Any

from crossray_cluster import ray_compat
from crossray_cluster.runtime import shared_runtime

if TYPE_CHECKING:
    import pyarrow as pa
    import ray

# Loaders run beside their consumers. If they reserved CPUs, jobs that fill the nodes would deadlock.
LOADER_CPUS = 0
_MAX_BLOCK_COUNT = 20_000

_data_context_lock = Lock()


def create_dataset(items: list[dict[str, Any]]) -> Any:
    """Return a dataset with one block for each of `items`."""
    import ray.data

    with _use_private_data_context():
        return ray.data.from_items(items, override_num_blocks=len(items))


def create_index_dataset(row_count: int) -> Any:
    """Return a dataset whose column `id` counts from 0 to `row_count` - 1.

    Up to `_MAX_BLOCK_COUNT` rows, each row is a block, and therefore a separate task in the next operator.
    """
    import ray.data

    from crossray_cluster.index_datasource import IndexDatasource

    with _use_private_data_context():
        return ray.data.read_datasource(
            IndexDatasource(row_count),
            override_num_blocks=min(row_count, _MAX_BLOCK_COUNT),
            num_cpus=LOADER_CPUS,
            compute=ray.data.TaskPoolStrategy(size=1),  # otherwise each block starts a process
            runtime_env=shared_runtime.get_runtime_env(),
        )


@contextmanager
def _use_private_data_context() -> Iterator[None]:
    """Make a new `DataContext` current. A dataset copies it when it is created, so the program's stays unchanged."""
    from ray.data import DataContext

    shared_runtime.silence_logger("ray.data")
    context = DataContext()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.custom_execution_callback_classes = [ray_compat.get_idle_backoff_callback_class()]
    context.raise_original_map_exception = True
    with _data_context_lock, DataContext.current(context):
        yield


@lru_cache(1)
def get_cached_object(reference: ray.ObjectRef[Any]) -> Any:
    """Return `ray.get(reference)`, deserialized once per process for all the tasks that read it."""
    import ray

    return ray.get(reference)


def pack_rows(rows: Sequence[bytes]) -> pa.Array:
    """Return an Arrow array of length 1 that holds all `rows`."""
    import pyarrow as pa

    return pa.array([rows], pa.large_list(pa.large_binary()))


def unpack_rows(packed: pa.LargeListScalar) -> list[Any]:
    """Return the rows that `pack_rows` stored, as zero-copy views into Ray's object store."""
    return [memoryview(row.as_buffer()) for row in packed]
