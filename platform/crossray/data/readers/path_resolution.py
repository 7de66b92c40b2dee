"""Resolves the image paths in a table to files, even if the table was written on another machine or system."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from crossray.data.readers.column_mapping import URL_ADVICE
from crossray.data.row_validation import RawRow
from crossray.errors import UserError
from crossray.storage import (
    StoragePath,
    find_file_signature,
    find_ignoring_case,
    is_remote,
    join_name,
    list_names,
    parse_path,
)

_SAMPLE_PATH_COUNT = 24
_MAX_SUBDIRECTORIES = 200
_URL_PATTERN = re.compile(r"\s*(https?|ftp|gs)://", re.IGNORECASE)


@dataclass(frozen=True)
class ImagePathResolver:
    """Resolves a table's image paths against `root`, after removing `dropped_component_count` leading components.

    The dropped components name a directory on the machine where the table was written.
    """

    root: StoragePath
    dropped_component_count: int = 0

    @classmethod
    def from_table(
        cls, table_file: StoragePath, path_cells: Sequence[Any], image_directory: str | None, search_parent: bool
    ) -> ImagePathResolver:
        """Return the resolver that finds the most files for a sample of `path_cells`, or raise `UserError`.

        Args:
            table_file: The table. Its directory and the working directory are tried first, in that order.
            path_cells: The cells of the table's image column.
            image_directory: The setting `data.images`, which replaces those two directories.
            search_parent: Whether the fallback search of subdirectories also starts one level above the table.
        """
        paths = [str(cell).strip() for cell in path_cells if cell]
        sample_paths = paths[:: max(1, len(paths) // _SAMPLE_PATH_COUNT)]
        if 2 * sum(bool(_URL_PATTERN.match(path)) for path in sample_paths) > len(sample_paths):
            raise UserError(f"{table_file} lists images by URL. {URL_ADVICE}")
        root = parse_path(image_directory) if image_directory else table_file.parent
        if not root.is_dir():
            raise UserError(f"--images must name a directory, but {image_directory} is not one.")
        if not sample_paths:
            return cls(root)

        if image_directory:
            shared_directories = os.path.commonprefix([_convert_to_posix(path).split("/")[:-1] for path in paths])
            candidates = [cls(root, dropped_count) for dropped_count in range(len(shared_directories) + 1)]
        else:
            candidates = [cls(root), cls(Path.cwd())]
        best_candidate = max(candidates, key=lambda candidate: candidate.count_existing_files(sample_paths))
        if best_candidate.count_existing_files(sample_paths):
            return best_candidate
        search_roots = [root, root.parent] if search_parent and not image_directory else [root]
        return _search_subdirectories(table_file, sample_paths, search_roots)

    def count_existing_files(self, paths: list[str]) -> int:
        """Return how many of `paths` resolve to an existing file."""
        return sum(bool(find_file_signature(self.resolve_path(path)[1])) for path in paths)

    def resolve_row(self, row: RawRow) -> RawRow:
        """Set `row.image_file` and normalize `row.image_path` if the row has a path but no bytes. Return `row`."""
        if row.image_path and row.image_bytes is None:
            row.image_path, row.image_file = self.resolve_path(row.image_path)
        return row

    def resolve_path(self, path: str) -> tuple[str, str]:
        """Return `path` normalized for use as an id, and the full name of its file, which may not exist."""
        if is_remote(path) and not self.dropped_component_count:
            file = path
        else:
            path = posixpath.normpath(_convert_to_posix(path).split("/", self.dropped_component_count)[-1])
            file = join_name(self.root, path)
        if not find_file_signature(file):
            file = find_ignoring_case(file)
        root_prefix = f"{self.root}/"
        return file.removeprefix(root_prefix) if file.startswith(root_prefix) else path, file


def _search_subdirectories(
    table_file: StoragePath, sample_paths: list[str], search_roots: list[StoragePath]
) -> ImagePathResolver:
    """Return a resolver for the directory in or under `search_roots` that has the most of `sample_paths`.

    A directory named after `table_file` wins a tie. Any other tie raises `UserError`, as does finding no file.
    """
    candidates = {
        ImagePathResolver(directory.resolve())
        for root in search_roots
        for directory in (root, *_list_subdirectories(root))
    }
    file_counts = {candidate: candidate.count_existing_files(sample_paths) for candidate in candidates}
    max_file_count = max(file_counts.values())
    best_candidates = [candidate for candidate, count in file_counts.items() if count and count == max_file_count]
    best_candidates = [
        candidate for candidate in best_candidates if candidate.root.name == table_file.stem
    ] or best_candidates
    if len(best_candidates) == 1:
        return best_candidates[0]
    if best_candidates:
        location = f"could be in {' or '.join(sorted(str(candidate.root) for candidate in best_candidates))}"
    else:
        location = f"are not in {search_roots[0]}"
    raise UserError(
        f"The images of {table_file}, such as {sample_paths[0]}, {location}. Name their directory with --images."
    )


def _list_subdirectories(root: StoragePath) -> list[StoragePath]:
    """Return the directories in `root` and in `root/images`, since public datasets unpack as `images/val2017`."""
    subdirectories: list[StoragePath] = []
    for parent in (root, root / "images"):
        with suppress(OSError):
            entries = (parent / name for name in list_names(parent))
            directories = (entry for entry in entries if not find_file_signature(str(entry)))
            subdirectories += islice(directories, _MAX_SUBDIRECTORIES)
    return subdirectories


def _convert_to_posix(path: str) -> str:
    """Return `path` with forward slashes in place of Windows backslashes."""
    return path.replace("\\", "/")
