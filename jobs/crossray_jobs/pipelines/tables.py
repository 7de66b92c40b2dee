"""Writes in-memory tables as parquet files, so that they are read and validated like any other input."""

import hashlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeIs

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from crossray.data.splits import SPLITS
from crossray.errors import UserError
from crossray.storage import acquire_lock, hash_json, is_complete, stage_directory, write_directory
from crossray_jobs.context import JobContext

if TYPE_CHECKING:
    import datasets
    import pandas as pd
    import ray.data

type DataSource = (
    str
    | os.PathLike[str]
    | pa.Table
    | pd.DataFrame
    | datasets.Dataset
    | datasets.IterableDataset
    | datasets.DatasetDict
    | ray.data.Dataset
)

_ROWS_PER_ROW_GROUP = 512
_UNSPLIT_FILE_STEM = "rows"  # a file name that implies no split


def is_path(data: DataSource) -> TypeIs[str | os.PathLike[str]]:
    """Return whether `data` is a path, pattern or URL rather than an in-memory table."""
    return isinstance(data, str | os.PathLike)


def describe_data_source(data: DataSource) -> str:
    """Return the path of `data`, or a generic name for an in-memory table, for use in a message."""
    return os.fspath(data) if is_path(data) else "the table"


def resolve_data_path(context: JobContext, data: DataSource) -> str:
    """Return a path from which the readers can read `data`.

    An in-memory table is written to the workspace's cache under the hash of its content. The same table therefore
    gets the same path, and its prepared dataset is reused.
    """
    if is_path(data):
        return os.fspath(data)
    with tempfile.TemporaryDirectory(prefix="crossray-") as temporary_directory:
        files = []
        for stem, table in _name_tables(data).items():
            files.append(Path(temporary_directory, f"{stem}.parquet"))
            _write_parquet(_iterate_batches(context, table), files[-1])
        key = hash_json({file.name: _hash_file(file) for file in files})
        directory = context.workspace.lock_cache_directory(f"table-{key}")
        with acquire_lock(directory):
            if not is_complete(directory):
                with stage_directory(directory) as staging_directory, write_directory(staging_directory) as local:
                    for file in files:
                        shutil.move(file, local / file.name)
    return str(directory / files[0].name if len(files) == 1 else directory)


def _name_tables(data: Any) -> dict[str, Any]:
    """Return the tables in `data` by file name stem, from which the readers infer the split."""
    if _is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        if not data or not all(str(name).replace("_", "").isalnum() for name in data):
            raise UserError(f"The splits of a DatasetDict must have names such as 'train', not {list(data)}.")
        return {str(name): table for name, table in data.items()}
    # Hugging Face names any unsplit data "train", so only the other split names carry information.
    if _is_instance(data, "datasets", "Dataset", "IterableDataset") and str(data.split) in set(SPLITS) - {"train"}:
        return {str(data.split): data}
    return {_UNSPLIT_FILE_STEM: data}


def _iterate_batches(context: JobContext, table: Any) -> Iterator[pa.Table]:
    """Yield the rows of `table` as Arrow tables, with decoded images encoded as PNG."""
    if isinstance(table, pa.Table | pa.RecordBatch):
        yield _encode_tensor_columns(pa.table(table))
    elif _is_instance(table, "pandas", "DataFrame"):
        yield _convert_data_frame(table)
    elif _is_instance(table, "datasets", "Dataset", "IterableDataset"):
        metadata = table.features.arrow_schema.metadata if table.features else None  # has the names of class labels
        for batch in table.with_format("arrow").iter(_ROWS_PER_ROW_GROUP):
            yield batch.replace_schema_metadata(metadata)
    elif _is_instance(table, "ray.data", "Dataset"):
        context.session.start()
        yield from _iterate_ray_batches(table)
    else:
        advice = " Convert it with pyarrow.table(data)." if isinstance(table, Mapping | list) else ""
        raise UserError(
            "data must be a path, an Arrow table, a pandas DataFrame, a Hugging Face dataset or a Ray dataset, "
            f"not {type(table).__name__}.{advice}"
        )


