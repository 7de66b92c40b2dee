"""Settings that control how a user's files are read into a dataset."""

import codecs
from dataclasses import dataclass
from typing import Any, Literal

from crossray.errors import UserError
from crossray.serialization import serialize_settings
from crossray.settings import setting, validate_settings

NO_COLUMN = "none"  # the value of a `*_column` setting which says that the data has no such column
IMAGES_ONLY_LAYOUT = "pictures"  # the value of `data.layout` that ignores tables and archives
_HASHED_KEYS = {
    "image_column": "image_column",
    "regions_column": "regions_column",
    "caption_column": "caption_column",
    "id_column": "id_column",
    "label_column": "label_column",
    "group_column": "group_column",
    "split_column": "split_column",
    "images": "images",
    "encoding": "encoding",
    "layout": "layout",
}


def _declare_column_setting(content: str) -> str | None:
    """Return the dataclass field for a setting that names the column of `content`, such as "captions"."""
    return setting(
        None,
        f"The name of the column of {content}, or `{NO_COLUMN}` if the data has no such column.",
        default_description="detected by name",
    )


@dataclass(frozen=True)
class DataSettings:
    """The `data` section of a job file: the column names, image directory and encoding of the input files."""

    image_column: str | None = _declare_column_setting("image bytes or image paths")
    regions_column: str | None = setting(
        None, "The name of a column of precomputed region features, which are read instead of images."
    )
    caption_column: str | None = _declare_column_setting("captions")
    id_column: str | None = _declare_column_setting("item ids")
    label_column: str | None = _declare_column_setting("class labels")
    group_column: str | None = _declare_column_setting("group ids")
    split_column: str | None = _declare_column_setting("split names")
    images: str | None = setting(
        None,
        "The directory against which a table's image paths are resolved.",
        default_description="detected from the paths",
    )
    encoding: str = setting("utf-8", "The encoding of text files, such as CSV tables and caption files.")
    layout: Literal["auto", "pictures"] = setting(
        "auto",
        "`auto` detects the input format. `pictures` reads only the images of a directory and their caption files, "
        "and skips its tables and archives.",
    )
    max_reject_rate: float = setting(0.2, "The fraction of rejected rows above which a command fails.", minimum=0)
    rescan: bool = setting(False, "Whether to read every file again, even if its size and timestamps are unchanged.")

    def __post_init__(self) -> None:
        """Raise `UserError` if a number is out of range or `encoding` is unknown."""
        validate_settings(self, "data")
        try:
            b"".decode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise UserError(
                f"data.encoding={self.encoding!r} is not a known text encoding. Try cp1252, utf-16 or gb18030."
            ) from None

    def serialize(self) -> dict[str, Any]:
        """Return the settings that affect a dataset's content, for its cache key."""
        return serialize_settings(self, _HASHED_KEYS, excluded=("max_reject_rate", "rescan"))

    def decode_text(self, data: bytes, source: object) -> str:
        """Decode `data` with `encoding` and remove a byte-order mark, or raise a `UserError` that names `source`.

        No other encoding is tried, because a wrong guess would corrupt captions without any error.
        """
        try:
            text = data.decode(self.encoding).removeprefix("\ufeff")
            if "\0" not in text:  # UTF-16 without a byte-order mark also decodes as UTF-8, but contains NULs
                return text
        except UnicodeError:
            pass
        raise UserError(
            f"{source} is not {self.encoding} text. Name its encoding with --encoding, "
            "such as cp1252, utf-16 or gb18030, or save it as UTF-8."
        )
