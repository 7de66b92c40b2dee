"""The reader for CSV and TSV files, including those exported from spreadsheets or edited by hand."""

import ast
import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from crossray.data.missing_values import is_empty_cell, is_missing_placeholder
from crossray.data.readers.column_mapping import count_recognized_names, map_columns
from crossray.data.readers.file_types import is_image_file
from crossray.data.readers.records import ERROR_KEY, RecordTable, SourceFile
from crossray.data.settings import DataSettings
from crossray.errors import UserError

_DELIMITERS = "\t,;|"
_MAX_HEADER_LINES = 50
_INTEGER_PATTERN = r"-?(0|[1-9]\d{0,14})"  # a value with a leading zero or over 15 digits is a code, and stays text
# An attribute column is converted by the first parser whose pattern matches all its cells.
_PARSER_BY_PATTERN: dict[str, Callable[[str], Any]] = {
    _INTEGER_PATTERN: int,
    rf"{_INTEGER_PATTERN}(\.\d+)?(e[-+]?\d\d)?": float,
    # A decimal comma. Three digits after it are excluded, because 1,234 could also be a thousands separator.
    rf"{_INTEGER_PATTERN}(,(\d\d?|\d{{4,}}))?": lambda cell: float(cell.replace(",", ".")),
    "true|false": lambda cell: cell.lower() == "true",
}

csv.field_size_limit(2**24)


class Header(NamedTuple):
    """The location and delimiter of a table's header row."""

    line_index: int  # zero-based
    delimiter: str
    recognized_name_count: int
    filled_cell_count: int


def find_header(text: str, settings: DataSettings) -> Header:
    """Return the header row of the CSV `text`: the first line and delimiter with the most recognized column names."""
    best = Header(line_index=0, delimiter=",", recognized_name_count=0, filled_cell_count=0)
    for line_index, line in enumerate(islice(io.StringIO(text[: 2**20], newline=None), _MAX_HEADER_LINES)):
        if best.recognized_name_count and _contains_image_path(re.split(f'[{_DELIMITERS}"]', line)):
            break  # this line is already data
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            filled_cell_count = sum(bool(cell.strip()) for cell in cells)
            candidate = Header(line_index, delimiter, count_recognized_names(set(cells), settings), filled_cell_count)
            if _is_better_header(candidate, best):
                best = candidate
    return best


def _is_better_header(candidate: Header, best: Header) -> bool:
    """Return whether `candidate` is a more likely header row than `best`, which is on the same or an earlier line.

    More recognized names always win. With equally many, more cells win only on the same line or against a single cell:
    a title above the table may be one recognized word, but a data row may also contain one.
    """
    if candidate.recognized_name_count != best.recognized_name_count:
        return candidate.recognized_name_count > best.recognized_name_count
    is_replaceable = candidate.line_index == best.line_index or best.filled_cell_count < 2
    return is_replaceable and candidate.filled_cell_count > best.filled_cell_count


def read_delimited(source: SourceFile, text: str, settings: DataSettings) -> RecordTable:
    """Parse `text`, the content of `source`, as a CSV or TSV table with typed attributes and caption lists."""
    header = find_header(text, settings)
    try:
        rows = list(_parse_rows(source, text, header, csv.QUOTE_MINIMAL))
    except UserError:
        if header.delimiter not in "\t|":
            raise
        rows = list(_parse_rows(source, text, header, csv.QUOTE_NONE))  # such files often use quotes as plain text
    if not rows:
        return RecordTable(source, [])
    _, header_cells = rows[0]
    if duplicate_names := sorted({name for name in header_cells if name and header_cells.count(name) > 1}):
        raise UserError(f"{source.path} has two columns named {duplicate_names[0]!r}. Rename one of them.")
    numbered_records = [
        (line_number, _create_record(header_cells, cells, header.delimiter))
        for line_number, cells in rows[1:]
        if cells != header_cells  # concatenated files repeat the header
    ]
    columns = map_columns(dict.fromkeys(filter(None, header_cells), "scalar"), settings, str(source.path))
    valid_records = [record for _, record in numbered_records if ERROR_KEY not in record]
    for name in columns.attributes:
        _convert_column_type([record for record in valid_records if record[name] is not None], name)
    for name in columns.captions:
        for _, record in numbered_records:
            record[name] = _parse_caption_cell(record[name])
    return RecordTable(source, numbered_records)


def _parse_rows(source: SourceFile, text: str, header: Header, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the stripped cells of each non-blank row from `header` on, with the line number on which the row starts."""
    lines = islice(io.StringIO(text, newline=None), header.line_index, None)
    reader = csv.reader(lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    consumed_line_count = 0
    try:
        for cells in reader:
            is_multiline = reader.line_num > consumed_line_count + 1
            if is_multiline and any(_contains_table_row(cell, header.delimiter) for cell in cells):
                raise csv.Error
            stripped_cells = [cell.strip() for cell in cells]
            if any(stripped_cells):
                yield header.line_index + consumed_line_count + 1, stripped_cells
            consumed_line_count = reader.line_num
    except csv.Error:
        raise UserError(
            f"Line {header.line_index + consumed_line_count + 1} of {source.path} has a quote that is not closed at "
            'the end of its cell. Enclose the entire cell in quotes, and write a quote inside it as "".'
        ) from None


def _create_record(header_cells: list[str], cells: list[str], delimiter: str) -> dict[str, Any]:
    """Map each named column in `header_cells` to its cell, or to None if the cell is empty or absent."""
    record: dict[str, Any] = dict.fromkeys(filter(None, header_cells))
    record |= {name: cell for name, cell in zip(header_cells, cells, strict=False) if name and not is_empty_cell(cell)}
    if any(cells[len(header_cells) :]):
        record[ERROR_KEY] = f"the row has more cells than the header (is a {delimiter!r} in it unquoted?)"
    return record


def _contains_table_row(cell: str, delimiter: str) -> bool:
    """Return whether a later line of `cell` looks like a row, as when two stray quotes enclose several rows."""
    return any(delimiter in line and _contains_image_path(line.split(delimiter)) for line in cell.split("\n")[1:])


def _contains_image_path(cells: list[str]) -> bool:
    """Return whether one of `cells` ends in an image file extension."""
    return any(is_image_file(cell.strip()) for cell in cells)


def _convert_column_type(records: list[dict[str, Any]], name: str) -> None:
    """Convert the column `name` of `records` in place to numbers or booleans, if all its values parse as one type.

    Placeholders such as "n/a" become None in a converted column, and stay unchanged in a text column.
    """
    values = {record[name] for record in records if not is_missing_placeholder(record[name])}
    for pattern, parse in _PARSER_BY_PATTERN.items():
        if values and all(map(re.compile(pattern, re.IGNORECASE | re.ASCII).fullmatch, values)):
            for record in records:
                record[name] = parse(record[name]) if record[name] in values else None
            return


def _parse_caption_cell(cell: str | None) -> list[str] | str | None:
    """Return the captions in `cell` if it is a JSON or Python list of strings, as pandas writes, or else `cell`."""
    if cell and re.match(r"""\[['"\]]""", cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                captions = parse(cell)
                if isinstance(captions, list) and all(isinstance(caption, str) for caption in captions):
                    return captions
    return cell
