"""Registers the commands, each with its help section, shared options and example."""

from collections.abc import Callable
from typing import Annotated

import typer

import crossray
from crossray.environment import configure_process
from crossray_jobs.cli import cluster_commands, model_commands, release_commands, service_commands
from crossray_jobs.cli.command_classes import SectionedGroup, create_command_class
from crossray_jobs.cli.options import DATA_OPTIONS, INDEX_OPTIONS, SERVING_OPTIONS, TRAINING_OPTIONS, VerboseOption

app = typer.Typer(
    cls=SectionedGroup,
    help="Fine-tune image-text models, and serve cross-modal search with them.",
    epilog="Run `crossray COMMAND --help` for a command's options and an example.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(requested: bool) -> None:
    """Print Crossray's version and exit, if `--version` was passed (`requested`)."""
    if requested:
        print(f"crossray {crossray.__version__}")
        raise typer.Exit


@app.callback()
def initialize_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print Crossray's version.")
    ] = False,
    verbose: VerboseOption = False,
) -> None:
    """Declare the global options, and set the process's environment variables before any command runs."""
    configure_process()


def _register_command(section: str, function: Callable[..., None], example: str, *option_names: str) -> None:
    """Register `function` in the help `section`, named by the first word of `example`, with `option_names`."""
    app.command(
        example.split()[0],
        cls=create_command_class(option_names),
        rich_help_panel=section,
        epilog=f"\b\nExample:\n  crossray {example}",  # \b turns off line wrapping
    )(function)


_register_command("Get started", service_commands.run_demo, "demo --port 8000", "base", "port")
_register_command(
    "Get started",
    service_commands.run_and_serve,
    "run products.csv --name shop --attributes brand,price",
    *TRAINING_OPTIONS,
    *INDEX_OPTIONS,
    *SERVING_OPTIONS,
    *DATA_OPTIONS,
)

_MODELS = "Data and models"
_register_command(_MODELS, model_commands.prepare_dataset, "prepare products.csv --id-column sku", *DATA_OPTIONS)
_register_command(
    _MODELS, model_commands.train_model, "train products.csv --name shop --epochs 3", *TRAINING_OPTIONS, *DATA_OPTIONS
)
_register_command(_MODELS, model_commands.evaluate_model, "evaluate shop/1 products.csv", *DATA_OPTIONS)
_register_command(_MODELS, model_commands.compare_models, "compare shop/1 shop/2 products.csv", *DATA_OPTIONS)
_register_command(_MODELS, model_commands.audit_dataset, "audit shop/1 products.csv --top 20", *DATA_OPTIONS)
_register_command(_MODELS, model_commands.embed_dataset, "embed shop/1 products.csv vectors", "workers", *DATA_OPTIONS)

_RELEASES = "Releases"
_register_command(
    _RELEASES,
    release_commands.build_index,
    "index shop/1 products.csv --attributes brand,price",
    "workers",
    *INDEX_OPTIONS,
    *DATA_OPTIONS,
)
_register_command(_RELEASES, release_commands.promote_version, "promote shop/2", "allow_drop", *DATA_OPTIONS)
_register_command(_RELEASES, release_commands.rollback_version, "rollback shop")
_register_command(_RELEASES, release_commands.show_status, "status shop")
_register_command(_RELEASES, release_commands.remove_items, "remove shop SKU-17 SKU-18")
_register_command(_RELEASES, release_commands.restore_items, "restore shop SKU-17")
_register_command(_RELEASES, release_commands.collect_garbage, "gc --dry-run")

_register_command("Search", service_commands.serve_model, "serve shop --port 8000", *SERVING_OPTIONS)
_register_command("Search", service_commands.search_index, 'search shop --text "red running shoes" -k 5')

_register_command("Clusters", cluster_commands.submit_command, "submit -- train s3://bucket/products --name shop")
_register_command("Clusters", cluster_commands.manage_jobs, "jobs logs crossray-train-1a2b3c4d --follow")
_register_command("Clusters", service_commands.deploy_model, "deploy shop", "port")
_register_command("Clusters", service_commands.undeploy_model, "undeploy shop")
