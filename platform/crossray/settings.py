"""Declares settings: dataclass fields that have a description and a valid range.

Example:
    @dataclass(frozen=True)
    class TrainingSettings:
        epochs: int = setting(3, "The maximum number of epochs.", minimum=0)

        def __post_init__(self) -> None:
            validate_settings(self, "training")
"""

import copy
import operator
from dataclasses import Field, dataclass, field, fields
from typing import Any

from crossray.errors import UserError

_METADATA_KEY = "crossray.setting"
_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "above": operator.gt, "below": operator.lt}


@dataclass(frozen=True)
class SettingMetadata:
    """What `setting` records about a field. `bounds` maps a comparison, such as "at least", to its limit."""

    description: str
    default_description: str | None
    bounds: dict[str, float]


def setting[T](
    default: T,
    description: str,
    *,
    default_description: str | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> T:
    """Declare a field of a settings dataclass.

    Args:
        default: The default value. Each instance gets its own copy of a list or dict.
        description: One or more full sentences, which the settings reference shows.
        default_description: What a `default` of None stands for, such as "one per GPU".
        minimum, maximum: Inclusive bounds, which `validate_settings` checks.
        above, below: Exclusive bounds.
    """
    limits = {"at least": minimum, "at most": maximum, "above": above, "below": below}
    bounds = {comparison: limit for comparison, limit in limits.items() if limit is not None}
    metadata = {_METADATA_KEY: SettingMetadata(description, default_description, bounds)}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def get_setting_metadata(settings_field: Field[Any]) -> SettingMetadata | None:
    """Return the metadata of `settings_field`, or None if it was not declared with `setting`."""
    return settings_field.metadata.get(_METADATA_KEY)


def validate_settings(settings: Any, section: str) -> None:
    """Raise `UserError` if a number in the dataclass `settings` is outside its bounds or is NaN.

    `section` is the prefix of the settings' names in a job file, such as "training".
    """
    for settings_field in fields(settings):
        metadata, value = get_setting_metadata(settings_field), getattr(settings, settings_field.name)
        if metadata is None or not isinstance(value, int | float):
            continue
        if not all(_COMPARISONS[comparison](value, limit) for comparison, limit in metadata.bounds.items()):
            valid_range = " and ".join(f"{comparison} {limit}" for comparison, limit in metadata.bounds.items())
            raise UserError(f"{section}.{settings_field.name} must be {valid_range}, not {value}.")
