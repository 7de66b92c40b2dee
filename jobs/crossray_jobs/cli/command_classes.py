"""Typer classes for commands with shared options, and for a help page that lists the commands in sections."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from crossray_jobs.cli.options import SharedOptions, declare_shared_options
from crossray_jobs.options import SETTING_BY_OPTION


class SectionedGroup(TyperGroup):
    """Lists the commands under their `rich_help_panel` titles, which Typer does only in its slower Rich output."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Write the command list to the help `formatter`, with one section for each `rich_help_panel` title."""
        sections = defaultdict(list)
        for name, command in self.commands.items():
            assert isinstance(command, TyperCommand)
            sections[command.rich_help_panel].append((name, command.get_short_help_str(limit=100)))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def create_command_class(setting_option_names: Sequence[str]) -> type[TyperCommand]:
    """Return a Typer command class with the extra options `--json`, `--verbose` and `setting_option_names`.

    A command with setting options also gets `--config` and `--set`. The command's function finds the values of all
    these options in `ctx.obj`, as `SharedOptions`.
    """
    names = [*setting_option_names, *(("config", "assignments") if setting_option_names else ()), "json", "verbose"]

    class CommandWithSharedOptions(TyperCommand):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            """Create the command, and append the shared options in `names` to its parameters."""
            super().__init__(*args, **kwargs)
            self.params += [_build_shared_parameters()[name] for name in names]

        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            """Parse `args`, move the shared options from `ctx.params` to `ctx.obj`, and return the unparsed rest."""
            remaining_args = super().parse_args(ctx, args)
            values = {name: ctx.params.pop(name) for name in names}
            ctx.obj = SharedOptions(
                as_json=values["json"],
                verbose=values["verbose"] or bool(ctx.parent and ctx.parent.params["verbose"]),
                config_file=Path(values["config"]) if values.get("config") else None,
                assignments=list(values.get("assignments") or ()),
                setting_options={name: value for name, value in values.items() if name in SETTING_BY_OPTION},
            )
            return remaining_args

    return CommandWithSharedOptions


@cache
def _build_shared_parameters() -> dict[str | None, Any]:
    """Return Typer's parameter object for each argument of `declare_shared_options`, by name."""
    declarations = typer.Typer(add_completion=False, rich_markup_mode=None)
    declarations.command()(declare_shared_options)
    return {parameter.name: parameter for parameter in typer.main.get_command(declarations).params}
