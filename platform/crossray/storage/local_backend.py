"""The storage backend for a local disk or a shared file system."""

import fcntl
import glob
import os
import shutil
import stat
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from crossray.errors import raise_if_system_failure
from crossray.storage.paths import STAGING_SUFFIX
from crossray.storage.signatures import FileSignature, compute_file_signature


class LocalBackend:
    """Implements `StorageBackend` with renames for atomicity and `flock` for locks."""

    lock_poll_seconds = 0.05
    max_read_gap_bytes: int | None = None

    def write_atomically(self, file: Path, data: bytes) -> None:
        """Write `data` to a temporary file, flush it to the disk, and rename it to `file`."""
        temporary_file = _create_temporary_name(file)
        try:
            with temporary_file.open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            temporary_file.replace(file)
        finally:
            temporary_file.unlink(missing_ok=True)

    @contextmanager
    def stage_directory(self, directory: Path) -> Iterator[Path]:
        """Yield an empty, hidden sibling of `directory`, and rename it to `directory` if the block succeeds."""
        staging_directory = directory.with_name(f".{directory.name}{STAGING_SUFFIX}")
        shutil.rmtree(staging_directory, ignore_errors=True)
        self.create_private_directory(staging_directory)
        try:
            yield staging_directory
            _restrict_file_permissions(staging_directory)
            staging_directory.rename(directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def is_complete(self, directory: Path) -> bool:
        """Return whether `directory` is fully written. It is if it exists, since the final step renames it."""
        return directory.exists()

    @contextmanager
    def write_directory(self, directory: Path) -> Iterator[Path]:
        """Create `directory` and yield it."""
        directory.mkdir(parents=True, exist_ok=True)
        yield directory

    def delete_directory(self, directory: Path) -> None:
        """Delete `directory` if it exists, after a rename that hides an interrupted deletion from readers."""
        if directory.exists():
            shutil.rmtree(directory.rename(_create_temporary_name(directory)), ignore_errors=True)

    def create_private_directory(self, directory: Path) -> None:
        """Create `directory` with mode 700, or with mode 770 under a setgid parent."""
        if not directory.is_dir():
            directory.parent.mkdir(parents=True, exist_ok=True)
            is_shared_with_group = directory.parent.stat().st_mode & stat.S_ISGID
            directory.mkdir(0o770 if is_shared_with_group else 0o700, exist_ok=True)

    def link_or_copy(self, source: Path, target: Path) -> None:
        """Hard-link `target` to `source`, or copy the file on a mount without hard links."""
        try:
            target.hardlink_to(source)
        except OSError:
            shutil.copy(source, target)

    @contextmanager
    def create_probe(self, directory: Path) -> Iterator[tuple[Path, bool]]:
        """Yield `(path, True)` for a temporary file in `directory`, which exists only on machines that share it."""
        with tempfile.NamedTemporaryFile(dir=directory, prefix=".probe") as probe:
            yield Path(probe.name), True

    def try_lock(self, lock_file: Path) -> Callable[[], None] | None:
        """Lock `lock_file` without blocking. Return the function that releases it, or None if it is already locked.

        The kernel releases the lock if the process is killed.
        """
        from filelock import FileLock, Timeout

        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_file)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return None
        return lock.release

    def acquire_shared_lock(self, directory: Path) -> Callable[[], None]:
        """Take a shared `flock` on the lock file beside `directory`, and return the function that releases it."""
        lock_file = _open_shared_lock_file(directory)
        fcntl.flock(lock_file, fcntl.LOCK_SH)
        return lock_file.close

    @contextmanager
    def try_exclusive_lock(self, directory: Path) -> Iterator[bool]:
        """Try an exclusive `flock` on the lock file beside `directory`, and yield whether it succeeded."""
        with _open_shared_lock_file(directory) as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_acquired = True
            except BlockingIOError:
                is_acquired = False
            yield is_acquired

    def read_file_prefix(self, name: str, max_bytes: int) -> bytes:
        """Return up to `max_bytes` of the file `name`. A pipe or device, which could block, counts as missing."""
        file = Path(name)
        if not stat.S_ISREG(file.stat().st_mode):
            raise FileNotFoundError(f"{name} is not a regular file.")
        with file.open("rb") as stream:
            return stream.read(min(os.fstat(stream.fileno()).st_size, max_bytes))

    def read_ranges(self, file: Path, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Return the byte ranges of `file` with the given `offsets` and `sizes`, using one `pread` each."""
        with file.open("rb", buffering=0) as stream:
            return [os.pread(stream.fileno(), size, offset) for offset, size in zip(offsets, sizes, strict=True)]

    def map_reads[T, R](self, read: Callable[[T], R], requests: Iterable[T]) -> Iterable[R]:
        """Return a lazy iterator over `read(request)` for each of `requests`, in the calling thread."""
        return map(read, requests)

    def open_for_arrow(self, file: Path) -> Path:
        """Return `file` itself, which pyarrow opens natively."""
        return file

    def require_readable(self, directory: Path) -> None:
        """Raise `SystemFailure` if a file under `directory` exists but cannot be opened."""
        for name in self.list_file_sizes(directory):
            try:
                (directory / name).open("rb").close()
            except OSError as error:
                _raise_unless_missing(error)

    def list_file_sizes(self, directory: Path) -> dict[str, int]:
        """Return the size in bytes of every file under `directory`, by relative name.

        An unreadable subdirectory raises `SystemFailure`, where a glob would skip it.
        """
        files = (parent / name for parent, _, names in directory.walk(on_error=_raise_unless_missing) for name in names)
        return {file.relative_to(directory).as_posix(): file.stat().st_size for file in files if file.is_file()}

    def get_modification_time(self, directory: Path) -> float:
        """Return the mtime of `directory` itself."""
        return directory.stat().st_mtime

    def get_free_bytes(self, directory: Path) -> int:
        """Return the free space of the file system that holds `directory`."""
        return shutil.disk_usage(directory).free

    def measure_freed_bytes(self, directory: Path, deleted_link_counts: Counter[int]) -> int:
        """Return the total size of the files under `directory` that would have no hard link left after its deletion.

        `deleted_link_counts` counts the hard links to regard as deleted, by inode, and gains those under `directory`.
        """
        statuses = [(directory / name).stat() for name in self.list_file_sizes(directory)]
        deleted_link_counts.update(status.st_ino for status in statuses)
        freed_sizes = {
            status.st_ino: status.st_size
            for status in statuses
            if deleted_link_counts[status.st_ino] == status.st_nlink
        }
        return sum(freed_sizes.values())

    def clear_listing_cache(self) -> None:
        """Do nothing: local listings are not cached."""

    def find_file_signature(self, name: str) -> FileSignature | None:
        """Return the size and the timestamps of the file `name`, or None if it is not a regular file."""
        try:
            status = os.stat(name)  # noqa: PTH116 (called for every row, and pathlib is slow)
        except (OSError, ValueError):
            return None
        return compute_file_signature(status) if stat.S_ISREG(status.st_mode) else None

    def list_names(self, directory: Path) -> list[str]:
        """Return the names of the entries of `directory`."""
        return os.listdir(directory)  # noqa: PTH208

    def is_listed(self, path: Path) -> bool:
        """Return whether `path` exists."""
        return path.exists()

    def get_listing_version(self, directory: Path) -> int:
        """Return the mtime of `directory` in nanoseconds, which changes when an entry is added or removed."""
        return directory.stat().st_mtime_ns

    def match_pattern(self, pattern: Path, is_hidden: Callable[[str], bool]) -> tuple[Path, list[Path]]:
        """Return the deepest existing directory in the glob `pattern`, and the paths that match `pattern`.

        `is_hidden` is unused, because the wildcards of `glob` already skip dot files.
        """
        matches = [pattern] if pattern.exists() else [Path(match) for match in glob.glob(str(pattern), recursive=True)]
        root = next(directory for directory in (pattern, *pattern.parents) if directory.is_dir())
        return root, matches

    def walk_files(
        self, directory: Path, include_directory: Callable[[str], bool], include_file: Callable[[str], bool]
    ) -> Iterator[str]:
        """Yield the path of each file under `directory`, skipping the names for which a predicate returns False.

        Symbolic links are followed, except those that form a cycle.
        """

        def walk_directory(name: str, ancestors: set[str]) -> Iterator[str]:
            """Yield the included files under `name`, unless its real path is in `ancestors`, which means a cycle."""
            real_name = os.path.realpath(name)
            if real_name in ancestors:
                return
            with os.scandir(name) as entries:
                for entry in entries:
                    if entry.is_dir():
                        if include_directory(entry.name):
                            yield from walk_directory(entry.path, ancestors | {real_name})
                    elif include_file(entry.name):
                        yield entry.path

        return walk_directory(str(directory), set())

    def join_name(self, directory: Path, relative_name: str) -> str:
        """Join `directory` and `relative_name` as strings."""
        return os.path.join(directory, relative_name)  # noqa: PTH118 (called for every row, and pathlib is slow)

    def find_common_directory(self, directories: Sequence[Path]) -> Path:
        """Return the deepest common ancestor of `directories`."""
        return Path(os.path.commonpath(directories))

    def create_path(self, name: str) -> Path:
        """Return `name` as a `Path`."""
        return Path(name)


def _create_temporary_name(path: Path) -> Path:
    """Return a unique hidden sibling of `path`. `crossray gc` deletes such a directory if a killed job leaves it."""
    return path.with_name(f".{uuid.uuid4().hex}{STAGING_SUFFIX}")


def _open_shared_lock_file(directory: Path) -> IO[bytes]:
    """Open the hidden lock file `.NAME.held` beside `directory`, creating it if necessary."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    return directory.with_name(f".{directory.name}.held").open("a+b")


def _raise_unless_missing(error: OSError) -> None:
    """Raise `SystemFailure` for `error`, unless it means that the path is missing or invalid."""
    raise_if_system_failure(error, error.filename)


def _restrict_file_permissions(directory: Path) -> None:
    """Limit each file's permissions to those of `directory`, so that a copy or a link elsewhere is as private."""
    allowed_mode = stat.S_IMODE(directory.stat().st_mode)
    for file in filter(Path.is_file, directory.rglob("*")):
        mode = stat.S_IMODE(file.stat().st_mode)
        if mode & ~allowed_mode:
            with suppress(PermissionError):  # a hard link to another user's file
                file.chmod(mode & allowed_mode)
