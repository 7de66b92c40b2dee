"""The reader for parquet files with image paths, or with image bytes in a binary column or a Hugging Face struct."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from crossray.data.readers.column_mapping import ColumnMapping, ColumnType, map_columns
from crossray.data.readers.path_resolution import ImagePathResolver
from crossray.data.readers.read_tasks import TARGET_TASK_BYTES, ReadTask, compute_task_count, create_row_list_tasks
from crossray.data.readers.records import ERROR_KEY, Record, SourceFile, create_row
from crossray.data.row_validation import RawRow
from crossray.data.settings import DataSettings
from crossray.errors import UserError, raise_if_system_failure
from crossray.storage import open_for_arrow

_ROWS_PER_BATCH = 64


@dataclass(frozen=True)
class ParquetReadTask:
    """Reads the rows `row_range` of some consecutive row groups of a parquet file."""

    source: SourceFile
    row_groups: list[int]
    first_row_index: int  # the index in the file of the first row of `row_groups`
    row_range: range  # relative to `first_row_index`
    columns: ColumnMapping
    class_names: list[str]  # the name of each integer label, or empty

    def read_rows(self) -> Iterator[RawRow]:
        """Yield this task's rows, with integer labels replaced by their class names if the file has any."""
        for row_index, record in self._read_records():
            row = create_row(self.source, row_index, record, self.columns)
            if self.class_names and isinstance(row.label, int):
                row.label = self.class_names[row.label] if 0 <= row.label < len(self.class_names) else None
            yield row

    def _read_records(self) -> Iterator[tuple[int, Record]]:
        """Yield each record in `row_range` with its row index in the file."""
        try:
            with pq.ParquetFile(open_for_arrow(self.source.path), buffer_size=2**20, pre_buffer=False) as file:
                batches = file.iter_batches(
                    _ROWS_PER_BATCH, self.row_groups, self.columns.used_names, use_threads=False
                )
                batch_start = 0
                for batch in batches:
                    batch_stop = batch_start + len(batch)
                    start, stop = max(batch_start, self.row_range.start), min(batch_stop, self.row_range.stop)
                    if start < stop:
                        records = _convert_to_records(batch[start - batch_start : stop - batch_start])
                        yield from enumerate(records, self.first_row_index + start)
                    if batch_stop >= self.row_range.stop:
                        return
                    batch_start = batch_stop
        except (pa.ArrowException, OSError) as error:
            raise_if_system_failure(error, self.source.path)
            raise UserError(f"{self.source.path} is damaged: {error}") from None


def create_parquet_tasks(source: SourceFile, settings: DataSettings) -> tuple[ColumnMapping | None, list[ReadTask]]:
    """Return the column mapping of the parquet file `source` and the tasks that read it, or `None, []` if it is empty.

    A file of image paths is read immediately, because the dataset's cache key needs each image file's size and
    timestamps or ETag.
    """
    try:
        metadata = pq.read_metadata(open_for_arrow(source.path))
    except (pa.ArrowException, OSError) as error:
        raise_if_system_failure(error, source.path)
        raise UserError(f"{source.path} is not a readable parquet file: {error}") from None
    if not metadata.num_rows:
        return None, []
    schema = metadata.schema.to_arrow_schema()
    columns = map_columns({field.name: _get_column_type(field.type) for field in schema}, settings, str(source.path))
    tasks = _divide_row_groups(source, metadata, columns, _read_class_names(schema, columns.label))
    if columns.image_content != "paths" and not _has_only_null_image_bytes(metadata, columns):
        return columns, list(tasks)
    rows = [row for task in tasks for row in task.read_rows()]
    paths = [row.image_path for row in rows]
    resolver = ImagePathResolver.from_table(source.path, paths, settings.images, search_parent=False)
    return columns, list(create_row_list_tasks(map(resolver.resolve_row, rows)))


def _divide_row_groups(
    source: SourceFile, metadata: pq.FileMetaData, columns: ColumnMapping, class_names: list[str]
) -> Iterator[ParquetReadTask]:
    """Yield read tasks for all rows of `source`, combining small row groups and splitting large ones."""
    row_groups: list[int] = []
    first_row_index = row_count = byte_count = 0
    for group_index in range(metadata.num_row_groups):
        row_group = metadata.row_group(group_index)
        row_groups.append(group_index)
        row_count += row_group.num_rows
        byte_count += row_group.total_byte_size
        if byte_count >= TARGET_TASK_BYTES or group_index == metadata.num_row_groups - 1:
            task_count = compute_task_count(byte_count // 2)
            for task_index in range(task_count):
                row_range = range(row_count * task_index // task_count, row_count * (task_index + 1) // task_count)
                yield ParquetReadTask(source, row_groups, first_row_index, row_range, columns, class_names)
            first_row_index += row_count
            row_groups, row_count, byte_count = [], 0, 0


def _has_only_null_image_bytes(metadata: pq.FileMetaData, columns: ColumnMapping) -> bool:
    """Return whether the image column is a Hugging Face struct whose `bytes` are all null.

    Hugging Face writes only the paths of local images, unless it is told to embed them.
    """
    byte_chunks = [
        chunk
        for row_group in map(metadata.row_group, range(metadata.num_row_groups))
        for chunk in map(row_group.column, range(row_group.num_columns))
        if chunk.path_in_schema == f"{columns.image}.bytes"
    ]
    return bool(byte_chunks) and all(
        chunk.statistics and chunk.statistics.null_count == chunk.num_values for chunk in byte_chunks
    )


def _get_column_type(arrow_type: pa.DataType) -> ColumnType:
    """Return the `ColumnType` of `arrow_type`. A struct with a `bytes` field, Hugging Face's image type, is "bytes"."""
    is_binary = pa.types.is_binary(arrow_type) or pa.types.is_large_binary(arrow_type)
    is_image_struct = pa.types.is_struct(arrow_type) and arrow_type.get_field_index("bytes") >= 0
    if is_binary or pa.types.is_binary_view(arrow_type) or is_image_struct:
        return "bytes"
    if not pa.types.is_nested(arrow_type):
        return "scalar"
    return "nested" if pa.types.is_nested(getattr(arrow_type, "value_type", arrow_type)) else "list"


def _convert_to_records(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Return the rows of `batch` as dictionaries.

    A cell that Python cannot represent, such as invalid UTF-8 or a date in the year 0, sets `ERROR_KEY` in its record.
    """
    try:
        return list(batch.to_pylist())
    except (ValueError, OverflowError):  # convert cell by cell, so that only the affected rows are rejected
        records: list[dict[str, Any]] = [{} for _ in range(batch.num_rows)]
    for name, column in zip(batch.column_names, batch.columns, strict=True):
        for record, cell in zip(records, column, strict=True):
            try:
                record[name] = cell.as_py()
            except (ValueError, OverflowError) as error:
                record.update({name: None, ERROR_KEY: f"the column {name!r} cannot be read ({error})"})
    return records


def _read_class_names(schema: pa.Schema, label_column: str | None) -> list[str]:
    """Return the class names that Hugging Face stored in the metadata of `schema` for the integer `label_column`."""
    dataset_info = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
    return list(dataset_info.get("features", {}).get(label_column, {}).get("names", []))
