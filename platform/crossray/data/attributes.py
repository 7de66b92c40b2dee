"""Item attributes: converts the ones that a user selected from stored JSON to typed Arrow columns."""

import json
from typing import Any, Literal

import pyarrow as pa

from crossray.data.missing_values import is_missing_attribute
from crossray.errors import UserError

AttributeType = Literal["text", "number", "boolean"]
_ROWS_PER_BATCH = 65536


def infer_attribute_type(value: object) -> AttributeType:
    """Return the attribute type of one non-null Python `value`."""
    if isinstance(value, bool):
        return "boolean"
    return "text" if isinstance(value, str) else "number"


def get_attribute_type(column: pa.Array) -> AttributeType:
    """Return the attribute type of a `column` from `build_attribute_columns`."""
    if pa.types.is_boolean(column.type):
        return "boolean"
    return "text" if pa.types.is_string(column.type) else "number"


def build_attribute_columns(items: pa.Table, names: list[str]) -> dict[str, pa.Array]:
    """Return one typed column of `items` for each attribute in `names`, with null where an item has no value.

    A name matches in any letter case, and the result uses the spelling in `names`. Raise `UserError` if no item has an
    attribute, or if its values have different types.
    """
    if "label" in names:
        raise UserError("`label` cannot be one of the attributes, because hits and filters always include it.")
    if not names:
        return {}
    values_by_name: dict[str, list[Any]] = {name: [] for name in names}
    available_names: dict[str, None] = {}  # an ordered set
    for batch in items.select(["attributes"]).to_batches(_ROWS_PER_BATCH):
        for attributes in map(json.loads, batch["attributes"].to_pylist()):
            available_names |= dict.fromkeys(attributes)
            lowercase_attributes = {name.strip().lower(): value for name, value in attributes.items()}
            for name, values in values_by_name.items():
                value = attributes.get(name, lowercase_attributes.get(name.lower()))
                values.append(None if is_missing_attribute(value) else value)
    columns = {}
    for name, values in values_by_name.items():
        types = sorted({infer_attribute_type(value) for value in values if value is not None})
        if not types:
            raise UserError(
                f"No item has the attribute {name!r}. The available attributes are: "
                f"{', '.join(available_names) or 'none'}."
            )
        if len(types) > 1:
            raise UserError(f"The attribute {name!r} is {' for some items and '.join(types)} for others. Use one type.")
        try:
            columns[name] = pa.array(values)
        except (OverflowError, pa.ArrowInvalid):
            raise UserError(f"The attribute {name!r} has numbers too large for 64 bits. Store it as text.") from None
    return columns
