"""The arguments and options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from crossray_jobs.options import DataOptions

DATA_OPTIONS = tuple(DataOptions.__annotations__)
TRAINING_OPTIONS = ("method", "base", "epochs", "workers")
INDEX_OPTIONS = ("attributes", "allow_drop")
SERVING_OPTIONS = ("host", "port", "public")

DataArgument = Annotated[
    str, Argument(metavar="DATA", help="A directory, file, pattern or s3:// URL of images, parquet, tar or a table.")
]
ModelArgument = Annotated[str, Argument(metavar="MODEL", help="name/3, name@alias, a Hugging Face id or a directory.")]
NameArgument = Annotated[str, Argument(metavar="NAME", help="The name of a registered model.")]
NameOption = Annotated[str, Option("--name", help="The name to register the model under.")]
VerboseOption = Annotated[bool, Option("--verbose", help="Show tracebacks, retries and Ray's logs.")]


@dataclass(frozen=True)
class SharedOptions:
    """The parsed values of the shared options of one command. `setting_options` is keyed by option name."""

    as_json: bool
    verbose: bool
    config_file: Path | None
    assignments: list[str]
    setting_options: dict[str, Any]


def _create_column_option(content: str) -> Any:
    """Return a Typer option for the name of the column that holds `content`, such as "captions"."""
    return Option(metavar="NAME", help=f"The column of {content}, or `none`.")


def declare_shared_options(
    method: Annotated[
        str | None, Option(help="contrastive (the default), selective, mutual, momentum, late, graph or module:Class.")
    ] = None,
    base: Annotated[
        str | None,
        Option(help="The model to start from. [default: google/siglip2-base-patch16-224; demo uses a smaller one]"),
    ] = None,
    epochs: Annotated[
        int | None, Option(help="The maximum number of epochs; 0 registers the base as it is. [default: 3]")
    ] = None,
    workers: Annotated[
        int | None, Option(help="The number of workers to wait for and use. [default: one per GPU, else one per node]")
    ] = None,
    attributes: Annotated[
        str | None, Option(metavar="A,B", help="The columns to return and filter by, or `none`. [default: as before]")
    ] = None,
    allow_drop: Annotated[
        bool | None, Option("--allow-drop", help="Allow more than a tenth of the indexed items to be dropped.")
    ] = None,
    host: Annotated[
        str | None, Option(help="A host other than loopback needs CROSSRAY_API_KEY or --public. [default: 127.0.0.1]")
    ] = None,
    port: Annotated[int | None, Option(help="The port to listen on. [default: 8000]")] = None,
    public: Annotated[
        bool | None, Option("--public", help="Let anyone who can reach the service use it without a key.")
    ] = None,
    images: Annotated[
        str | None, Option(metavar="DIRECTORY", help="The directory that the data's image paths are relative to.")
    ] = None,
    rescan: Annotated[
        bool | None, Option("--rescan", help="Read every file again, even if it seems unchanged.")
    ] = None,
    encoding: Annotated[str | None, Option(help="The encoding of the data's text files. [default: utf-8]")] = None,
    image_column: Annotated[str | None, _create_column_option("images or their paths")] = None,
    caption_column: Annotated[str | None, _create_column_option("captions")] = None,
    id_column: Annotated[str | None, _create_column_option("ids")] = None,
    label_column: Annotated[str | None, _create_column_option("class labels")] = None,
    group_column: Annotated[str | None, _create_column_option("groups")] = None,
    split_column: Annotated[str | None, _create_column_option("splits")] = None,
    config: Annotated[Path | None, Option("--config", help="A YAML job file with settings.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting, such as training.batch_size=128.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
    verbose: VerboseOption = False,
) -> None:
    """Declare every shared option to Typer. `create_command_class` attaches a subset of them to each command."""


def format_data_options(options: SharedOptions) -> list[str]:
    """Return the command-line arguments that reproduce the job file and the data settings in `options`."""
    argv = ["--config", str(options.config_file)] if options.config_file else []
    for assignment in options.assignments:
        key = assignment.partition("=")[0].strip()
        if key.startswith("data.") or key in (*DATA_OPTIONS, "regions_column", "layout", "max_reject_rate"):
            argv += ["--set", assignment]
    for name in DATA_OPTIONS:
        if isinstance(value := options.setting_options.get(name), str):
            argv += [f"--{name.replace('_', '-')}", value]
    return argv
