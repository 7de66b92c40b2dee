"""Serializers with fixed keys for all that is stored or hashed, so that a Python name is never part of a format."""

from collections.abc import Container, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, Protocol


class Serializer[T](Protocol):
    """Converts records of type `T` to and from JSON objects."""

    def serialize(self, record: T, /) -> dict[str, Any]:
        """Return `record` as a JSON object."""

    def deserialize(self, content: Mapping[str, Any], /) -> T:
        """Return the record that `serialize` converted to `content`."""


class RecordSerializer[T]:
    """Converts a dataclass to and from a JSON object.

    Each keyword is a stored key. Its value is the field's name, or for a nested record, that name and its serializer.
    The constructor raises `TypeError` unless the keywords cover exactly the fields of `record_type`.
    """

    def __init__(self, record_type: type[T], /, **keys: str | tuple[str, Serializer[Any]]) -> None:
        """Store the mapping `keys` from JSON keys to fields. Raise `TypeError` unless it covers `record_type`."""
        self._record_type = record_type
        self._keys = {key: (value, None) if isinstance(value, str) else value for key, value in keys.items()}
        assert is_dataclass(record_type)
        unmatched = {field.name for field in fields(record_type)} ^ {name for name, _ in self._keys.values()}
        if unmatched:
            raise TypeError(f"The fields of {record_type.__name__} and its serializer differ in {sorted(unmatched)}.")

    def serialize(self, record: T) -> dict[str, Any]:
        """Return the fields of `record` under their stored keys."""
        content = {}
        for key, (name, nested) in self._keys.items():
            value = getattr(record, name)
            content[key] = nested.serialize(value) if nested and value is not None else value
        return content

    def deserialize(self, content: Mapping[str, Any]) -> T:
        """Return the record that `content` describes. A missing key leaves its field at the default."""
        values = {
            name: nested.deserialize(content[key]) if nested and content[key] is not None else content[key]
            for key, (name, nested) in self._keys.items()
            if key in content
        }
        return self._record_type(**values)


def serialize_settings(settings: Any, keys: Mapping[str, str], excluded: Container[str] = ()) -> dict[str, Any]:
    """Return the values of the dataclass `settings` that go into a hash.

    `keys` maps the keys of format 1 to field names, and those are always included. Any other field that is not in
    `excluded` is included only where it differs from its default, so that adding a setting changes no existing hash.
    """
    defaults = type(settings)()
    added = [field.name for field in fields(settings) if field.name not in keys.values() and field.name not in excluded]
    changed = {name: name for name in added if getattr(settings, name) != getattr(defaults, name)}
    return {key: getattr(settings, name) for key, name in {**keys, **changed}.items()}
