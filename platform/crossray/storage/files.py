"""Creating, copying, reading and measuring files and directories."""

from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from crossray.storage.backend import get_backend
from crossray.storage.paths import StoragePath


def create_private_directory(directory: StoragePath) -> None:
    """Create `directory`, if it is missing, with access for its owner only, and for its group under a setgid parent."""
    get_backend(directory).create_private_directory(directory)


def link_or_copy(source: StoragePath, target: StoragePath) -> None:
    """Hard-link or copy the file `source` to `target`. Both must be local, or both on S3."""
    backend = get_backend(source)
    assert get_backend(target) is backend, f"source={source} and target={target} have different storage backends"
    backend.link_or_copy(source, target)


def create_probe(directory: StoragePath) -> AbstractContextManager[tuple[StoragePath, bool]]:
    """Return a context manager that yields `(path, should_exist)`, to test whether another machine shares `directory`.

    That machine shares `directory` if `path.exists()` returns `should_exist` there, inside the block.
    """
    return get_backend(directory).create_probe(directory)


def read_file_prefix(name: str, max_bytes: int) -> bytes:
    """Return at most the first `max_bytes` of the file `name`. Raise `FileNotFoundError` if it is no regular file."""
    return get_backend(name).read_file_prefix(name, max_bytes)


def open_for_arrow(file: StoragePath) -> Path | IO[bytes]:
    """Return a source from which pyarrow reads `file` with random access."""
    return get_backend(file).open_for_arrow(file)


def require_readable(directory: StoragePath) -> None:
    """Raise `SystemFailure` for an unreadable file under `directory`. safetensors and globs report one as missing."""
    get_backend(directory).require_readable(directory)


def list_file_sizes(directory: StoragePath) -> dict[str, int]:
    """Return the size in bytes of every file under `directory`, by relative name. A missing directory has no files."""
    return get_backend(directory).list_file_sizes(directory)


def get_modification_time(directory: StoragePath) -> float:
    """Return when `directory` last changed, in seconds since the epoch."""
    return get_backend(directory).get_modification_time(directory)


def get_free_bytes(directory: StoragePath) -> int | None:
    """Return how many bytes can still be written to `directory`, or None if its store has no limit."""
    return get_backend(directory).get_free_bytes(directory)


def measure_freed_bytes(directory: StoragePath, deleted_link_counts: Counter[int]) -> int:
    """Return how many bytes deleting `directory` would free. A hard-linked file is freed with its last link.

    `deleted_link_counts` counts, by inode, the links that still exist but are to be regarded as deleted. This function
    adds the links under `directory` to it, so one counter gives the correct total for a dry run over many directories.
    """
    return get_backend(directory).measure_freed_bytes(directory, deleted_link_counts)
