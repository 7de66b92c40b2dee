"""Finding a user's input files.

The functions that are called for every row take and return full names as strings, because pathlib is too slow for
that. S3 is listed once for each directory, not once for each file, and the listings are cached in this process until
`clear_listing_cache`.
"""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from crossray.storage.backend import BACKENDS, get_backend
from crossray.storage.paths import StoragePath
from crossray.storage.s3.client import AccessDeniedError
from crossray.storage.signatures import FileSignature


def clear_listing_cache() -> None:
    """Discard the cached listings, so that the next lookups see the current files."""
    for backend in BACKENDS:
        backend.clear_listing_cache()
    _index_folded_names.cache_clear()


def find_file_signature(name: str) -> FileSignature | None:
    """Return the size and the timestamps or ETag of the file `name`, or None if it is not a regular file."""
    return get_backend(name).find_file_signature(name)


def list_names(directory: StoragePath) -> list[str]:
    """Return the names of the files and directories directly in `directory`."""
    return get_backend(directory).list_names(directory)


def match_pattern(pattern: StoragePath, is_hidden: Callable[[str], bool]) -> tuple[StoragePath, list[StoragePath]]:
    """Return the directory in which the glob `pattern` starts, and the paths that match it.

    An existing path matches only itself, even if its name has wildcards. A wildcard skips hidden entries: dot files on
    a local disk, and on S3 the names for which `is_hidden` is true.
    """
    return get_backend(pattern).match_pattern(pattern, is_hidden)


def walk_files(
    directory: StoragePath, include_directory: Callable[[str], bool], include_file: Callable[[str], bool]
) -> Iterator[str]:
    """Yield the full name of each file under `directory`.

    `include_directory` and `include_file` get the last component of a path, and return False to skip that path.
    """
    return get_backend(directory).walk_files(directory, include_directory, include_file)


def join_name(directory: StoragePath, relative_name: str) -> str:
    """Return the full name of `relative_name` in `directory`. An absolute `relative_name` replaces `directory`."""
    return get_backend(directory).join_name(directory, relative_name)


def find_common_directory(directories: Sequence[StoragePath]) -> StoragePath | None:
    """Return the deepest common ancestor of `directories`, or None unless all are local or all are in one bucket."""
    backend = get_backend(directories[0])
    if any(get_backend(directory) is not backend for directory in directories):
        return None
    return backend.find_common_directory(directories)


def find_ignoring_case(name: str) -> str:
    """Return the existing path that equals `name` except for case and Unicode composition, or `name` if none does.

    Windows and macOS ignore both differences, so tables of file names that were written there often do too.
    """
    return str(_correct_case(get_backend(name).create_path(name)))


def fold_name(name: str) -> str:
    """Return `name` in lower case and in Unicode normalization form C."""
    return unicodedata.normalize("NFC", name).lower()


def _correct_case(path: StoragePath) -> StoragePath:
    """Return `path` with each missing component replaced by an existing name that differs only in case or NFC form."""
    backend = get_backend(path)
    with suppress(OSError, ValueError, AccessDeniedError):
        if path.parent != path and not backend.is_listed(path):
            parent = _correct_case(path.parent)
            names = _index_folded_names(parent, backend.get_listing_version(parent))
            return parent / names.get(fold_name(path.name), path.name)
    return path


@lru_cache(256)
def _index_folded_names(directory: StoragePath, listing_version: int) -> dict[str, str]:
    """Return the names in `directory`, keyed by their lowercase NFC form. `listing_version` invalidates the cache."""
    return {fold_name(name): name for name in list_names(directory)}