def _iterate_ray_batches(dataset: ray.data.Dataset) -> Iterator[pa.Table]:
    """Execute `dataset` and yield its rows in a deterministic order, on which the prepared fingerprint depends."""
    execution_options = dataset.context.execution_options
    previous_setting, execution_options.preserve_order = execution_options.preserve_order, True
    try:
        for batch in dataset.iter_batches(batch_size=_ROWS_PER_ROW_GROUP, batch_format="pyarrow"):
            yield _encode_tensor_columns(pa.table(batch).combine_chunks())
    finally:
        execution_options.preserve_order = previous_setting


def _is_instance(value: object, module_name: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of one of the classes, without importing their module."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in class_names))


def _convert_data_frame(frame: pd.DataFrame) -> pa.Table:
    """Return `frame` as an Arrow table. A named index becomes a column, and an unnamed one is dropped."""
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = {}
    for name, column in (frame.reset_index(index_names) if index_names else frame).items():
        if str(name) in columns:
            raise UserError(f"The DataFrame has two columns named {name!r}.")
        values = [_encode_cell(cell) for cell in column] if column.dtype == object else column
        try:
            columns[str(name)] = pa.array(values, from_pandas=True)
        except pa.ArrowException as error:
            raise UserError(f"The column {name!r} cannot be stored: {error}. Give it one type, or drop it.") from None
    return pa.table(columns)


def _encode_tensor_columns(table: pa.Table) -> pa.Table:
    """Replace the tensor columns of `table`, such as those of `ray.data.read_images`, by PNG bytes or nested lists."""
    for index, column in enumerate(table.columns):
        if "tensor" in getattr(column.type, "extension_name", ""):
            chunks = (getattr(chunk, "to_numpy_ndarray", chunk.to_numpy)() for chunk in column.chunks)
            cells = [_encode_cell(tensor) for chunk in chunks for tensor in chunk]
            table = table.set_column(index, table.column_names[index], pa.array(cells))
    return table


def _encode_cell(cell: Any) -> Any:
    """Return a path as a string, a decoded image as PNG bytes, any other array as lists, and other values unchanged."""
    if isinstance(cell, os.PathLike):
        return os.fspath(cell)
    if isinstance(cell, np.ndarray):
        is_image = cell.dtype == np.uint8 and (cell.ndim == 2 or (cell.ndim == 3 and cell.shape[2] in (1, 3, 4)))
        if not is_image:
            return cell.tolist()
        cell = Image.fromarray(cell[..., 0] if cell.shape[2:] == (1,) else cell)
    if isinstance(cell, Image.Image):
        buffer = io.BytesIO()
        image = cell.convert("RGB") if cell.mode in ("CMYK", "YCbCr", "LAB", "HSV") else cell
        image.save(buffer, "PNG", compress_level=1, exif=cell.getexif())  # EXIF holds the orientation
        return buffer.getvalue()
    return cell


def _write_parquet(batches: Iterable[pa.Table], file: Path) -> None:
    """Write `batches` to the parquet `file`. Raise `UserError` if there are no rows or the schemas conflict."""
    writer = None
    try:
        for batch in filter(len, batches):
            writer = writer or pq.ParquetWriter(file, batch.schema)
            writer.write_table(batch.select(writer.schema.names).cast(writer.schema), _ROWS_PER_ROW_GROUP)
    except (pa.ArrowException, KeyError) as error:
        raise UserError(f"The table cannot be stored as parquet with one schema: {error}") from None
    finally:
        if writer:
            writer.close()
    if writer is None:
        raise UserError("The table has no rows.")


def _hash_file(file: Path) -> str:
    """Return the SHA-256 of the content of `file`, in hexadecimal."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
