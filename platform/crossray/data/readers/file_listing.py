"""Lists the files that a path, glob or brace pattern names."""

import os
from dataclasses import dataclass
from itertools import islice

from braceexpand import braceexpand

from crossray.data.readers.file_types import SIDECAR_SUFFIXES, get_suffix, is_hidden, is_image_file
from crossray.errors import UserError
from crossray.storage import (
    StoragePath,
    clear_listing_cache,
    find_common_directory,
    find_file_signature,
    match_pattern,
    parse_path,
    walk_files,
)

_MAX_EXPANDED_PATTERNS = 1_000_000
_IGNORED_DIRECTORIES = ("_temporary", "_delta_log", "lost+found")


@dataclass(frozen=True)
class FileListing:
    """The input files of a dataset.

    `root` depends on the patterns and not on their matches, so adding or deleting a file changes no other file's name.
    """

    root: StoragePath
    names: list[str]  # relative to `root`, sorted


def list_input_files(source: str) -> FileListing:
    """Return the files that `source` names: a file, a directory, a glob or brace pattern, or several joined by `::`.

    Directories are searched recursively, and a matched image brings its sidecar files. Symbolic links stay unresolved,
    because in Hugging Face's cache only the name of the link shows the split.
    """
    clear_listing_cache()
    roots: list[StoragePath] = []
    files: set[str] = set()
    for pattern in _expand_source(source):
        root, matches = match_pattern(parse_path(pattern), is_hidden)
        if not matches:
            raise UserError(f"{pattern} does not exist.")
        roots.append(root)
        for match in matches:
            is_file = match != root and (find_file_signature(str(match)) or not match.is_dir())
            if is_file:
                files.update(_list_file_with_sidecars(match))
            else:
                files.update(walk_files(match, include_directory=_is_data_directory, include_file=_is_data_file))
    common_root = find_common_directory(roots)
    if common_root is None:
        raise UserError(f"The sources in {source} must be all in one bucket, or all on disk.")
    root_length = len(str(common_root))
    return FileListing(common_root, sorted(file[root_length:].lstrip("/") for file in files))


def _expand_source(source: str) -> list[str]:
    """Split `source` at `::`, as open_clip does, and expand its braces. An existing path is returned unchanged."""
    if os.path.exists(os.path.expanduser(source)):  # noqa: PTH110, PTH111 (pathlib raises for a long pattern)
        return [source]
    try:
        patterns = (pattern for brace_pattern in source.split("::") for pattern in braceexpand(brace_pattern))
        return list(islice(patterns, _MAX_EXPANDED_PATTERNS))
    except ValueError:  # unbalanced braces
        return [source]


def _list_file_with_sidecars(file: StoragePath) -> list[str]:
    """Return the path of `file` and, for an image, those of its sidecars: same-named caption, label or JSON files."""
    suffixes = SIDECAR_SUFFIXES if is_image_file(file.name) else ()
    candidates = [str(file.with_name(f"{stem}.{suffix}")) for suffix in suffixes for stem in (file.stem, file.name)]
    return [str(file), *filter(find_file_signature, candidates)]


def _is_data_directory(name: str) -> bool:
    """Return whether the directory `name` may hold input files: it is neither hidden nor in `_IGNORED_DIRECTORIES`."""
    return not is_hidden(name) and name not in _IGNORED_DIRECTORIES


def _is_data_file(name: str) -> bool:
    """Return whether the file `name` is neither hidden nor one of Spark's markers, such as `_SUCCESS`."""
    return not is_hidden(name) and not (name.startswith("_") and get_suffix(name) in ("", "parquet"))
