"""The rules for which input values count as missing. Every reader and the row validator use these.

The rules differ by what a value is used for. A caption or label such as "None" or "-" may be meant literally, so few
strings count as missing there. In a column of numbers, any common placeholder does.
"""

import math
import re

_MISSING_TEXTS = frozenset(("", "nan", "NaN", "NAN", "null", "NULL"))  # how pandas and databases export a null
_PLACEHOLDER_PATTERN = re.compile(r"nan|n/?a|null|none|-|-?inf|#[\w/]+[!?]?", re.IGNORECASE)  # last: "#DIV/0!"


def is_empty_cell(value: object) -> bool:
    """Return whether the table cell `value` is null or the empty string."""
    return value is None or value == ""


def is_missing_text(text: str) -> bool:
    """Return whether `text`, a stripped caption, id, label, group or split, is a null marker such as "" or "NaN"."""
    return text in _MISSING_TEXTS


def is_missing_placeholder(cell: str) -> bool:
    """Return whether `cell` is a null placeholder, such as "n/a" or "-", in a numeric or boolean CSV column."""
    return _PLACEHOLDER_PATTERN.fullmatch(cell) is not None


def is_missing_attribute(value: object) -> bool:
    """Return whether an attribute's `value` is null, NaN or infinite. JSON cannot represent NaN or infinity."""
    return value is None or (isinstance(value, float) and not math.isfinite(value))
