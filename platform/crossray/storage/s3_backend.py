"""The storage backend for S3."""

import posixpath
import re
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from crossray.logs import log_suppressed
from crossray.storage.paths import get_relative_name
from crossray.storage.s3.client import AccessDeniedError, map_concurrently
from crossray.storage.s3.leases import Lease, is_lease_active, verify_locks
from crossray.storage.s3.path import ObjectStat, S3Path
from crossray.storage.signatures import FileSignature, compute_file_signature

_COMMIT_MARKER = ".whole"


class S3Backend:
    """Implements `StorageBackend` with commit markers for atomicity and leases for locks.

    Every write first verifies this process's leases, so a process that has lost a lock publishes nothing.
    """

    lock_poll_seconds = 0.5
    max_read_gap_bytes: int | None = 2**18  # reading a shorter gap is faster than sending another request

    def __init__(self) -> None:
        """Start with empty caches of object metadata and directory listings."""
        self._cached_stats: dict[str, ObjectStat] = {}  # by URL
        self._cached_names: dict[S3Path, list[str]] = {}  # by directory

    def write_atomically(self, file: S3Path, data: bytes) -> None:
        """Write `data` to `file` with one PUT, which is atomic."""
        verify_locks()
        file.write_bytes(data)

    @contextmanager
    def stage_directory(self, directory: S3Path) -> Iterator[S3Path]:
        """Empty `directory`, yield it, and write its commit marker last. S3 cannot rename a directory."""
        self.delete_directory(directory)
        yield directory
        self.write_atomically(directory / _COMMIT_MARKER, b"")

    def is_complete(self, directory: S3Path) -> bool:
        """Return whether `directory` is fully written: it has the marker object that `stage_directory` writes last."""
        return bool((directory / _COMMIT_MARKER).is_file())

    @contextmanager
    def write_directory(self, directory: S3Path) -> Iterator[Path]:
        """Yield a temporary local directory, and upload its files to `directory` if the block succeeds."""
        with tempfile.TemporaryDirectory(prefix="crossray-") as temporary_name:
            local_directory = Path(temporary_name)
            yield local_directory
            verify_locks()
            files = [
                parent / name for parent, _, names in local_directory.walk(on_error=_raise_error) for name in names
            ]
            map_concurrently(
                lambda file: (directory / file.relative_to(local_directory).as_posix()).upload_file(file),
                filter(Path.is_file, files),
            )

    def delete_directory(self, directory: S3Path) -> None:
        """Delete all objects under `directory`, starting with the one that marks it as fully written."""
        verify_locks()
        (directory / _COMMIT_MARKER).unlink()
        directory.delete_all()

    def create_private_directory(self, directory: S3Path) -> None:
        """Do nothing: a prefix is not created, and the bucket's policy controls access."""

    def link_or_copy(self, source: S3Path, target: S3Path) -> None:
        """Copy `source` to `target` within the server."""
        source.copy_to(target)

    @contextmanager
    def create_probe(self, directory: S3Path) -> Iterator[tuple[S3Path, bool]]:
        """Yield `directory` and whether it exists, which another machine compares with its own result.

        The same URL names the same prefix on every machine, so no test file is written.
        """
        yield directory, directory.exists()

    def try_lock(self, lock_file: S3Path) -> Callable[[], None] | None:
        """Lock `lock_file` without blocking. Return the function that releases it, or None if it is already locked."""
        lease = Lease.try_lock(lock_file)
        return lease.release if lease else None

    def acquire_shared_lock(self, directory: S3Path) -> Callable[[], None] | None:
        """Take a shared lock on `directory`. Return the function that releases it, or None if access is denied.

        This writes a reader's lease (an expiring lock object), and waits until no process has the exclusive lease. The
        reader and the deleter each write their lease before they look for the other's, so at least one sees the
        conflict.
        """
        with log_suppressed("Reading without a lock against `crossray gc`", AccessDeniedError):
            lease = Lease(directory.with_name(_get_reader_prefix(directory) + uuid.uuid4().hex), exclusive=False)
            while is_lease_active(_get_exclusive_lease_file(directory)):
                time.sleep(self.lock_poll_seconds)
            return lease.release
        return None

    @contextmanager
    def try_exclusive_lock(self, directory: S3Path) -> Iterator[bool]:
        """Yield whether this process got the exclusive lease on `directory` and no reader's lease is active.

        A lease is an S3 object that acts as a lock, and expires unless its owner rewrites it.
        """
        lease = Lease.try_lock(_get_exclusive_lease_file(directory))
        try:
            yield lease is not None and not _has_active_readers(directory)
        finally:
            if lease:
                lease.release()

    def read_file_prefix(self, name: str, max_bytes: int) -> bytes:
        """Read up to `max_bytes` of the object at the URL `name` with one range request."""
        return S3Path.from_url(name).read_bytes(0, max_bytes)

    def read_ranges(self, file: S3Path, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Read all the ranges of `file` with one request that spans them."""
        start = offsets[0]
        span = file.read_bytes(start, offsets[-1] + sizes[-1] - start)
        return [span[offset - start : offset - start + size] for offset, size in zip(offsets, sizes, strict=True)]

    def map_reads[T, R](self, read: Callable[[T], R], requests: Iterable[T]) -> Iterable[R]:
        """Call `read` for each of `requests` in a thread pool."""
        return map_concurrently(read, requests)

    def open_for_arrow(self, file: S3Path) -> IO[bytes]:
        """Open `file` without read-ahead, because pyarrow buffers each column itself."""
        return file.open("rb", buffering=0)

    def require_readable(self, directory: S3Path) -> None:
        """Do nothing: an unreadable object already raises `StorageError` when it is read."""

    def list_file_sizes(self, directory: S3Path) -> dict[str, int]:
        """Return the sizes of the objects under `directory`, from an uncached listing."""
        return {name: status.st_size for name, status in directory.list_files().items()}

    def get_modification_time(self, directory: S3Path) -> float:
        """Return the latest modification time of the objects under `directory`."""
        times = [status.st_mtime for status in directory.list_files().values()]
        if not times:
            raise FileNotFoundError(f"{directory} does not exist.")
        return max(times)

    def get_free_bytes(self, directory: S3Path) -> None:
        """Return None: a bucket has no size limit."""

    def measure_freed_bytes(self, directory: S3Path, deleted_link_counts: Counter[int]) -> int:
        """Sum the sizes of the objects under `directory`. S3 has no hard links."""
        return sum(self.list_file_sizes(directory).values())

    def clear_listing_cache(self) -> None:
        """Discard the cached names and object metadata."""
        self._cached_stats.clear()
        self._cached_names.clear()

    def find_file_signature(self, name: str) -> FileSignature | None:
        """Return the size and ETag of the object at the URL `name` from a cached listing, or None if it is missing."""
        if name not in self._cached_stats:
            self.list_names(S3Path.from_url(name).parent)
        status = self._cached_stats.get(name)
        return compute_file_signature(status) if status else None

    def list_names(self, directory: S3Path) -> list[str]:
        """Return the names directly in `directory`. The first call lists it, and caches its objects' metadata."""
        if directory not in self._cached_names:
            entries = directory.list_entries()
            self._cache_stats(directory, {name: status for name, status in entries.items() if status})
            self._cached_names[directory] = list(entries)
        return self._cached_names[directory]

    def is_listed(self, path: S3Path) -> bool:
        """Return whether the cached listing of the parent of `path` has its name."""
        return path.name in self.list_names(path.parent)

    def get_listing_version(self, directory: S3Path) -> int:
        """Return the number of entries in `directory`, to detect changes. A prefix has no modification time."""
        return len(self.list_names(directory))

    def match_pattern(self, pattern: S3Path, is_hidden: Callable[[str], bool]) -> tuple[S3Path, list[S3Path]]:
        """Return the directory before the first wildcard of the glob `pattern`, and the matches that are not hidden."""
        if pattern.is_dir():
            return pattern, [pattern]
        if pattern.is_file():
            self._cache_stats(pattern.parent, {pattern.name: pattern.stat()})
            return pattern.parent, [pattern]
        root = S3Path(pattern.bucket, re.split(r"[*?[]", pattern.key)[0]).parent
        return root, [match for match in root.glob(get_relative_name(pattern, root)) if not is_hidden(match.name)]

    def walk_files(
        self, directory: S3Path, include_directory: Callable[[str], bool], include_file: Callable[[str], bool]
    ) -> Iterator[str]:
        """Yield the URL of each object under `directory`, skipping the names for which a predicate returns False.

        The objects come from one recursive listing, and their metadata is cached.
        """
        objects = directory.list_files()
        self._cache_stats(directory, objects)
        for relative_name in objects:
            *directory_names, file_name = relative_name.split("/")
            if include_file(file_name) and all(map(include_directory, directory_names)):
                yield f"{directory}/{relative_name}"

    def join_name(self, directory: S3Path, relative_name: str) -> str:
        """Return the normalized URL of `relative_name` in `directory`."""
        return str(directory / relative_name)

    def find_common_directory(self, directories: Sequence[S3Path]) -> S3Path | None:
        """Return the longest common prefix of `directories`, or None if they are in different buckets."""
        if len({directory.bucket for directory in directories}) > 1:
            return None
        return S3Path(directories[0].bucket, posixpath.commonpath([directory.key for directory in directories]))

    def create_path(self, name: str) -> S3Path:
        """Return the URL `name` as an `S3Path`."""
        return S3Path.from_url(name)

    def _cache_stats(self, directory: S3Path, objects: dict[str, ObjectStat]) -> None:
        """Cache the metadata in `objects`, whose names are relative to `directory`, under each object's URL."""
        self._cached_stats.update({f"{directory}/{name}": status for name, status in objects.items()})


def _raise_error(error: OSError) -> None:
    """Raise `error`. `Path.walk` would otherwise skip an unreadable directory silently."""
    raise error


def _get_exclusive_lease_file(directory: S3Path) -> S3Path:
    """Return the lock object `.NAME.claimed` beside `directory`, which a process holds while deleting it."""
    return directory.with_name(f".{directory.name}.claimed")


def _get_reader_prefix(directory: S3Path) -> str:
    """Return the name prefix of the lock objects that the readers of `directory` write beside it."""
    return f".{directory.name}.held-"


def _has_active_readers(directory: S3Path) -> bool:
    """Return whether any reader has an unexpired lock object for `directory`, deleting expired ones it finds."""
    for name in directory.parent.list_entries(_get_reader_prefix(directory)):
        lease_file = directory.with_name(name)
        if is_lease_active(lease_file):
            return True
        lease_file.unlink()
    return False
