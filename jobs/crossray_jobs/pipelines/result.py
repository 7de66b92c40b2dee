"""The base class of the pipelines' results."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class PipelineResult:
    """A typed result. Its field names are the keys that the corresponding command prints with `--json`."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible values. An optional field that is None is omitted."""
        values = {field: getattr(self, field.name) for field in fields(self)}
        return {
            field.name: _serialize_value(value)
            for field, value in values.items()
            if value is not None or field.default is not None
        }


def _serialize_value(value: Any) -> Any:
    """Return `value` with each `PipelineResult`, also inside lists, converted to a dictionary."""
    if isinstance(value, list):
        return [_serialize_value(element) for element in value]
    return value.to_dict() if isinstance(value, PipelineResult) else value
