"""Recognizes the directories that Crossray wrote, since a workspace may also hold a user's files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from crossray.storage import STAGING_SUFFIX, StoragePath, list_file_sizes

_HASH = "[0-9a-f]{32}"
# Commit markers, locks, and what macOS or NFS leave. They say nothing about who wrote a directory.
_IGNORED_FILE = rf"(.*/)?\.(whole|DS_Store|nfs[0-9a-f]+|{_HASH}\.partial|[^/]+\.(lock|held|held-{_HASH}|claimed))"
_MODEL_FILE = r"crossray\.json|seen\.npy|reranker\.safetensors|MLmodel|requirements\.txt|(picture|text)/.+"
_MODEL_MARKER = r"(model/)?(crossray\.json|(picture|text)/canaries\.safetensors)"


@dataclass(frozen=True)
class DirectoryKind:
    """One kind of directory that Crossray writes. The patterns are regular expressions for a full match."""

    parent_glob: str  # relative to the workspace's root
    name_pattern: str
    file_pattern: str  # every file's relative name must match it
    marker_pattern: str  # at least one file's relative name must match it

    def list_candidates(self, root: StoragePath) -> Iterator[StoragePath]:
        """Yield the directories under `root` whose name matches `name_pattern`, including partially written ones."""
        name_pattern = re.compile(rf"{self.name_pattern}|\.({self.name_pattern}|{_HASH}){re.escape(STAGING_SUFFIX)}")
        for path in root.glob(f"{self.parent_glob}/*"):
            if name_pattern.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
                yield path

    def matches_content(self, directory: StoragePath) -> bool:
        """Return whether the file names in `directory` match this kind's patterns, showing that Crossray wrote them.

        A staging (partially written) directory always matches.
        """
        if directory.name.endswith(STAGING_SUFFIX):
            return True
        names = [name for name in list_file_sizes(directory) if not re.fullmatch(_IGNORED_FILE, name)]
        has_marker = any(re.fullmatch(self.marker_pattern, name) for name in names)
        return has_marker and all(re.fullmatch(self.file_pattern, name) for name in names)


DATASETS = DirectoryKind(
    "datasets",
    _HASH,
    rf"{_HASH}\.pack|dataset\.json|items\.parquet|rejects\.csv|report\.html|cut-{_HASH}|engine-{_HASH}\.json",
    rf"{_HASH}\.pack|rejects\.csv",
)
CACHES = DirectoryKind("cache", f"(vectors|hidden)-{_HASH}", rf"{_HASH}\.(pack|parquet)", ".+")
INPUT_TABLES = DirectoryKind("cache", f"table-{_HASH}", r"[^/]+\.parquet", ".+")  # in-memory input of the Python API
ENGINES = DirectoryKind("engines", rf"\d+-{_HASH}-[0-9a-f]+", r"blocks\.\w+", ".+")
MODELS = DirectoryKind("models", _HASH, f"(model/)?({_MODEL_FILE})", _MODEL_MARKER)
SNAPSHOTS = DirectoryKind(
    "indexes/*/[0-9]*",
    r"\d{6}",
    rf"snapshot\.json|matcher\.npz|pictures/{_HASH}\.pack|shard-\d+/.+",
    r"shard-\d+/(items\.arrow|words\.lance/.+)",
)
RUNS = DirectoryKind("runs", _HASH, r"first_step|checkpoints/.+|(model|\.[^/]+\.partial)/.+", "first_step")
RUN_MODELS = DirectoryKind("artifacts/*/*/artifacts", "model", _MODEL_FILE, _MODEL_MARKER)  # as format 1 stores them
LOGGED_MODELS = DirectoryKind("artifacts/*/models/m-*", "artifacts", _MODEL_FILE, _MODEL_MARKER)
# The experiment of a model that is named `default` is `default/runs`.
DEFAULT_LOGGED_MODELS = DirectoryKind("artifacts/*/runs/models/m-*", "artifacts", _MODEL_FILE, _MODEL_MARKER)
REGISTERED_MODEL_KINDS = (RUN_MODELS, LOGGED_MODELS, DEFAULT_LOGGED_MODELS)
ALL_KINDS = (DATASETS, CACHES, INPUT_TABLES, ENGINES, MODELS, SNAPSHOTS, RUNS, *REGISTERED_MODEL_KINDS)
