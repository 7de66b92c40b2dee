"""The workspace's record of the version numbers that a model name has had. It outlasts deletions in MLflow."""

from crossray.storage import StoragePath, acquire_lock, read_manifest, write_manifest
from crossray.workspace import Workspace

_FORMAT_VERSION = 1


def read_model_ids(workspace: Workspace, name: str) -> dict[int, str | None]:
    """Return the id of the logged model of each version that `name` has had, by version number.

    The id is None for a version of format 1, which has no logged model.
    """
    record_file = _get_record_file(workspace, name)
    model_ids = read_manifest(record_file, _FORMAT_VERSION)["model_ids"] if record_file.is_file() else {}
    index_directories = workspace.get_collection_directory(name).glob("[0-9]*")
    indexed_numbers = [directory.name for directory in index_directories if directory.name.isdecimal()]
    return {int(number): model_ids.get(number) for number in (*indexed_numbers, *model_ids)}


def record_versions(workspace: Workspace, name: str, new_model_ids: dict[int, str]) -> None:
    """Add `new_model_ids` (MLflow model ids by version number) to the file of all versions that `name` has had.

    Version numbers that appear only as index directories are added too.
    """
    record_file = _get_record_file(workspace, name)
    with acquire_lock(record_file):
        write_manifest(record_file, _FORMAT_VERSION, {"model_ids": read_model_ids(workspace, name) | new_model_ids})


def _get_record_file(workspace: Workspace, name: str) -> StoragePath:
    """Return the JSON file that lists the version numbers that the model `name` has had."""
    return workspace.root / "versions" / f"{name}.json"
