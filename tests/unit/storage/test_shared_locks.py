"""The shared locks that protect directories from garbage collection."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

from crossray.storage import acquire_shared_lock, release_shared_lock, scope_shared_locks, try_exclusive_lock


def is_locked(directory):
    with try_exclusive_lock(directory) as is_acquired:
        return not is_acquired


def test_shared_lock_blocks_the_exclusive_lock_until_it_is_released(tmp_path):
    directory = acquire_shared_lock(tmp_path / "dataset")
    assert is_locked(directory)
    release_shared_lock(directory)
    assert not is_locked(directory)


def test_scope_releases_only_the_locks_that_it_took(tmp_path):
    unscoped_directory = acquire_shared_lock(tmp_path / "model")
    with scope_shared_locks():
        acquire_shared_lock(unscoped_directory)
        with scope_shared_locks():
            scoped_directory = acquire_shared_lock(tmp_path / "dataset")
        assert is_locked(scoped_directory)
    assert is_locked(unscoped_directory)
    assert not is_locked(scoped_directory)


def test_scope_keeps_a_lock_that_another_thread_needs(tmp_path):
    directory, has_lock, may_exit = tmp_path / "dataset", Event(), Event()

    def use_directory():
        with scope_shared_locks():
            acquire_shared_lock(directory)
            has_lock.set()
            may_exit.wait(30)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(use_directory)
        assert has_lock.wait(30)
        with scope_shared_locks():
            acquire_shared_lock(directory)
        was_kept = is_locked(directory)
        may_exit.set()
        future.result()
    assert was_kept
    assert not is_locked(directory)
