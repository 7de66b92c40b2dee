"""Establishes that a version was deleted in MLflow.

A version's absence from the registry is not enough, because MLFLOW_TRACKING_URI may name the wrong registry. The
registry must also still know the version's logged model or run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from crossray.index.snapshot import Snapshot
from crossray.managed_directories import RUN_MODELS
from crossray.model.spec import MODEL_MANIFEST_FILE, ModelSpec
from crossray.registry.client import get_mlflow_client
from crossray.registry.version_records import read_model_ids
from crossray.registry.versions import list_all_versions
from crossray.storage import StoragePath
from crossray.workspace import Workspace

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion


def is_deleted_model(workspace: Workspace, directory: StoragePath, versions: Sequence[ModelVersion]) -> bool:
    """Return whether the model in `directory` was deleted: MLflow logged it, but none of `versions` refers to it.

    `versions` must be all versions in the registry.
    """
    client = get_mlflow_client(workspace)
    if directory.name == RUN_MODELS.name_pattern:  # RUN_ID/artifacts/model
        entity_id = run_id = directory.parent.parent.name
        if not _find_entity(client.get_run, run_id):
            return False
    else:  # MODEL_ID/artifacts
        entity_id = directory.parent.name
        logged_model = _find_entity(client.get_logged_model, entity_id)
        if not logged_model:
            return False
        run_id = str(logged_model.source_run_id)
    return not any(
        entity_id in str(version.source)
        or (str(version.source).startswith(("runs:", "models:")) and version.run_id == run_id)
        for version in versions
    )


def list_snapshots_of_deleted_versions(workspace: Workspace) -> Iterator[StoragePath]:
    """Yield the directory of the latest index snapshot of each model version that was deleted from the registry."""
    # The snapshots are listed first. Otherwise a version that is registered and indexed meanwhile would look deleted.
    snapshots = [
        snapshot
        for collection_directory in workspace.root.glob("indexes/*")
        for snapshot in Snapshot.list_latest_per_version(collection_directory)
    ]
    versions = list_all_versions(workspace)
    registered = {(version.name, int(version.version)) for version in versions}
    for snapshot in snapshots:
        name, number = snapshot.directory.parent.parent.name, int(snapshot.directory.parent.name)
        if (name, number) not in registered and _was_registered(workspace, name, number, snapshot, versions):
            yield snapshot.directory


def _was_registered(
    workspace: Workspace, name: str, number: int, snapshot: Snapshot, versions: Sequence[ModelVersion]
) -> bool:
    """Return whether the registry once had version `number` of `name`, which built the search index `snapshot`.

    A version of format 1 has no recorded model id, so its model is identified by the fingerprint in `snapshot`.
    """
    if model_id := read_model_ids(workspace, name).get(number):
        return bool(_find_entity(get_mlflow_client(workspace).get_logged_model, model_id))
    return any(
        ModelSpec.from_directory(manifest_file.parent).fingerprint == snapshot.manifest.inputs.model_fingerprint
        and is_deleted_model(workspace, manifest_file.parent, versions)
        for manifest_file in (workspace.artifacts_directory / name).glob(f"*/artifacts/model/{MODEL_MANIFEST_FILE}")
    )


def _find_entity[T](get_entity: Callable[[str], T], entity_id: str) -> T | None:
    """Return `get_entity(entity_id)`, or None if MLflow does not know `entity_id`."""
    from mlflow.exceptions import MlflowException

    try:
        return get_entity(entity_id)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        return None
