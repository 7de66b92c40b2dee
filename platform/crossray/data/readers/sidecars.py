"""Reads sidecars: the caption, label and JSON files that have the same name as an image, in a directory or a tar."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from crossray.data.readers.annotations import NOT_AN_OBJECT_REASON, list_nonblank_lines, parse_json_record
from crossray.data.readers.column_mapping import ColumnMapping, ColumnType, infer_column_types, map_columns
from crossray.data.readers.records import ERROR_KEY, SourceFile, create_row, is_img2dataset_record
from crossray.data.row_validation import RawRow
from crossray.data.settings import NO_COLUMN, DataSettings
from crossray.errors import UserError


def create_sidecar_row(
    source: SourceFile, row_number: int, image_name: str, sidecars: Mapping[str, bytes], settings: DataSettings
) -> RawRow:
    """Return the row for `image_name` from its `sidecars`: the contents of its same-named files, by suffix.

    A .json file is read as a table record, each line of a .txt or .caption file is a caption, and a .cls file is the
    label. The text file takes precedence over the record's captions, unless the settings name a caption column or the
    record is img2dataset's. The caller adds the image.
    """
    texts = {
        suffix: settings.decode_text(data, f"The .{suffix} file of {image_name} in {source.path}")
        for suffix, data in sidecars.items()
    }
    record = parse_json_record(texts.get("json", "{}"))
    if record.get(ERROR_KEY) == NOT_AN_OBJECT_REASON:  # the file belongs to another tool
        record = {}
    is_download = is_img2dataset_record(record)
    caption_text = texts.get("txt", texts.get("caption"))
    ignores_caption_file = (
        settings.caption_column == NO_COLUMN
        or (settings.caption_column and record)
        or (is_download and "caption" in record)
    )
    uses_caption_file = caption_text is not None and not ignores_caption_file
    column_types = infer_column_types([record])
    column_types.pop(ERROR_KEY, None)
    try:
        columns = _map_sidecar_columns(tuple(column_types.items()), settings, uses_caption_file)
    except UserError as error:
        raise UserError(f"{image_name} in {source.path}: {error}") from None
    row = create_row(source, row_number, record, columns)
    if uses_caption_file:
        row.captions = [line for _, line in list_nonblank_lines(caption_text or "")]
    if row.label is None and settings.label_column is None:
        row.label = texts.get("cls")
    row.image_path = None if is_download else image_name  # img2dataset's file names are row numbers, not stable ids
    return row


@lru_cache(256)
def _map_sidecar_columns(
    column_types: tuple[tuple[str, ColumnType], ...], settings: DataSettings, uses_caption_file: bool
) -> ColumnMapping:
    """Return which fields of an image's JSON sidecar file hold its captions, id, label, group and split.

    With `uses_caption_file`, no field is a caption. The result is cached, because most sidecars have the same fields.
    """
    if not column_types:
        settings = DataSettings()  # an image without a JSON sidecar need not have the configured columns
    caption_column = NO_COLUMN if uses_caption_file else settings.caption_column
    settings = replace(settings, image_column=NO_COLUMN, caption_column=caption_column)
    return map_columns(dict(column_types), settings, "its JSON file")
