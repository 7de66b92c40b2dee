"""File signatures: metadata that shows whether a file has changed, without reading its content."""

import os
from collections.abc import Hashable

from crossray.storage.paths import StoragePath
from crossray.storage.s3.path import ObjectStat

FileSignature = tuple[int, str]  # the size in bytes, and the timestamps or the ETag


def compute_file_signature(status: os.stat_result | ObjectStat) -> FileSignature:
    """Return the signature in the `stat()` result `status`: the size, and the timestamps or the S3 ETag.

    A local file's signature has both timestamps: a copy can preserve the mtime, but nothing can preserve the ctime.
    Signatures are hashed into the keys of datasets and converted models, so their format must not change.
    """
    if isinstance(status, ObjectStat):
        return status.st_size, status.etag
    return status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}"


def read_file_signature(file: StoragePath) -> FileSignature:
    """Return the size and the timestamps or ETag of `file`. Raise `FileNotFoundError` if it does not exist."""
    return compute_file_signature(file.stat())


def read_change_token(file: StoragePath) -> Hashable:
    """Return a value that changes whenever `write_atomically` replaces `file`, as a key for an in-memory cache.

    For a local file, the value includes the inode, which distinguishes two writes with the same mtime. It must not be
    stored. Raise `FileNotFoundError` if `file` does not exist.
    """
    status = file.stat()
    return status if isinstance(status, ObjectStat) else (status.st_ino, status.st_mtime_ns, status.st_size)
