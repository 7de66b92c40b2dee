"""A Ray Data source of consecutive integers that reserves no CPU."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

_SCHEMA = pa.schema([("id", pa.int64())])
_BYTES_PER_ROW = 8


class IndexDatasource(Datasource):
    """The integers from 0 to `row_count` - 1, in the column `id`.

    `ray.data.range` reserves a full CPU, which small nodes never have free beside their workers. `from_items` is
    slower to deliver the first of thousands of blocks, and every training rank would hold a reference to each block.
    """

    def __init__(self, row_count: int) -> None:
        super().__init__()
        self._row_count = row_count

    def estimate_inmemory_data_size(self) -> int:
        return _BYTES_PER_ROW * self._row_count

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        """Return `parallelism` tasks, or one per row if there are fewer rows, that each read one block."""
        task_count = max(1, min(parallelism, self._row_count))
        tasks = []
        for start, stop in pairwise(self._row_count * index // task_count for index in range(task_count + 1)):
            metadata = BlockMetadata(
                num_rows=stop - start, size_bytes=_BYTES_PER_ROW * (stop - start), input_files=None, exec_stats=None
            )
            tasks.append(ReadTask(partial(_read_block, start, stop), metadata, schema=_SCHEMA))
        return tasks


def _read_block(start: int, stop: int) -> list[pa.Table]:
    """Return one table whose column `id` holds the integers from `start` to `stop` - 1."""
    return [pa.table([np.arange(start, stop)], schema=_SCHEMA)]
