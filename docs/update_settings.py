"""Regenerates the tables in settings.md from the descriptions of the settings. Run it after changing a setting."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from crossray.methods import METHODS, load_method_class
from crossray.settings import get_setting_metadata
from crossray_jobs.settings import JobSettings

PAGE = Path(__file__).with_name("settings.md")
_FIRST_GENERATED_HEADING = "## `data`"
_HEADING_AFTER_TABLES = "## Environment"


def render_page() -> str:
    """Return the content of settings.md with up-to-date tables."""
    tables = []
    for section in fields(JobSettings):
        if is_dataclass(section.type):
            tables.append(_render_table(section.name, section.type))
        else:
            tables += [_render_table(f"methods.{name}", load_method_class(name).Settings) for name in METHODS]
    page = PAGE.read_text()
    introduction = page[: page.index(_FIRST_GENERATED_HEADING)]
    return introduction + "".join(tables) + page[page.index(_HEADING_AFTER_TABLES) :]


def _render_table(section_name: str, settings_class: Any) -> str:
    lines = [f"## `{section_name}`", "", "| Setting | Default | Description |", "|---|---|---|"]
    defaults = settings_class()
    for field in fields(settings_class):
        metadata, default = get_setting_metadata(field), getattr(defaults, field.name)
        if metadata is None:
            raise ValueError(f"{section_name}.{field.name} has no description; declare it with `setting`.")
        default_text = metadata.default_description or ("none" if default in (None, []) else f"`{default}`")
        lines.append(f"| `{field.name}` | {default_text} | {metadata.description} |")
    return "\n".join(lines) + "\n\n"


if __name__ == "__main__":
    PAGE.write_text(render_page())
