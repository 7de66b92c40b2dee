"""Writes and deletions that a crash cannot leave half done, and JSON manifests with a format version."""

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from crossray.errors import UserError
from crossray.storage.backend import get_backend
from crossray.storage.paths import StoragePath


def write_atomically(path: StoragePath, data: bytes) -> None:
    """Write `data` to the file `path`. A reader sees either the old content or all of `data`."""
    get_backend(path).write_atomically(path, data)


def write_manifest(path: StoragePath, format_version: int, content: dict[str, Any]) -> None:
    """Write `content` atomically to `path` as a JSON object whose key `format` is `format_version`."""
    write_atomically(path, json.dumps({"format": format_version, **content}, indent=1).encode())


def read_manifest(path: StoragePath, format_version: int) -> dict[str, Any]:
    """Return the content that `write_manifest` wrote to `path`. Raise `UserError` for another `format_version`."""
    content: dict[str, Any] = json.loads(path.read_bytes())
    stored_version = content.pop("format")
    if stored_version != format_version:
        raise UserError(
            f"{path} has format {stored_version} and this Crossray reads format {format_version}: upgrade Crossray."
        )
    return content


def stage_directory[P: StoragePath](directory: P) -> AbstractContextManager[P]:
    """Return a context manager that yields an empty staging directory, and commits it as `directory` on success.

    `is_complete(directory)` is true only after the commit. Call `acquire_lock(directory)` first if another process
    may build the same directory.
    """
    return get_backend(directory).stage_directory(directory)


def is_complete(directory: StoragePath) -> bool:
    """Return whether `directory` was fully written, that is, whether `stage_directory` has committed it."""
    return get_backend(directory).is_complete(directory)


def find_latest_complete(parent: StoragePath) -> StoragePath | None:
    """Return the fully written subdirectory of `parent` with the highest zero-padded number as its name, or None."""
    directories: list[StoragePath] = list(parent.glob("[0-9]*"))
    return next(filter(is_complete, sorted(directories, key=str, reverse=True)), None)


def write_directory(directory: StoragePath) -> AbstractContextManager[Path]:
    """Return a context manager that yields a local directory whose files are in `directory` when the block ends.

    It is for libraries that write only to local paths. It is not atomic unless it is inside `stage_directory`.
    """
    return get_backend(directory).write_directory(directory)


def delete_directory(directory: StoragePath) -> None:
    """Delete `directory` if it exists. An interrupted deletion leaves nothing that passes `is_complete`."""
    get_backend(directory).delete_directory(directory)
