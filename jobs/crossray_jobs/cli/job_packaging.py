"""Packages a command as a Ray job with the code and files that it needs, and checks its paths on the cluster."""

import importlib.util
import json
import logging
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from crossray import environment
from crossray.errors import UserError
from crossray.storage import is_remote
from crossray_jobs.cli.options import SharedOptions
from crossray_jobs.settings import JobSettings
from crossray_jobs.settings_loading import load_settings

# Set only in a submitted job. It lists the command's inputs that exist on the submitting machine.
LOCAL_PATHS_VARIABLE = "CROSSRAY_SUBMITTERS_PATHS"
_PACKAGES = ("crossray", "crossray_cluster", "crossray_jobs", "crossray_serve")
_OUTPUT_PARAMETERS = ("out", "plot")

logger = logging.getLogger(__name__)


def package_job(command_group: Any, argv: list[str], code_paths: list[Path], directory: Path) -> dict[str, Any]:
    """Copy everything that the command `argv` needs into `directory`, and return the arguments for `submit_job`.

    The command is first parsed by `command_group`, the root Typer command, so that a mistake fails before any upload.
    """
    parameters, options = _parse_command(command_group, argv)
    settings = load_settings(options.config_file, options.assignments, options.setting_options)
    for output_path in filter(None, map(parameters.get, _OUTPUT_PARAMETERS)):
        _validate_output_path(output_path)
    for name in environment.list_excluded_variables():
        logger.warning(f"{name} contains a password and is not sent; the job uses the nodes' value")
    method_modules = {
        name.partition(":")[0].partition(".")[0] for name in settings.training.method_weights if ":" in name
    }
    for source in (*map(_find_module_source, (*_PACKAGES, *method_modules)), *code_paths):
        _copy_code(source, directory)
    for name, file in (("config", options.config_file), ("image", parameters.get("image"))):
        if file:
            uploaded_name = f"{name}{Path(file).suffix}"
            shutil.copy(file, directory / uploaded_name)
            argv = _replace_option_value(argv, f"--{name}", uploaded_name)
    local_paths = json.dumps(_list_local_inputs(parameters, settings))
    variables = {**environment.pack_forwarded_variables(), LOCAL_PATHS_VARIABLE: local_paths}
    return {
        "entrypoint": shlex.join(["python", "-m", "crossray_jobs", *argv]),
        "runtime_env": {"working_dir": str(directory), "env_vars": variables},
        "metadata": {"crossray": shlex.join(argv)},
    }


def is_submitted_job() -> bool:
    """Return whether this process was started by `crossray submit`."""
    return LOCAL_PATHS_VARIABLE in os.environ


def validate_job_paths() -> None:
    """Raise `UserError` if an input of this submitted job exists on the submitting machine but not on this node."""
    for path in json.loads(os.environ[LOCAL_PATHS_VARIABLE]):
        if not (Path(path).is_absolute() and Path(path).exists()):
            raise UserError(
                f"{path} is on the machine that submitted this job, and the cluster does not have it. Copy it to S3, "
                "or use its absolute path in a directory that every node mounts."
            )


@contextmanager
def enter_private_working_directory() -> Iterator[None]:
    """Change to a temporary copy of the submitted job's working directory.

    Ray deletes and unpacks that directory again when another node starts on the same machine, and torch cannot be
    imported in a deleted working directory.
    """
    with tempfile.TemporaryDirectory(prefix="crossray-") as directory:
        shutil.copytree(Path.cwd(), directory, ignore=shutil.ignore_patterns(*_PACKAGES), dirs_exist_ok=True)
        with chdir(directory):
            yield


def _parse_command(command_group: Any, argv: list[str]) -> tuple[dict[str, Any], SharedOptions]:
    """Return the command's own parameters and its shared options, or raise `UserError` if `argv` is invalid."""
    name = argv[0] if argv else ""
    if name not in command_group.commands or name in ("submit", "jobs"):
        raise UserError(f"There is no command {name!r} to submit; write, for example: crossray submit -- status NAME")
    try:
        ctx = command_group.commands[name].make_context(name, argv[1:])
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export the class of its usage errors
            raise
        raise UserError(f"crossray {name}: {error.format_message()}") from None
    return dict(ctx.params), ctx.obj


def _validate_output_path(path: str) -> None:
    """Raise `UserError` if a submitted job's output `path` is relative, and warn if it is absolute and local."""
    if path.startswith("/"):
        logger.warning(f"{path} will be written on the cluster's head node, not here")
    elif not is_remote(path):
        raise UserError(f"{path} would be lost with the job's working directory on the cluster; use an s3:// URL.")


def _copy_code(source: Path, directory: Path) -> None:
    """Copy the module or package `source` into `directory`, without caches and hidden files."""
    if source.is_dir():
        ignored = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(source, directory / source.resolve().name, ignore=ignored, dirs_exist_ok=True)
    else:
        shutil.copy(source, directory)


def _replace_option_value(argv: list[str], option: str, value: str) -> list[str]:
    """Return `argv` with `value` for `option`, which may be written as `--option old` or as `--option=old`."""
    return [
        value if previous == option else f"{option}={value}" if argument.startswith(f"{option}=") else argument
        for previous, argument in pairwise(["", *argv])
    ]


def _find_module_source(module_name: str) -> Path:
    """Return the file of the module `module_name`, or its directory if it is a package."""
    spec = importlib.util.find_spec(module_name)
    if not (spec and (spec.origin or spec.submodule_search_locations)):
        raise UserError(f"The module {module_name} is not on this machine's PYTHONPATH, so it cannot be sent.")
    return Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])))


def _list_local_inputs(parameters: dict[str, Any], settings: JobSettings) -> list[str]:
    """Return the command's data and model arguments that are paths on this machine.

    A model argument counts only if its directory has a model's JSON file, since it could also be a registered name.
    """
    towers, gate = settings.towers, settings.gate
    models = [parameters.get("model"), *parameters.get("models", ()), settings.training.base, towers.image, towers.text]
    data = [parameters.get("data"), settings.data.images, gate.data, *(dataset.data for dataset in gate.guards)]
    local_data = [path for path in filter(None, data) if Path(path).expanduser().exists()]
    return local_data + [path for path in filter(None, models) if any(Path(path).expanduser().glob("c*.json"))]
