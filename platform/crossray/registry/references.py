"""Resolves a model reference to a directory in Crossray's format.

A reference is a registered version (`name/3`, `name@alias`, or `name` for its champion), a model directory, a
transformers checkpoint directory, or a Hugging Face id.
"""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlparse
from urllib.request import url2pathname

from crossray.errors import UserError
from crossray.logs import log_suppressed
from crossray.model.hub import download_hub_config
from crossray.model.spec import MODEL_MANIFEST_FILE
from crossray.registry.relocation import map_artifact_uri
from crossray.registry.versions import CHAMPION_ALIAS, get_version
from crossray.storage import (
    AccessDeniedError,
    StoragePath,
    acquire_lock,
    download_to_cache,
    get_relative_name,
    hash_json,
    is_complete,
    is_remote,
    link_or_copy,
    list_file_sizes,
    parse_path,
    read_file_signature,
    stage_directory,
    write_directory,
)
from crossray.workspace import Workspace

if TYPE_CHECKING:
    from crossray.model.dual_encoder import DualEncoder

_VERSION_REFERENCE = re.compile(r"(?P<name>[^/@\\]+)(?:/(?P<number>\d+)|@(?P<alias>[^/@]+))?")
_CHECKPOINT_CONFIG_FILE = "config.json"


@dataclass(frozen=True)
class ResolvedVersion:
    """A registered version, and the directory from which every node can load its model."""

    name: str
    number: int
    directory: StoragePath

    def __str__(self) -> str:
        return f"{self.name}/{self.number}"


def is_version_reference(reference: str) -> bool:
    """Return whether `reference` names a registered version. A model directory with that name takes precedence."""
    has_version_syntax = bool(_VERSION_REFERENCE.fullmatch(reference)) and not reference.startswith((".", "~"))
    return has_version_syntax and not _is_model_or_checkpoint(Path(reference))


def resolve_model_path(workspace: Workspace, reference: str) -> StoragePath:
    """Return the model directory for `reference`: a registered version, a directory or a Hugging Face id.

    A transformers checkpoint is converted on first use and stored in `workspace`. A model directory is copied into
    `workspace`, where every node can read it, unless both are local.
    """
    if is_version_reference(reference):
        return resolve_version(workspace, reference).directory
    path = parse_path(reference)
    if _has_model(path):
        if not is_remote(path) and not is_remote(workspace.root):
            return path.resolve()
        return _get_or_build_directory(
            workspace.lock_model_directory(compute_checkpoint_key(reference)),
            lambda output_directory: shutil.copytree(download_to_cache(path), output_directory, dirs_exist_ok=True),
        )
    is_checkpoint = (path / _CHECKPOINT_CONFIG_FILE).is_file()
    if not is_checkpoint and (reference.startswith((".", "~", "/")) or is_remote(reference)):
        raise UserError(
            f"{reference} is not a model directory: it has neither {MODEL_MANIFEST_FILE} nor {_CHECKPOINT_CONFIG_FILE}."
        )

    def convert_checkpoint() -> DualEncoder:
        """Import the transformers checkpoint at `reference` as a `DualEncoder`."""
        from crossray.model.pretrained import import_pretrained_model

        return import_pretrained_model(resolve_pretrained_source(reference) if is_checkpoint else reference)

    return get_or_build_model(workspace, compute_checkpoint_key(reference), convert_checkpoint)


def resolve_pretrained_source(reference: str) -> str:
    """Return `reference` in a form that transformers can load: a local directory or a Hugging Face id."""
    path = parse_path(reference)
    return str(download_to_cache(path).resolve()) if path.is_dir() else reference


def compute_checkpoint_key(reference: str) -> str:
    """Return a hash that changes when the directory or the Hugging Face model `reference` changes."""
    path = parse_path(reference).resolve()
    if _is_model_or_checkpoint(path):
        return hash_json(sorted((str(file), *read_file_signature(file)) for file in path.iterdir() if file.is_file()))
    config_file = download_hub_config(reference)
    revision = config_file.parent.name
    # Version 0.1.0 converted Chinese-CLIP with a context of 512 tokens. Every other conversion keeps its key.
    is_chinese_clip = json.loads(config_file.read_bytes()).get("model_type") == "chinese_clip"
    return hash_json(reference, revision, *(["context-52"] if is_chinese_clip else []))


def resolve_version(workspace: Workspace, reference: str) -> ResolvedVersion:
    """Return the version that `reference` names, and download its files into `workspace` if they are not reachable."""
    match = _VERSION_REFERENCE.fullmatch(reference)
    if not match:
        raise UserError(
            f"{reference} is not a registered version such as name/3 or name@champion. "
            f"To register a model without fine-tuning: crossray train DATA --name NAME --base {reference} --epochs 0"
        )
    number_or_alias = int(match["number"]) if match["number"] else match["alias"] or CHAMPION_ALIAS
    version = get_version(workspace, match["name"], number_or_alias)
    directory = _fetch_version_directory(workspace, str(version.source))
    if not _has_model(directory):
        raise UserError(f"{reference} is registered, but {version.source} holds no Crossray model.")
    return ResolvedVersion(version.name, int(version.version), directory)


