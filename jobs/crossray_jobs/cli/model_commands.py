"""The commands that prepare data, and train, evaluate and apply models."""

from typing import Annotated

import typer
from typer import Argument, Option

import crossray_jobs
from crossray_jobs.cli.lifecycle import run_command
from crossray_jobs.cli.options import DataArgument, ModelArgument, NameOption, format_data_options

SplitOption = Annotated[str, Option(help="The split to evaluate on: train, validation, test or all.")]


def prepare_dataset(ctx: typer.Context, data: DataArgument) -> None:
    """Validate and convert data. Other commands do this automatically."""
    with run_command(ctx) as (context, writer):
        result = crossray_jobs.prepare_dataset(data, settings=context.settings)
        writer.write_result(result.to_dict())
        writer.suggest_command("train a model", "train", data, "--name", "NAME", *format_data_options(ctx.obj))


def train_model(ctx: typer.Context, data: DataArgument, name: NameOption) -> None:
    """Train and register a version, or resume an interrupted run."""
    with run_command(ctx) as (context, writer):
        result = crossray_jobs.train_model(data, name=name, settings=context.settings)
        writer.write_result(result.to_dict())
        writer.suggest_command("build its index", "index", result.reference, data, *format_data_options(ctx.obj))


def evaluate_model(ctx: typer.Context, model: ModelArgument, data: DataArgument, split: SplitOption = "test") -> None:
    """Measure recall in both directions, and mAP if there are labels."""
    with run_command(ctx) as (context, writer):
        result = crossray_jobs.evaluate_model(model, data, split=split, settings=context.settings)
        writer.write_result(result.to_dict())
        argv = ("compare", "BASELINE", model, data, "--split", split, *format_data_options(ctx.obj))
        writer.suggest_command("compare it with another model", *argv)


def compare_models(
    ctx: typer.Context,
    models: Annotated[list[str], Argument(metavar="MODEL...", help="The models. Each is compared with the first.")],
    data: DataArgument,
    split: SplitOption = "test",
    plot: Annotated[str | None, Option(help="A .png, .svg or .pdf file to write. [default: in the workspace]")] = None,
) -> None:
    """Evaluate several models with confidence intervals, and plot them."""
    with run_command(ctx) as (context, writer):
        result = crossray_jobs.compare_models(models, data, split=split, plot=plot, settings=context.settings)
        writer.write_result(result.to_dict())
        writer.suggest_command("serve the best version", "promote", "NAME/VERSION")


def audit_dataset(
    ctx: typer.Context,
    model: ModelArgument,
    data: DataArgument,
    top: Annotated[int, Option(min=0, help="The number of mismatches to list.")] = 50,
    out: Annotated[str | None, Option(help="A new parquet file for all pairs. [default: in the workspace]")] = None,
) -> None:
    """List the captions that do not match their image."""
    with run_command(ctx) as (context, writer):
        result = crossray_jobs.audit_dataset(model, data, top=top, out=out, settings=context.settings)
        writer.write_result(result.to_dict())
        if result.flagged:
            writer.suggest_command("correct the captions, or stop serving an item", "remove", "NAME", "ID")


def embed_dataset(
    ctx: typer.Context,
    model: ModelArgument,
    data: DataArgument,
    out: Annotated[str, Argument(metavar="OUT", help="A directory for the parquet files.")],
) -> None:
    """Write the embeddings of every item as parquet."""
    with run_command(ctx) as (context, writer):
        writer.write_result(crossray_jobs.embed_dataset(model, data, out, settings=context.settings).to_dict())
        writer.suggest_step(f"read the embeddings in Python: pyarrow.parquet.read_table({out!r})")
