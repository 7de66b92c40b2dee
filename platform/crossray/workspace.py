"""The workspace: the directory or S3 prefix that holds Crossray's datasets, models, caches and indexes."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from crossray.errors import UserError
from crossray.storage import StoragePath, acquire_shared_lock, create_private_directory, is_remote, parse_path


def validate_model_name(name: str) -> str:
    """Return `name`, or raise `UserError` unless it is safe as a directory name and as part of a model reference."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise UserError(
            f"{name!r} cannot be a model name: use up to 64 letters, digits, '-', '_' and '.', "
            "starting with a letter or digit."
        )
    return name


@dataclass(frozen=True)
class Workspace:
    """The layout of the workspace at `root`.

    Each `lock_*_directory` method takes a shared lock on the directory that it returns, so that `crossray gc` does not
    delete it while this process uses it. The directory need not exist yet.
    """

    root: StoragePath

    @classmethod
    def current(cls) -> Workspace:
        """Return the workspace that CROSSRAY_HOME names, by default `~/.crossray`, and create it if it is missing."""
        home = os.environ.get("CROSSRAY_HOME") or "~/.crossray"
        if is_remote(home):
            if not os.environ.get("MLFLOW_TRACKING_URI"):
                raise UserError(f"The workspace {home} needs MLFLOW_TRACKING_URI, because SQLite cannot run on S3.")
            return cls(parse_path(home))
        if "://" in home:
            raise UserError(f"CROSSRAY_HOME must be a directory or an s3:// address, not {home}.")
        root = Path(home).expanduser().resolve()
        create_private_directory(root)
        return cls(root)

    @property
    def tracking_uri(self) -> str:
        """The URI of the MLflow registry: MLFLOW_TRACKING_URI, or by default the workspace's SQLite database."""
        return os.environ.get("MLFLOW_TRACKING_URI") or self.database_uri

    @property
    def database_file(self) -> StoragePath:
        """The SQLite database of the default registry."""
        return self.root / "mlflow.db"

    @property
    def database_uri(self) -> str:
        """The URI of `database_file`. SQLAlchemy decodes percent escapes, and ends the path at a question mark."""
        return f"sqlite:///{self.database_file}".replace("%", "%25").replace("?", "%3F")

    @property
    def artifacts_directory(self) -> StoragePath:
        """The directory of MLflow's artifacts, which include the registered models."""
        return self.root / "artifacts"

    def lock_dataset_directory(self, key: str) -> StoragePath:
        """Return the directory of the prepared dataset with the hash `key`, locked against garbage collection."""
        return acquire_shared_lock(self.root / "datasets" / key)

    def lock_model_directory(self, key: str) -> StoragePath:
        """Return the directory of the stored model with the hash `key`, locked against garbage collection."""
        return acquire_shared_lock(self.root / "models" / key)

    def lock_engine_directory(self, name: str) -> StoragePath:
        """Return the directory of the int8 OpenVINO model `name`, locked against garbage collection."""
        return acquire_shared_lock(self.root / "engines" / name)

    def lock_cache_directory(self, key: str) -> StoragePath:
        """Return the directory of the cache `key`, locked against garbage collection."""
        return acquire_shared_lock(self.root / "cache" / key)

    def lock_run_directory(self, key: str) -> StoragePath:
        """Return the checkpoint directory of the training run `key`, locked against garbage collection."""
        return acquire_shared_lock(self.root / "runs" / key)

    def prepare_report_path(self, name: str) -> StoragePath:
        """Create the directory of reports, and return the path of the file `name` in it."""
        create_private_directory(self.root / "reports")
        return self.root / "reports" / name

    def get_collection_directory(self, name: str) -> StoragePath:
        """Return the directory that holds the indexes of all versions of the model `name`."""
        return self.root / "indexes" / validate_model_name(name)

    def get_snapshots_directory(self, name: str, version: int) -> StoragePath:
        """Return the directory that holds the snapshots (search index builds) of `version` of the model `name`."""
        return self.get_collection_directory(name) / str(version)

    def get_tombstones_file(self, name: str) -> StoragePath:
        """Return the file that lists the ids and groups that were removed from the indexes of the model `name`."""
        return self.root / "removals" / f"{validate_model_name(name)}.json"
