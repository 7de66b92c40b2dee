"""Builds a job's settings from a job file or dictionary, `--set` assignments and options."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import yaml

from crossray.errors import UserError
from crossray.methods import METHODS, load_method_class
from crossray.release.settings import GateSettings
from crossray_jobs.options import SETTING_BY_OPTION
from crossray_jobs.settings import JobSettings
from crossray_jobs.settings_validation import list_setting_names, parse_settings

type SettingsSource = str | os.PathLike[str] | Mapping[str, Any] | JobSettings | None


def load_settings(
    source: SettingsSource = None,
    assignments: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> JobSettings:
    """Return the validated settings. `assignments` override `source`, and `options` override both.

    Args:
        source: The path of a YAML job file, or a dictionary. A dictionary can be nested like a job file, as in
            `{"training": {"epochs": 1}}`, or use the keys of `--set`, as in `{"training.epochs": 1}`.
        assignments: Strings of the form `section.key=value`.
        options: Values for the names in `SETTING_BY_OPTION`. A value of None is ignored.
        defaults: A dictionary of settings that all other arguments override.
    """
    values: dict[str, Any] = {}
    overrides = [_parse_assignment(assignment) for assignment in assignments]
    if isinstance(source, JobSettings):
        values = asdict(source)
    elif isinstance(source, Mapping):
        overrides[:0] = _flatten_sections(source)
    elif source is not None:
        values = _read_job_file(Path(source))
    for key, value in _flatten_sections(defaults or {}):
        _set_nested_value(values, _qualify_key(key), value, overwrite=False)
    for key, value in [*overrides, *_convert_options(options or {})]:
        _set_nested_value(values, _qualify_key(key), value)
    settings = parse_settings(JobSettings, values)
    for method_name in settings.methods:
        settings.get_method_settings(method_name)
    for key, _ in overrides:
        _reject_ambiguous_gate_key(settings, key)
    return settings


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    """Split `key=value`. The value stays a string for the schema to convert, so a column named 007 keeps its name."""
    key, separator, value = assignment.partition("=")
    if not separator:
        raise UserError(f"--set takes section.key=value, not {assignment!r}.")
    return key.strip(), None if value == "null" else value


def _flatten_sections(values: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    """Yield the entries of `values`, with each section replaced by its `section.key` entries."""
    for key, value in values.items():
        if key == "methods" and isinstance(value, Mapping):  # a custom method's name can contain dots
            yield key, {name: dict(method_values) for name, method_values in value.items()}
        elif key in list_setting_names(JobSettings) and isinstance(value, Mapping):
            yield from ((f"{key}.{name}", section_value) for name, section_value in value.items())
        else:
            yield key, value


def _convert_options(options: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    """Yield `(section.key, value)` for each of the keyword `options` that is set."""
    for name, value in options.items():
        if value is not None and not (name == "allow_drop" and value is False):
            yield SETTING_BY_OPTION[name], value


def _qualify_key(key: str) -> str:
    """Return `key` with its section, such as `training.epochs` for `epochs`, if exactly one section has it."""
    sections = [section.name for section in fields(JobSettings) if key in list_setting_names(section.type)]
    if len(sections) > 1:
        raise UserError(f"{key} could be {' or '.join(f'{section}.{key}' for section in sections)}.")
    return f"{sections[0]}.{key}" if sections else key


def _set_nested_value(values: dict[str, Any], dotted_key: str, value: Any, overwrite: bool = True) -> None:
    """Set `dotted_key`, such as `training.epochs`, to `value` in the nested dictionary `values`.

    An existing value is kept unless `overwrite` is true.
    """
    *sections, name = dotted_key.split(".")
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise UserError(f"Cannot set {dotted_key}: {section} is not a section.")
    if overwrite or name not in values:
        values[name] = os.fspath(value) if isinstance(value, os.PathLike) else value


def _reject_ambiguous_gate_key(settings: JobSettings, key: str) -> None:
    """Raise `UserError` if `key` has no section and names a setting of both the gate and a method in use.

    Otherwise a `margin` that was intended for a loss would loosen the gate.
    """
    if key not in list_setting_names(GateSettings):
        return
    for name in settings.training.method_weights:
        if name in METHODS and key in list_setting_names(load_method_class(name).Settings):
            raise UserError(f"{key} could be gate.{key} or methods.{name}.{key}.")


def _read_job_file(path: Path) -> dict[str, Any]:
    """Return the non-null sections of the YAML job file `path`. Raise `UserError` if it is unreadable or invalid."""
    try:
        content = yaml.load(path.read_bytes(), _UniqueKeyLoader)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the job file {path}: {error}") from None
    if not isinstance(content, dict | None):
        raise UserError(f"The job file {path} must contain sections such as `training:`.")
    return {section: values for section, values in (content or {}).items() if values is not None}


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects a repeated key, of which PyYAML would keep only the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Return the mapping for `node`, or raise `yaml.YAMLError` if it has a duplicate key."""
        line_by_key: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in line_by_key:
                raise yaml.YAMLError(f"the key {name!r} is on lines {line_by_key[name]} and {line}; merge the two.")
            line_by_key[name] = line
        return super().construct_mapping(node, deep)
