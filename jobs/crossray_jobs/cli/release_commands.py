"""The commands that index, promote and maintain releases."""

from typing import Annotated

import typer
from typer import Argument, Option

import crossray_jobs
from crossray_jobs.cli.lifecycle import run_command
from crossray_jobs.cli.options import DataArgument, NameArgument

VersionArgument = Annotated[str, Argument(metavar="NAME/VERSION", help="A registered version: name/3 or name@alias.")]
IdsArgument = Annotated[list[str], Argument(metavar="ID...", help="The ids of items or groups.")]
GroupOption = Annotated[bool, Option("--group", help="Every ID names a group.")]
ItemOption = Annotated[bool, Option("--item", help="Every ID names an item.")]


def build_index(ctx: typer.Context, model: VersionArgument, data: DataArgument) -> None:
    """Build or refresh the index of a version."""
    with run_command(ctx) as (context, writer):
        result = crossray_jobs.build_index(model, data, settings=context.settings)
        writer.write_result(result.to_dict())
        from crossray.registry.versions import get_champion_version

        if writer.as_json or get_champion_version(context.workspace, result.name) == result.version:
            writer.suggest_command("search it", "search", result.name, "--text", "QUERY")
        else:
            writer.suggest_command("make it the champion", "promote", f"{result.name}/{result.version}")


def promote_version(
    ctx: typer.Context,
    model: VersionArgument,
    data: Annotated[
        str | None,
        Option("--data", metavar="DATA", help="The data to evaluate on. [default: the test split of its dataset]"),
    ] = None,
    force: Annotated[bool, Option("--force", help="Promote it even if it fails the gate's quality checks.")] = False,
) -> None:
    """Make a version the champion, if it passes the gate."""
    with run_command(ctx) as (context, writer):
        result = crossray_jobs.promote_version(model, data=data, force=force, settings=context.settings)
        writer.write_result(result.to_dict())
        writer.suggest_command("start a service, unless one is running", "serve", result.name)


def rollback_version(ctx: typer.Context, name: NameArgument) -> None:
    """Return to the previous champion."""
    with run_command(ctx) as (_, writer):
        writer.write_result(crossray_jobs.rollback_version(name).to_dict())
        writer.suggest_command("review the history", "status", name)


def show_status(ctx: typer.Context, name: NameArgument) -> None:
    """Show a model's versions, champion and promotion history."""
    with run_command(ctx) as (_, writer):
        result = crossray_jobs.get_status(name)
        writer.write_result(result.to_dict())
        latest = max(result.versions, key=lambda version: version.version)
        if latest.indexed_items is None:
            writer.suggest_command("index the latest version", "index", f"{name}/{latest.version}", "DATA")
        elif result.champion is None:
            writer.suggest_command("choose a champion", "promote", f"{name}/{latest.version}")


def remove_items(
    ctx: typer.Context, name: NameArgument, ids: IdsArgument, group: GroupOption = False, item: ItemOption = False
) -> None:
    """Remove items or groups from every release and from later training."""
    with run_command(ctx) as (_, writer):
        writer.write_result(crossray_jobs.remove_items(name, ids, group=group, item=item).to_dict())
        writer.suggest_command("to undo a removal", "restore", name, "ID")


def restore_items(
    ctx: typer.Context, name: NameArgument, ids: IdsArgument, group: GroupOption = False, item: ItemOption = False
) -> None:
    """Undo a removal."""
    with run_command(ctx) as (_, writer):
        writer.write_result(crossray_jobs.restore_items(name, ids, group=group, item=item).to_dict())
        writer.suggest_command("see how many items are still removed", "status", name)


def collect_garbage(
    ctx: typer.Context, dry_run: Annotated[bool, Option("--dry-run", help="List the directories only.")] = False
) -> None:
    """Delete the files that no release, rollback or running job needs."""
    with run_command(ctx) as (_, writer):
        result = crossray_jobs.collect_garbage(dry_run=dry_run)
        writer.write_result(result.to_dict())
        if dry_run and result.folders:
            writer.suggest_command("delete them", "gc")
