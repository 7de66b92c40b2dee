"""Converts nested dictionaries to settings dataclasses, with errors that name the setting."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from crossray.errors import UserError

_UNKNOWN_KEY_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")


def parse_settings[T](schema: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Return `values` as an instance of the dataclass `schema`, converting strings to the fields' types.

    Raises:
        UserError: A key is unknown or a value has the wrong type. The message puts `prefix` before the key.
    """
    try:
        settings: T = TypeAdapter(schema).validate_python(values, extra="forbid")
    except ValidationError as error:
        first_error = error.errors()[0]
        location = [str(part) for part in first_error["loc"]]
        if first_error["type"] in _UNKNOWN_KEY_ERRORS:
            raise UserError(_describe_unknown_key(schema, location, prefix)) from None
        key = ".".join(location[:2])
        raise UserError(f"{prefix}{key}: {first_error['msg']}, not {first_error['input']!r}.") from None
    return settings


def list_setting_names(schema: Any) -> list[str]:
    """Return the field names of `schema`, or an empty list if it is not a dataclass."""
    return [field.name for field in fields(schema)] if is_dataclass(schema) else []


def _describe_unknown_key(schema: type, location: list[str], prefix: str) -> str:
    """Return the error message for the unknown setting at the key path `location`, with the valid names nearby."""
    message = f"There is no setting {prefix}{'.'.join(location)}"
    if len(location) > 2:
        return f"{message}."
    section = get_type_hints(schema)[location[0]] if len(location) == 2 else schema
    return f"{message}; there are: {', '.join(list_setting_names(section))}."
