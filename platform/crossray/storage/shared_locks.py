"""Reader-writer locks that protect the directories in use from `crossray gc` and from cache eviction.

A process takes a shared lock on each directory that it uses. A process that deletes a directory needs the exclusive
lock. The locks of a killed process are released.
"""

import atexit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from threading import Lock

from crossray.errors import UserError
from crossray.storage.backend import get_backend
from crossray.storage.paths import StoragePath, is_remote

# The function that releases each of this process's locks, or None where the credentials did not allow the lock.
_shared_locks: dict[StoragePath, Callable[[], None] | None] = {}
# The `scope_shared_locks` blocks that need each lock. None stands for the process itself.
_scopes_by_directory: dict[StoragePath, set[object]] = {}
_current_scope: ContextVar[object] = ContextVar("shared_lock_scope", default=None)
_scopes_mutex = Lock()


def acquire_shared_lock[P: StoragePath](directory: P) -> P:
    """Take a shared lock on `directory`, and return `directory`.

    The lock lasts until `release_shared_lock`, the end of the enclosing `scope_shared_locks`, or the process's end.
    `directory` need not exist yet. With read-only credentials, this logs a warning and continues without the lock.
    """
    with _scopes_mutex:
        _scopes_by_directory.setdefault(directory, set()).add(_current_scope.get())
    if directory not in _shared_locks:
        release_lock = get_backend(directory).acquire_shared_lock(directory)
        if _shared_locks.setdefault(directory, release_lock) is not release_lock and release_lock:
            release_lock()  # another thread took the same lock in the meantime
    return directory


def acquire_local_shared_lock(directory: StoragePath) -> None:
    """Take a shared lock on `directory` if it is local, for a process that reads it through `download_to_cache`.

    For a remote `directory`, the process reads a cached copy, which `download_to_cache` locks itself.
    """
    if not is_remote(directory):
        acquire_shared_lock(directory)


def require_shared_lock(directory: StoragePath) -> None:
    """Take a shared lock on `directory`, and raise `UserError` if the credentials do not allow it.

    A service needs the lock, whereas a short command with read-only credentials can run without it.
    """
    acquire_shared_lock(directory)
    if _shared_locks[directory] is None:
        release_shared_lock(directory)
        raise UserError(
            f"The AWS credentials cannot write a lock beside {directory}, so `crossray gc` could delete it while it "
            "is served. Allow s3:PutObject and s3:DeleteObject on the workspace's keys that match */.*.held-*."
        )


def release_shared_lock(directory: StoragePath) -> None:
    """Release this process's shared lock on `directory`, if it has one."""
    _scopes_by_directory.pop(directory, None)
    if release_lock := _shared_locks.pop(directory, None):
        release_lock()


@contextmanager
def scope_shared_locks() -> Iterator[None]:
    """Release the shared locks that the block takes when it ends, so that a long-lived process does not keep them.

    A lock stays if it was also taken outside any scope, or by a scope that is still open in another thread. A nested
    scope is part of the outer one.
    """
    if _current_scope.get() is not None:
        yield
        return
    scope = object()
    token = _current_scope.set(scope)
    try:
        yield
    finally:
        _current_scope.reset(token)
        with _scopes_mutex:
            for directory, scopes in list(_scopes_by_directory.items()):
                scopes.discard(scope)
                if not scopes:
                    release_shared_lock(directory)


@atexit.register
def release_all_shared_locks() -> None:
    """Release every shared lock of this process."""
    for directory in list(_shared_locks):
        release_shared_lock(directory)


def try_exclusive_lock(directory: StoragePath) -> AbstractContextManager[bool]:
    """Return a context manager that yields True if no process has a shared lock on `directory`.

    If it yields True, `acquire_shared_lock(directory)` blocks in every process until the block ends.
    """
    return get_backend(directory).try_exclusive_lock(directory)
