"""Registered models in MLflow: their versions, tags and aliases."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from crossray.errors import UserError
from crossray.registry.client import get_artifact_destination, get_mlflow_client, iterate_search_results
from crossray.registry.version_records import read_model_ids, record_versions
from crossray.storage import StoragePath, acquire_shared_lock, download_to_cache, write_directory
from crossray.workspace import Workspace, validate_model_name

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion

CHAMPION_ALIAS = "champion"
PRETRAINED_METHOD = "untuned"  # the tag `method` of a version that was registered without fine-tuning

# The tags of a version.
RUN_KEY_TAG = "crossray.run_key"  # the hash of its training settings and data
DATASET_TAG = "crossray.dataset"  # the name of its training dataset's directory in the workspace
INITIAL_MODEL_TAG = "crossray.start"  # the directory of the model that it was fine-tuned from
GRAPHS_TAG = "crossray.graphs"  # the int8 graphs that ran its frozen layers, as JSON
VALIDATION_RECALL_TAG = "validation_mean_recall"
TEST_RECALL_TAG = "test_mean_recall"

# Crossray itself is not on PyPI, so a requirement of that name could install another party's package.
_REQUIREMENTS = """\
# Install Crossray from its source as well.
mlflow
numpy
pillow
safetensors
torch
transformers
"""


def register_version(workspace: Workspace, name: str, directory: StoragePath, run_id: str, tags: dict[str, str]) -> int:
    """Register the model in `directory` as a new version of `name` with `tags`, and return the version's number.

    The MLflow run `run_id` is renamed after the version, as in `shop/3`. The files are stored without pickle, as a
    logged model: `mlflow gc` deletes a deleted run's artifacts, but spares a logged model that a version uses.
    """
    from mlflow.exceptions import MlflowException

    client = get_mlflow_client(workspace)
    source, model_id = _log_model(workspace, name, directory, run_id)
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    # MLflow numbers a recreated model from 1 again, and a client's pin on `name/1` would then match other vectors.
    # Versions are therefore created and deleted until one has a number that was never used.
    highest_used_number = max(read_model_ids(workspace, name), default=0)
    while True:
        number = int(client.create_model_version(name, source, run_id, tags, model_id=model_id).version)
        if number > highest_used_number:
            break
        client.delete_model_version(name, str(number))
    record_versions(workspace, name, {number: model_id})
    client.update_run(run_id, name=f"{name}/{number}")
    return number


def _log_model(workspace: Workspace, name: str, directory: StoragePath, run_id: str) -> tuple[str, str]:
    """Store `directory` as a logged model of the run `run_id`, with MLflow's metadata. Return its URI and its id."""
    from mlflow import pyfunc
    from mlflow.models import Model

    client = get_mlflow_client(workspace)
    experiment_id = client.get_run(run_id).info.experiment_id
    logged_model = client.create_logged_model(experiment_id, "model", run_id)
    metadata = Model(artifact_path="model", run_id=run_id, model_id=logged_model.model_id)
    pyfunc.add_to_model(metadata, loader_module="crossray.registry.pyfunc")
    destination = get_artifact_destination(workspace, name, logged_model.artifact_location)
    with tempfile.TemporaryDirectory() as metadata_directory:
        metadata.save(str(Path(metadata_directory, "MLmodel")))
        Path(metadata_directory, "requirements.txt").write_text(_REQUIREMENTS)
        for source_directory in (str(download_to_cache(directory)), metadata_directory):
            if destination:
                with write_directory(acquire_shared_lock(destination)) as local_directory:
                    shutil.copytree(source_directory, local_directory, dirs_exist_ok=True)
            else:
                client.log_model_artifacts(logged_model.model_id, source_directory)
    client.finalize_logged_model(logged_model.model_id, "READY")
    return destination.as_uri() if destination else logged_model.artifact_location, logged_model.model_id


def list_versions(workspace: Workspace, name: str) -> list[ModelVersion]:
    """Return the versions of the model `name`, oldest first."""
    search_filter = f"name = '{validate_model_name(name)}'"
    versions = iterate_search_results(get_mlflow_client(workspace).search_model_versions, search_filter)
    return sorted(versions, key=lambda version: int(version.version))


def require_versions(workspace: Workspace, name: str) -> list[ModelVersion]:
    """Return the versions of the model `name`, oldest first. Raise `UserError` if it has none."""
    versions = list_versions(workspace, name)
    if not versions:
        models = get_mlflow_client(workspace).search_registered_models(max_results=20)
        hint = f"; there are: {', '.join(model.name for model in models)}" if models else ""
        raise UserError(f"No model named {name!r} is registered{hint}.")
    return versions


def list_all_versions(workspace: Workspace) -> list[ModelVersion]:
    """Return the versions of all models in the registry."""
    return list(iterate_search_results(get_mlflow_client(workspace).search_model_versions))


def get_aliases(workspace: Workspace, name: str) -> dict[str, int]:
    """Return the version number that each alias of the model `name` points to."""
    aliases = get_mlflow_client(workspace).get_registered_model(name).aliases
    return {alias: int(number) for alias, number in aliases.items()}


def get_champion_version(workspace: Workspace, name: str) -> int | None:
    """Return the version number with the alias `champion` (the served one) of the model `name`, or None."""
    return get_aliases(workspace, name).get(CHAMPION_ALIAS)


def find_version_by_run_key(workspace: Workspace, name: str, key: str) -> int | None:
    """Return the oldest version number of `name` whose training settings and data hash to `key`, or None."""
    versions = list_versions(workspace, name)
    return next((int(version.version) for version in versions if version.tags.get(RUN_KEY_TAG) == key), None)


def get_version(workspace: Workspace, name: str, number_or_alias: int | str) -> ModelVersion:
    """Return the version `number_or_alias` of the model `name`. Raise `UserError` if there is no such version."""
    versions = {int(version.version): version for version in require_versions(workspace, name)}
    if isinstance(number_or_alias, str):
        number = get_aliases(workspace, name).get(number_or_alias)
        if number is None:
            is_champion = number_or_alias == CHAMPION_ALIAS
            hint = f"; set it with `crossray promote {name}/{max(versions)}`" if is_champion else ""
            raise UserError(f"{name} has no alias {number_or_alias!r}{hint}.")
        return versions[number]
    if number_or_alias not in versions:
        raise UserError(f"{name} has no version {number_or_alias}; its latest is {max(versions)}.")
    return versions[number_or_alias]
