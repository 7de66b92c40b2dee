"""Writes samples of the RSICD dataset for the benchmarks."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ALL_IMAGES = 10**6  # a sample size above the size of any split


def write_sample(rsicd_directory: Path, file: Path, sizes: dict[str, int]) -> list[dict]:
    """Write up to `sizes[split]` random images of each split to the parquet `file`, and return those rows.

    The sample is the same on every call, and keeps the order of the source files.
    """
    rows = []
    for split, size in sizes.items():
        table = pq.read_table(sorted(rsicd_directory.glob(f"{split}-*.parquet")))
        for row in table.take(np.sort(np.random.default_rng(0).permutation(len(table))[:size])).to_pylist():
            rows.append({**row, "id": row["image"]["path"], "image": row["image"]["bytes"], "split": split})
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=100)
    return rows
