"""Prints a command's result, either as one JSON object or as text for a person."""

import json
import logging
import shlex
from dataclasses import dataclass
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table

_UNLIMITED_WIDTH = 1_000_000
# Text output omits these fields, since `interval` and `reason` say the same.
_JSON_ONLY_FIELDS = ("spread", "figures")
# These fields range from 0 to 1 and get three decimals. The other floats are percentages, and get two.
_FRACTION_FIELDS = ("score", "probability", "recall", "index_recall")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResultWriter:
    """Writes results to `stream`, which is the process's real standard output."""

    stream: TextIO
    as_json: bool

    def write_result(self, result: dict[str, Any]) -> None:
        """Print `result`. As text, a list becomes a table, whose rows are never wrapped in a file or a pipe."""
        if self.as_json:
            print(json.dumps(result), file=self.stream, flush=True)
            return
        width = None if self.stream.isatty() else _UNLIMITED_WIDTH
        console = Console(file=self.stream, width=width, markup=False, emoji=False, highlight=False)
        for name, value in result.items():
            if name in _JSON_ONLY_FIELDS:
                continue
            if isinstance(value, list) and all(isinstance(row, dict) for row in value):
                console.print(_build_table(value) if value else f"{name}: none")
            else:
                console.print(f"{name}: {_format_value(value, name)}", soft_wrap=True)

    def suggest_step(self, description: str) -> None:
        """Log `description` as the user's next step, unless the output is JSON."""
        if not self.as_json:
            logger.info(f"Next, {description}")

    def suggest_command(self, purpose: str, *argv: str) -> None:
        """Log the command `crossray *argv` as the next step for `purpose`, unless the output is JSON."""
        self.suggest_step(f"{purpose}: {shlex.join(['crossray', *argv])}")


def _build_table(rows: list[dict[str, Any]]) -> Table:
    """Return `rows` as a table, without the columns that are empty in every row."""
    column_names = [
        name for name in rows[0] if name not in _JSON_ONLY_FIELDS and any(row[name] not in (None, {}) for row in rows)
    ]
    table = Table(*(name.replace("_", " ") for name in column_names), box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(_format_value(row[name], name) for name in column_names))
    return table


def _format_value(value: Any, field_name: str) -> str:
    """Return `value` on one line. Control characters become spaces, so that a caption cannot inject escape codes."""
    if isinstance(value, dict):
        return ", ".join(f"{name} {_format_value(element, field_name)}" for name, element in value.items())
    if isinstance(value, tuple | list):
        return " / ".join(_format_value(element, field_name) for element in value)
    if isinstance(value, float):
        if field_name == "attributes":
            return str(value)
        return f"{value:.3f}" if field_name in _FRACTION_FIELDS else f"{value:.2f}"
    return "-" if value is None else "".join(character if character.isprintable() else " " for character in str(value))
