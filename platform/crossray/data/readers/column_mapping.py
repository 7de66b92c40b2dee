"""Assigns a role, such as image, caption or id, to the columns of a user's table."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from crossray.data.settings import NO_COLUMN, DataSettings
from crossray.errors import UserError

# What a column's cells hold: binary data, one scalar, a list of scalars, or any deeper structure.
ColumnType = Literal["bytes", "scalar", "list", "nested"]
ImageContent = Literal["bytes", "paths", "regions"]

URL_ADVICE = "Crossray never fetches URLs. Download the images with img2dataset, and pass its output directory."
_PATH_COLUMN_NAMES = (
    "file_name",
    "filename",
    "filepath",
    "file_path",
    "path",
    "file",
    "image_path",
    "img_path",
    "image_file",
    "image_name",
)
_COLUMN_NAMES_BY_ROLE = {
    "image": (
        "image",
        "img",
        "picture",
        "photo",
        "image_bytes",
        "jpg",
        "jpeg",
        "png",
        "webp",
        "image_file_name",
        *_PATH_COLUMN_NAMES,
    ),
    "caption": ("caption", "captions", "text", "texts", "txt", "sentence", "sentences"),
    "id": ("id", "item_id", "image_id"),
    "label": ("label", "class", "category"),
    "group": ("group", "group_id"),
    "split": ("split",),
}
_FALLBACK_CAPTION_NAMES = ("title", "description", "comment")
_NUMBERED_CAPTION_PATTERN = re.compile(r"(caption|text|sentence)_?\d+")
_URL_COLUMN_PATTERN = re.compile(r"(^|_|image)(url|link)s?$")


@dataclass(frozen=True)
class ColumnMapping:
    """The name of a table's column for each role, or None where the table has no such column."""

    image: str | None
    image_content: ImageContent  # what the `image` column holds
    image_path: str | None  # the file names of the images, in a table that also holds their bytes
    captions: list[str]
    id: str | None
    label: str | None
    group: str | None
    split: str | None
    attributes: list[str]  # the scalar columns that have no role

    @property
    def used_names(self) -> list[str]:
        """The names of all columns to read, without duplicates."""
        names = [self.image, self.image_path, self.id, self.label, self.group, self.split]
        return list(dict.fromkeys(filter(None, [*names, *self.captions, *self.attributes])))


def count_recognized_names(cells: Iterable[str], settings: DataSettings) -> int:
    """Return how many `cells` are recognized column names, which distinguishes a header from other rows."""
    configured_names = [_get_configured_name(settings, role) for role in _COLUMN_NAMES_BY_ROLE]
    recognized_names = {
        *(name for names in _COLUMN_NAMES_BY_ROLE.values() for name in names),
        *_FALLBACK_CAPTION_NAMES,
        "url",
        *map(_normalize_name, filter(None, configured_names)),
    }
    return sum(
        name in recognized_names or bool(_NUMBERED_CAPTION_PATTERN.fullmatch(name))
        for name in map(_normalize_name, cells)
    )


def infer_column_types(records: Iterable[Mapping[str, Any]]) -> dict[str, ColumnType]:
    """Return each column's type ("scalar", "list" or "nested") in the JSON `records`. The deepest value decides."""
    column_types: dict[str, ColumnType] = {}
    for record in records:
        for name, value in record.items():
            if isinstance(value, list | dict):
                is_nested = isinstance(value, dict) or any(isinstance(element, list | dict) for element in value)
                column_types[name] = "nested" if is_nested or column_types.get(name) == "nested" else "list"
            else:
                column_types.setdefault(name, "scalar")
    return column_types


def map_columns(column_types: Mapping[str, ColumnType], settings: DataSettings, table_name: str) -> ColumnMapping:
    """Return which columns of `column_types` hold the image, captions, id, label, group and split (their roles).

    Raise a `UserError` that names `table_name` if a column is missing, ambiguous, or of the wrong type for its role.
    Columns are selected by the names in `settings`, or else by their conventional names.
    """
    selector = _ColumnSelector(column_types, settings, table_name)
    regions_column = selector.select_column("regions", [])
    image_column = regions_column or selector.select_image_column()
    caption_columns = selector.select_caption_columns()
    scalar_columns = {role: selector.select_scalar_column(role) for role in ("id", "label", "group", "split")}
    for role, name in scalar_columns.items():
        selector.require_type(name, role, "bytes", "scalar")

    assigned_names = {image_column, *scalar_columns.values(), *caption_columns}
    attributes = [name for name in column_types if name not in assigned_names and column_types[name] == "scalar"]
    has_image_bytes = image_column is not None and column_types[image_column] == "bytes"
    path_columns = [name for name in selector.find_columns(*_PATH_COLUMN_NAMES) if name in attributes]
    path_column = path_columns[0] if has_image_bytes and path_columns else None
    image_content: ImageContent = "bytes" if image_column is None or has_image_bytes else "paths"
    return ColumnMapping(
        image=image_column,
        image_content="regions" if regions_column else image_content,
        image_path=path_column,
        captions=caption_columns,
        attributes=attributes,
        **scalar_columns,
    )