def get_version_directory(workspace: Workspace, source: str) -> StoragePath:
    """Return the directory that holds, or will hold after a download, the model version with the URI `source`."""
    directory = _find_reachable_directory(workspace, source) or workspace.root / "models" / hash_json(source) / "model"
    backup_directory = get_backup_directory(workspace, source)
    if backup_directory and not _has_model(directory) and is_complete(backup_directory):
        return backup_directory / "model"
    return directory


def get_backup_directory(workspace: Workspace, source: str) -> StoragePath | None:
    """Return the directory for the backup of the version with the URI `source`, or None if it needs no backup.

    Format 1 stored a version among its run's artifacts, which `mlflow gc` deletes with the run.
    """
    path = map_artifact_uri(workspace, source)
    if path and path.name == "model":
        return workspace.root / "models" / hash_json(get_relative_name(path, workspace.root))
    return None


def get_or_build_model(workspace: Workspace, key: str, build: Callable[[], DualEncoder]) -> StoragePath:
    """Return the directory of the model `key` in `workspace`. If it is missing, call `build` and save the result."""

    def build_and_save(output_directory: Path) -> None:
        """Call `build`, and save the resulting model to `output_directory`."""
        from crossray.model.serialization import save_model

        save_model(build(), output_directory)

    return _get_or_build_directory(workspace.lock_model_directory(key), build_and_save)


def _has_model(directory: StoragePath) -> bool:
    """Return whether `directory` holds a model in Crossray's format, which has a `crossray.json`."""
    return (directory / MODEL_MANIFEST_FILE).is_file()


def _is_model_or_checkpoint(directory: StoragePath) -> bool:
    """Return whether `directory` holds a Crossray model or a transformers checkpoint."""
    return (directory / _CHECKPOINT_CONFIG_FILE).is_file() or _has_model(directory)


def _find_reachable_directory(workspace: Workspace, source: str) -> StoragePath | None:
    """Return the URI `source` as a path, if it is in the same kind of storage as `workspace`, and otherwise None.

    Every node can read such a path as it reads the workspace. A copy inside `workspace` takes precedence.
    """
    relocated = map_artifact_uri(workspace, source)
    if relocated and (relocated.as_uri() == source or _has_model(relocated)):
        return relocated
    if is_remote(workspace.root):
        return parse_path(source) if is_remote(source) else None
    return Path(url2pathname(urlparse(source).path)) if source.startswith("file:") else None


def _fetch_version_directory(workspace: Workspace, source: str) -> StoragePath:
    """Return the directory of the model version with the URI `source`, after downloading or backing it up if needed."""

    def download_model(output_directory: Path) -> None:
        """Download the MLflow artifacts at `source` to `output_directory / "model"`."""
        from mlflow.artifacts import download_artifacts

        download_directory = output_directory / "download"
        model_name = download_artifacts(source, dst_path=str(download_directory), tracking_uri=workspace.tracking_uri)
        Path(model_name).rename(output_directory / "model")
        shutil.rmtree(download_directory, ignore_errors=True)

    directory = _find_reachable_directory(workspace, source)
    if directory is None:
        return _get_or_build_directory(workspace.lock_model_directory(hash_json(source)), download_model) / "model"
    backup_directory = get_backup_directory(workspace, source)
    if backup_directory and not is_complete(backup_directory) and _has_model(directory):
        _create_backup(directory, backup_directory)
    return get_version_directory(workspace, source)


def _create_backup(directory: StoragePath, backup_directory: StoragePath) -> None:
    """Link or copy the model in `directory` into `backup_directory`. In a read-only workspace, log a warning."""
    description = f"Cannot back up {directory}"
    with log_suppressed(description, AccessDeniedError, PermissionError), acquire_lock(backup_directory):
        if not is_complete(backup_directory):
            with stage_directory(backup_directory) as staging_directory:
                for name in list_file_sizes(directory):
                    target = staging_directory / "model" / name
                    target.parent.mkdir(parents=True, exist_ok=True)
                    link_or_copy(directory / name, target)


def _get_or_build_directory(directory: StoragePath, write_files: Callable[[Path], object]) -> StoragePath:
    """Return `directory`. If it is not complete, one process builds it by calling `write_files` on a local path."""
    if not is_complete(directory):
        with acquire_lock(directory):
            if not is_complete(directory):
                with stage_directory(directory) as staging_directory, write_directory(staging_directory) as local_path:
                    write_files(local_path)
    return directory
