"""`StoragePath`: a file or a directory, on a local disk or on S3."""

import os
from pathlib import Path

from crossray.errors import UserError
from crossray.storage.s3.path import S3_SCHEME, S3Path

StoragePath = Path | S3Path

STAGING_SUFFIX = ".partial"  # ends the name of a file or directory that is being written or deleted


def parse_path(name: str | StoragePath) -> StoragePath:
    """Return the absolute path or the `S3Path` for a `name` that a user typed. Symbolic links stay unresolved."""
    if not isinstance(name, str):
        return name
    if is_remote(name):
        return S3Path.from_url(name)
    if "://" in name:
        raise UserError(f"{name} is a URL; give a path, or an s3:// address.")
    return Path(os.path.abspath(Path(name).expanduser()))


def is_remote(path: str | StoragePath) -> bool:
    """Return whether `path` is in an object store, and not in this machine's file system."""
    return path.startswith(S3_SCHEME) if isinstance(path, str) else isinstance(path, S3Path)


def get_relative_name(path: StoragePath, root: StoragePath) -> str:
    """Return the name of `path` relative to `root`, or its full name if it is outside `root`."""
    return str(path).removeprefix(f"{root}/")
