"""Makes a workspace relocatable, although MLflow stores the locations of artifacts as absolute URIs."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

from crossray.storage import StoragePath, write_atomically
from crossray.workspace import Workspace

# Matches the artifacts of a run, the model among them, or a logged model. The group is the path under `artifacts/`.
_ARTIFACT_URI = re.compile(
    r".*/artifacts/([\w.-]+(?:/decisions|/runs)?/(?:[0-9a-f]{32}/artifacts(?:/model)?|models/m-[0-9a-f]{32}/artifacts))"
)
# The tables and columns of MLflow's database that hold artifact URIs.
_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_LIST_EXPERIMENTS_SQL = """
    SELECT name, artifact_location, experiment_id IN (
        SELECT experiment_id FROM runs JOIN tags USING (run_uuid) WHERE key LIKE 'crossray.%'
    ) FROM experiments
"""


def map_artifact_uri(workspace: Workspace, uri: str) -> StoragePath | None:
    """Return the path in `workspace` that corresponds to `uri`, or None if `uri` does not have a workspace's layout."""
    match = _ARTIFACT_URI.fullmatch(uri)
    return workspace.artifacts_directory / match[1] if match else None


def rewrite_artifact_uris(workspace: Workspace) -> None:
    """Update the URIs in the database of `workspace` after a move or a copy, so that MLflow's tools find the files."""
    with closing(sqlite3.connect(str(workspace.database_file), timeout=20)) as connection, connection:
        for name, old_uri, has_crossray_runs in connection.execute(_LIST_EXPERIMENTS_SQL).fetchall():
            directory = workspace.artifacts_directory / name
            has_moved = old_uri != directory.as_uri() and (old_uri or "").endswith(f"/artifacts/{name}")
            if has_moved and (has_crossray_runs or directory.is_dir()):
                _replace_uri_prefix(connection, old_uri, directory.as_uri())


def _replace_uri_prefix(connection: sqlite3.Connection, old_uri: str, new_uri: str) -> None:
    """Replace `old_uri` with `new_uri` in every stored URI that equals it or is under it."""
    for table, column in _URI_COLUMNS:
        connection.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE instr({column} || '/', :old || '/') = 1",
            {"old": old_uri, "new": new_uri},
        )


def recover_misplaced_database(workspace: Workspace) -> None:
    """Copy into `workspace` the database that version 0.1.0 created outside it, if its path has `?` or `%xx`."""
    misplaced_file = Path(unquote(str(workspace.database_file).partition("?")[0]))
    if not workspace.database_file.exists() and workspace.artifacts_directory.is_dir() and misplaced_file.is_file():
        content = misplaced_file.read_bytes()
        if content.startswith(b"SQLite format 3"):
            write_atomically(workspace.database_file, content)
