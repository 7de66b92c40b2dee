"""The operations that differ between a local disk and S3, and the selection of their implementation."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, Protocol

from crossray.storage.local_backend import LocalBackend
from crossray.storage.paths import StoragePath, is_remote
from crossray.storage.s3.path import S3Path
from crossray.storage.s3_backend import S3Backend
from crossray.storage.signatures import FileSignature


class StorageBackend[P](Protocol):
    """The storage operations for paths of type `P`. Callers use the functions that `crossray.storage` exports."""

    lock_poll_seconds: float  # the interval between two attempts to take a lock
    max_read_gap_bytes: int | None  # the longest gap between ranges that one `read_ranges` call may span; None for any

    # Writing (atomic.py and files.py).

    def write_atomically(self, file: P, data: bytes) -> None:
        """Write `data` to `file`, so that a reader sees either the old content or all of `data`."""

    def stage_directory(self, directory: P) -> AbstractContextManager[P]:
        """Return a context manager that yields an empty directory, and commits it as `directory` on success."""

    def is_complete(self, directory: P) -> bool:
        """Return whether `directory` was fully written, that is, whether `stage_directory` has committed it."""

    def write_directory(self, directory: P) -> AbstractContextManager[Path]:
        """Return a context manager that yields a local directory whose files end up in `directory`."""

    def delete_directory(self, directory: P) -> None:
        """Delete `directory` if it exists. An interrupted deletion leaves nothing that passes `is_complete`."""

    def create_private_directory(self, directory: P) -> None:
        """Create `directory`, if it is missing, without access for other users."""

    def link_or_copy(self, source: P, target: P) -> None:
        """Give the file `target` the content of `source`, by a hard link if possible and otherwise by a copy."""

    def create_probe(self, directory: P) -> AbstractContextManager[tuple[P, bool]]:
        """Return a context manager that yields `(path, should_exist)`, to test whether `directory` is shared.

        Another machine shares `directory` if `path.exists()` returns `should_exist` there.
        """

    # Locks (locks.py and shared_locks.py).

    def try_lock(self, lock_file: P) -> Callable[[], None] | None:
        """Lock `lock_file` and return the function that releases it, or return None if it is already locked."""

    def acquire_shared_lock(self, directory: P) -> Callable[[], None] | None:
        """Take a shared lock on `directory`. Return the function that releases it, or None if access is denied."""

    def try_exclusive_lock(self, directory: P) -> AbstractContextManager[bool]:
        """Return a context manager that tries to lock `directory` exclusively, and yields whether it succeeded."""

    # Reading (files.py and packs.py).

    def read_file_prefix(self, name: str, max_bytes: int) -> bytes:
        """Return at most the first `max_bytes` of the file `name`."""

    def read_ranges(self, file: P, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Return the byte ranges of `file` at the ascending `offsets`. A range past the end of `file` is truncated."""

    def map_reads[T, R](self, read: Callable[[T], R], requests: Iterable[T]) -> Iterable[R]:
        """Return `read(request)` for each of `requests`, in order. Calls are concurrent where that is faster."""

    def open_for_arrow(self, file: P) -> Path | IO[bytes]:
        """Return a path or a seekable stream from which pyarrow can read `file`."""

    def require_readable(self, directory: P) -> None:
        """Raise `SystemFailure` if a file under `directory` is unreadable and could be mistaken for a missing one."""

    # Metadata (files.py).

    def list_file_sizes(self, directory: P) -> dict[str, int]:
        """Return the size in bytes of every file under `directory`, by relative name."""

    def get_modification_time(self, directory: P) -> float:
        """Return when `directory` last changed, in seconds since the epoch."""

    def get_free_bytes(self, directory: P) -> int | None:
        """Return how many bytes can still be written to `directory`, or None if there is no limit."""

    def measure_freed_bytes(self, directory: P, deleted_link_counts: Counter[int]) -> int:
        """Return how many bytes deleting `directory` would free.

        `deleted_link_counts` counts the hard links to regard as deleted, by inode, and gains those under `directory`.
        """

    # Listing a user's data (listing.py).

    def clear_listing_cache(self) -> None:
        """Discard any cached directory listings, so that the next lookups see the current files."""

    def find_file_signature(self, name: str) -> FileSignature | None:
        """Return the size and the timestamps or ETag of the file `name`, or None if it is not a regular file."""

    def list_names(self, directory: P) -> list[str]:
        """Return the names of the files and directories directly in `directory`."""

    def is_listed(self, path: P) -> bool:
        """Return whether `path` exists, according to the listing cache if the backend has one."""

    def get_listing_version(self, directory: P) -> int:
        """Return a number that changes when `list_names(directory)` gains an entry."""

    def match_pattern(self, pattern: P, is_hidden: Callable[[str], bool]) -> tuple[P, list[P]]:
        """Return the directory in which the glob `pattern` starts, and the matching paths that are not hidden."""

    def walk_files(
        self, directory: P, include_directory: Callable[[str], bool], include_file: Callable[[str], bool]
    ) -> Iterator[str]:
        """Yield the path of each file under `directory`, skipping the names for which a predicate returns False."""

    def join_name(self, directory: P, relative_name: str) -> str:
        """Return the path of `relative_name` in `directory`, as a string."""

    def find_common_directory(self, directories: Sequence[P]) -> P | None:
        """Return the deepest common ancestor of `directories`, or None if they have none."""

    def create_path(self, name: str) -> P:
        """Return the path object for the full `name`, without normalizing it."""


_LOCAL_BACKEND: StorageBackend[Path] = LocalBackend()
_S3_BACKEND: StorageBackend[S3Path] = S3Backend()
BACKENDS: tuple[StorageBackend[Any], ...] = (_LOCAL_BACKEND, _S3_BACKEND)


def get_backend(path: str | StoragePath) -> StorageBackend[Any]:
    """Return the backend that stores `path`."""
    return _S3_BACKEND if is_remote(path) else _LOCAL_BACKEND
