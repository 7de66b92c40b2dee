"""This machine's cache of files from S3, for the libraries that open only local files.

An entry is named after the ETags of its objects, so it is never stale. When the cache exceeds its size limit, the
least recently used entries are evicted.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from crossray.storage.atomic import delete_directory, stage_directory
from crossray.storage.files import list_file_sizes
from crossray.storage.hashing import hash_json
from crossray.storage.locks import acquire_lock
from crossray.storage.paths import StoragePath
from crossray.storage.s3.client import map_concurrently
from crossray.storage.shared_locks import acquire_shared_lock, try_exclusive_lock

_ENTRY_PREFIX = "crossray-copy-"  # eviction deletes nothing else, whatever the directory also holds
_EVICTION_LOCK_NAME = "room"  # shared with the other versions of Crossray on this machine
_DEFAULT_LIMIT_GIB = 20
_MIN_EVICTION_AGE_SECONDS = 60


def download_to_cache(source: StoragePath) -> Path:
    """Return a local path with the content of the file or directory `source`. A local `source` is returned as it is.

    A cached directory is protected from eviction by a shared lock. A cached file may be evicted after a minute, so
    open it immediately.
    """
    if isinstance(source, Path):
        return source
    objects = source.list_files()
    is_directory = bool(objects)
    source_directory = source if is_directory else source.parent
    objects = objects or {source.name: source.stat()}
    cache_directory = Path(os.environ.get("CROSSRAY_COPIES") or "~/.cache/crossray").expanduser()
    etags = {name: status.etag for name, status in objects.items()}
    entry = cache_directory / f"{_ENTRY_PREFIX}{hash_json(str(source), etags)}"
    if is_directory:
        acquire_shared_lock(entry)
    with acquire_lock(entry, quiet=True):
        if not entry.exists():
            _evict_entries(cache_directory, sum(status.st_size for status in objects.values()))
            with stage_directory(entry) as staging_directory:
                map_concurrently(
                    lambda name: (source_directory / name).download_file(staging_directory / _sanitize_key(name)),
                    objects,
                )
        entry.touch()
    return entry if is_directory else entry / source.name


def _sanitize_key(key: str) -> str:
    """Return `key` as a relative path that cannot leave its directory, even if it contains `..`."""
    return os.path.normpath(f"/{key}").lstrip("/")


def _evict_entries(cache_directory: Path, required_bytes: int) -> None:
    """Delete the least recently used downloads until `required_bytes` fit in the cache. Those in use are kept."""
    limit_bytes = float(os.environ.get("CROSSRAY_COPIES_GIB", _DEFAULT_LIMIT_GIB)) * 2**30
    with acquire_lock(cache_directory / _EVICTION_LOCK_NAME, quiet=True):
        entries = sorted(cache_directory.glob(f"{_ENTRY_PREFIX}*"), key=lambda entry: entry.stat().st_mtime)
        entry_sizes = {entry: sum(list_file_sizes(entry).values()) for entry in entries}
        excess_bytes = sum(entry_sizes.values()) + required_bytes - limit_bytes
        for entry in entries:
            if excess_bytes <= 0:
                return
            with try_exclusive_lock(entry) as is_unused, suppress(FileNotFoundError):
                if is_unused and time.time() - entry.stat().st_mtime > _MIN_EVICTION_AGE_SECONDS:
                    delete_directory(entry)
                    excess_bytes -= entry_sizes[entry]