@dataclass(frozen=True)
class _ColumnSelector:
    """Chooses the column for each role in one table."""

    column_types: Mapping[str, ColumnType]
    settings: DataSettings
    table_name: str

    def find_columns(self, *normalized_names: str) -> list[str]:
        """Return the table's columns whose normalized name is one of `normalized_names`."""
        return [name for name in self.column_types if _normalize_name(name) in normalized_names]

    def select_column(self, role: str, default_candidates: list[str]) -> str | None:
        """Return the column that the settings name for `role`, or else the only one of `default_candidates`.

        `role` is what the column supplies, such as "image" or "id". Return None if there is no candidate or the setting
        is "none". Raise `UserError` if the configured column is missing, or if there are several candidates.
        """
        configured_name = _get_configured_name(self.settings, role)
        if configured_name == NO_COLUMN:
            return None
        if configured_name is None:
            candidates = default_candidates
        elif configured_name in self.column_types:
            candidates = [configured_name]
        else:
            candidates = self.find_columns(_normalize_name(configured_name))
        if configured_name and not candidates:
            raise UserError(
                f"{self.table_name} has no column {configured_name!r}, which data.{role}_column names. "
                f"Its columns are: {', '.join(self.column_types)}."
            )
        if len(candidates) > 1:
            raise UserError(
                f"In {self.table_name}, any of {', '.join(candidates)} could be the {role} column. "
                f"Choose one with --{role}-column."
            )
        return candidates[0] if candidates else None

    def select_image_column(self) -> str | None:
        """Return the name of the image column, preferring bytes to paths, or None if the settings say "none"."""
        binary_columns = [name for name, column_type in self.column_types.items() if column_type == "bytes"]
        named_columns = self.find_columns(*_COLUMN_NAMES_BY_ROLE["image"])
        named_binary_columns = [name for name in named_columns if name in binary_columns]
        image_column = self.select_column("image", named_binary_columns or named_columns or binary_columns)
        if image_column is None and self.settings.image_column != NO_COLUMN:
            if any(_URL_COLUMN_PATTERN.search(_normalize_name(name)) for name in self.column_types):
                raise UserError(f"{self.table_name} lists images by URL. {URL_ADVICE}")
            raise UserError(
                f"{self.table_name} has no image column with bytes or paths. "
                f"Its columns are: {', '.join(self.column_types)}. "
                f"Name the column with --image-column, or pass --image-column {NO_COLUMN} for text-only data."
            )
        self.require_type(image_column, "image", "bytes", "scalar")
        return image_column

    def select_caption_columns(self) -> list[str]:
        """Return a numbered series such as `caption`, `caption_1`, `caption_2`, or else at most one caption column."""
        named_columns = self.find_columns(*_COLUMN_NAMES_BY_ROLE["caption"])
        numbered_columns = [
            name for name in self.column_types if _NUMBERED_CAPTION_PATTERN.fullmatch(_normalize_name(name))
        ]
        unnumbered_columns = self.find_columns(
            *(_normalize_name(name).rstrip("_0123456789") for name in numbered_columns)
        )
        # A caption column outside the series, such as `text` next to `caption_1`, takes precedence over the series.
        if numbered_columns and self.settings.caption_column is None and named_columns == unnumbered_columns:
            caption_columns = [*unnumbered_columns, *numbered_columns]
        else:
            column = self.select_column("caption", named_columns or self.find_columns(*_FALLBACK_CAPTION_NAMES))
            caption_columns = [column] if column else []
        for name in caption_columns:
            self.require_type(name, "caption", "bytes", "scalar", "list")
        return caption_columns

    def select_scalar_column(self, role: str) -> str | None:
        """Return the name of the column for `role` ("id", "label", "group" or "split"), or None if there is none.

        A scalar column named `labels` is the fallback for the label.
        """
        candidates = self.find_columns(*_COLUMN_NAMES_BY_ROLE[role])
        if role == "label" and not candidates:
            candidates = [name for name in self.find_columns("labels") if self.column_types[name] == "scalar"]
        return self.select_column(role, candidates)

    def require_type(self, name: str | None, role: str, *allowed_types: ColumnType) -> None:
        """Raise `UserError` if the column `name`, chosen for `role` (such as "id"), has none of `allowed_types`."""
        if name and self.column_types[name] not in allowed_types:
            content = "bytes" if self.column_types[name] == "bytes" else "lists or records"
            raise UserError(
                f"The column {name!r} of {self.table_name} holds {content} and cannot be the {role} column. "
                f"Name another with --{role}-column, or pass --{role}-column {NO_COLUMN}."
            )


def _get_configured_name(settings: DataSettings, role: str) -> str | None:
    """Return the column name in the setting `data.<role>_column`, such as `data.id_column`, or None if it is unset."""
    configured_name: str | None = getattr(settings, f"{role}_column")
    return configured_name


def _normalize_name(name: str) -> str:
    """Return a column `name` in lowercase with underscores, such as `file_name` for `File Name`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())
