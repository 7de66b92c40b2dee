"""The commands that answer queries: locally, from a service in this process, or from one deployed on a cluster."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

import crossray_jobs
from crossray.errors import UserError
from crossray_jobs.cli.lifecycle import run_command
from crossray_jobs.cli.options import DataArgument, NameArgument, NameOption

logger = logging.getLogger(__name__)


def run_demo(ctx: typer.Context) -> None:
    """Fine-tune a model on generated sample images, and serve it."""
    from crossray_jobs import demo

    with run_command(ctx, demo.SETTINGS) as (context, writer):
        from crossray_jobs.cli import serving

        serving.validate_service_address(context)
        data_file = context.workspace.root / "demo" / demo.DATA_FILE_NAME
        if not data_file.exists():
            logger.info(f"Drawing {demo.DATA_DESCRIPTION}")
            demo.write_demo_data(data_file)
        name = demo.MODEL_NAME
        result = crossray_jobs.run_pipeline(
            str(data_file), name=name, allow_stale_index=True, settings=context.settings
        )
        recalls = _find_gate_recalls(name, result.champion)
        serving.serve_until_stopped(context, writer, name, demo.SAMPLE_QUERY, recalls)


def run_and_serve(
    ctx: typer.Context,
    data: DataArgument,
    name: NameOption,
    serve: Annotated[bool, Option(help="With --no-serve, the command ends after the promotion.")] = True,
) -> None:
    """Prepare, train, index, promote and serve, skipping what is done."""
    with run_command(ctx) as (context, writer):
        from crossray_jobs.cli import serving

        if serve:
            serving.validate_service_address(context)
        result = crossray_jobs.run_pipeline(data, name=name, allow_stale_index=serve, settings=context.settings)
        if serve:
            serving.serve_until_stopped(context, writer, name)
        else:
            writer.write_result(result.to_dict())
            writer.suggest_command("start a service, unless one is running", "serve", name)


def serve_model(ctx: typer.Context, name: NameArgument) -> None:
    """Serve a model's champion over HTTP, and follow its changes."""
    with run_command(ctx) as (context, writer):
        from crossray_jobs.cli import serving

        serving.serve_until_stopped(context, writer, name)


def deploy_model(ctx: typer.Context, name: NameArgument) -> None:
    """Start or update a model's service on a running cluster."""
    with run_command(ctx) as (context, writer):
        from crossray_jobs.cli import serving

        writer.write_result(serving.deploy_to_cluster(context, name))
        writer.suggest_command("to stop the service", "undeploy", name)


def undeploy_model(ctx: typer.Context, name: NameArgument) -> None:
    """Stop a deployed service."""
    with run_command(ctx) as (context, writer):
        from crossray_jobs.cli import serving

        serving.undeploy_from_cluster(context, name)
        writer.write_result({"name": name})
        writer.suggest_command("to start the service again", "deploy", name)


def search_index(
    ctx: typer.Context,
    name: NameArgument,
    text: Annotated[str | None, Option(help="Search by this text.")] = None,
    image: Annotated[Path | None, Option(exists=True, dir_okay=False, help="Search by this image file.")] = None,
    item: Annotated[str | None, Option(help="Search by the indexed item with this id.")] = None,
    keywords: Annotated[str | None, Option(help="Favor items that contain these words, such as a code.")] = None,
    target: Annotated[Literal["image", "text"], Option(help="The modality of the results.")] = "image",
    k: Annotated[int, Option("-k", "--k", min=1, help="The number of results.")] = 10,
    filter: Annotated[str, Option(metavar="JSON", help="A filter, as in the HTTP API.", show_default=False)] = "{}",
    distinct: Annotated[bool, Option(help="Return one result per group and per caption.")] = True,
) -> None:
    """Search a model's champion without starting a service."""
    with run_command(ctx) as (_, writer):
        result = crossray_jobs.search_index(
            name,
            text=text,
            image=image,
            item=item,
            keywords=keywords,
            target=target,
            k=k,
            filter=_parse_filter_option(filter),
            distinct=distinct,
        )
        writer.write_result(result.to_dict())
        writer.suggest_command("to answer queries over HTTP and in a browser", "serve", name)


def _parse_filter_option(text: str) -> dict[str, Any]:
    """Return the JSON object in `text`, the value of `--filter`. Raise `UserError` for anything else."""
    try:
        conditions = json.loads(text)
    except ValueError, RecursionError:
        conditions = None
    if not isinstance(conditions, dict):
        raise UserError(f"""--filter takes a JSON object, such as '{{"label": "Airport"}}', not {text[:100]!r}.""")
    return conditions


def _find_gate_recalls(name: str, version: int) -> dict[str, float]:
    """Return the mean recalls of the baseline and of `version` that its latest evaluated promotion recorded.

    Return an empty dict if no promotion of `version` has metrics.
    """
    from crossray.release.history import list_promotions
    from crossray.workspace import Workspace

    for record in reversed(list_promotions(Workspace.current(), name)):
        if record.version == version and record.changed_champion and record.metrics:
            before, after = record.metrics["baseline_mean_recall"], record.metrics["mean_recall"]
            return {"mean_recall_before": before, "mean_recall_after": after}
    return {}
