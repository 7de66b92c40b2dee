"""Converts records, the column-to-value mappings that every table reader produces, to `RawRow` objects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from crossray.data.missing_values import is_empty_cell
from crossray.data.readers.column_mapping import ColumnMapping, infer_column_types, map_columns
from crossray.data.readers.path_resolution import ImagePathResolver
from crossray.data.row_validation import DOWNLOAD_FAILED_REASON, RawRow
from crossray.data.settings import DataSettings
from crossray.storage import StoragePath

ERROR_KEY = "\0error"  # holds the reason why a record could not be parsed; the NUL keeps it apart from column names
Record = Mapping[Any, Any]


@dataclass(frozen=True)
class SourceFile:
    """An input file that contains rows."""

    path: StoragePath
    name: str  # relative to the root of the data
    split: str | None  # the split that the path implies, for rows that name none


@dataclass(frozen=True)
class RecordTable:
    """The parsed records of one CSV, JSON or Flickr token file."""

    source: SourceFile
    numbered_records: Sequence[tuple[int, Record]]  # each record with its line number or position in the file
    is_annotation_file: bool = False  # COCO, Karpathy or Flickr, whose images are often in a sibling directory

    def map_columns(self, settings: DataSettings) -> ColumnMapping:
        """Return which of the records' columns hold the image, captions, id, label, group and split."""
        column_types = infer_column_types(record for _, record in self.numbered_records)
        column_types.pop(ERROR_KEY, None)
        return map_columns(column_types, settings, str(self.source.path))

    def create_rows(self, columns: ColumnMapping, settings: DataSettings) -> Iterator[RawRow]:
        """Return an iterator over the records as rows, with their image paths resolved to files."""
        has_paths = columns.image_content == "paths"
        path_cells = [record.get(columns.image) for _, record in self.numbered_records] if has_paths else []
        resolver = ImagePathResolver.from_table(
            self.source.path, path_cells, settings.images, search_parent=self.is_annotation_file
        )
        return (
            resolver.resolve_row(create_row(self.source, row_number, record, columns))
            for row_number, record in self.numbered_records
        )


def create_row(source: SourceFile, row_number: int, record: Record, columns: ColumnMapping) -> RawRow:
    """Return `record` as a row, taking each field from the column that `columns` assigns to it."""
    split_cell = record.get(columns.split)
    row = RawRow(
        source.name,
        row_number,
        id=record.get(columns.id),
        label=record.get(columns.label),
        group=record.get(columns.group),
        split=source.split if is_empty_cell(split_cell) else split_cell,
        reject_reason=record.get(ERROR_KEY),
        attributes={name: record.get(name) for name in columns.attributes},
    )
    for name in columns.captions:
        caption_cell = record.get(name)
        row.captions += caption_cell if isinstance(caption_cell, list) else [caption_cell]
    image_cell = record.get(columns.image)
    if image_cell is not None:
        if columns.image_content == "regions":
            row.regions = image_cell
        elif columns.image_content == "paths":
            row.image_path = str(image_cell).strip()
        elif isinstance(image_cell, dict):  # Hugging Face's struct<bytes, path>
            row.image_bytes, row.image_path = image_cell["bytes"], image_cell.get("path")
        else:
            row.image_bytes, row.image_path = image_cell, record.get(columns.image_path)
    if is_img2dataset_record(record) and record["status"] != "success":
        row.reject_reason = f"{DOWNLOAD_FAILED_REASON} ({record['status']})"
    return row


def is_img2dataset_record(record: Record) -> bool:
    """Return whether `record` has the fields that img2dataset writes for each download."""
    return "key" in record and "status" in record and "url" in record
