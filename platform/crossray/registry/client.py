"""The MLflow client, for the workspace's SQLite database or the registry that MLFLOW_TRACKING_URI names."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

from crossray.errors import UserError
from crossray.logs import set_library_log_level
from crossray.registry.relocation import map_artifact_uri, recover_misplaced_database, rewrite_artifact_uris
from crossray.retries import retry_until_timeout
from crossray.storage import StoragePath, acquire_lock, is_remote, is_transient_s3_error
from crossray.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

_OUTAGE_TIMEOUT_MINUTES = 30
_LIBRARY_LOG_LEVELS = {
    "urllib3": logging.ERROR,
    "mlflow": logging.WARNING,
    "alembic": logging.WARNING,
    "mlflow.store.db.utils": logging.CRITICAL,  # it logs the traceback of an error that it also raises
}
_LOCK_NAME = "mlflow"  # serializes the creation of MLflow's tables and experiments


def get_mlflow_client(workspace: Workspace) -> MlflowClient:
    """Return this process's client for the registry of `workspace`."""
    import mlflow  # noqa: F401 (the import sets the level of MLflow's logger)

    for name, level in _LIBRARY_LOG_LEVELS.items():
        set_library_log_level(name, level)
    return _create_client(workspace, workspace.tracking_uri)


@cache
def _create_client(workspace: Workspace, uri: str) -> MlflowClient:
    """Create the client for `uri`. Initialize a SQLite database, and update it if `workspace` has moved."""
    from mlflow import MlflowClient

    if not uri.startswith("sqlite"):
        return MlflowClient(uri, uri)
    is_workspace_database = uri == workspace.database_uri
    with acquire_lock(workspace.root / _LOCK_NAME):
        if is_workspace_database:
            recover_misplaced_database(workspace)
        client = MlflowClient(uri, uri)
        client.search_registered_models(max_results=1)  # the first query creates the tables
        if is_workspace_database:
            rewrite_artifact_uris(workspace)
    return client


def get_or_create_experiment(workspace: Workspace, name: str) -> str:
    """Return the id of the MLflow experiment `name`, and create the experiment if it does not exist."""
    client, experiment_name = get_mlflow_client(workspace), _get_experiment_name(name)
    with acquire_lock(workspace.root / _LOCK_NAME):
        experiment = client.get_experiment_by_name(experiment_name)
        if experiment is None:
            workspace_uri = (workspace.artifacts_directory / experiment_name).as_uri()
            artifact_uri = None if _server_stores_artifacts(workspace) else workspace_uri
            return client.create_experiment(experiment_name, artifact_uri)
    if experiment.lifecycle_stage != "active":
        raise UserError(
            f"The MLflow experiment {experiment_name!r} was deleted; restore it in MLflow, or choose another --name."
        )
    return str(experiment.experiment_id)


def _get_experiment_name(name: str) -> str:
    """Return the MLflow experiment name for `name`: `name` itself, except that "default" gets the suffix "/runs".

    MLflow's built-in experiment "Default" writes to the working directory.
    """
    return f"{name}/runs" if name.lower() == "default" else name


def _server_stores_artifacts(workspace: Workspace) -> bool:
    """Return whether artifacts are uploaded to an MLflow server, which cannot be expected to reach a local disk."""
    return workspace.tracking_uri.startswith(("http", "databricks")) and not is_remote(workspace.root)


def get_artifact_destination(workspace: Workspace, name: str, uri: str) -> StoragePath | None:
    """Return the workspace path for the artifact `uri` of the model `name`, or None if it needs an upload.

    After a move, the experiments in an external registry still point at the workspace's old path.
    """
    is_in_workspace = f"/artifacts/{name}/" in uri and not _server_stores_artifacts(workspace)
    return map_artifact_uri(workspace, uri) if is_in_workspace else None


def retry_during_outage[T](function: Callable[[], T]) -> T:
    """Retry `function` while the registry is unreachable, so that a finished job does not fail at its last step."""
    warning = f"Waiting up to {_OUTAGE_TIMEOUT_MINUTES} minutes for MLflow to answer"
    return retry_until_timeout(function, _is_outage, 60 * _OUTAGE_TIMEOUT_MINUTES, warning)


def wait_for_registry(workspace: Workspace) -> None:
    """Wait until the registry of `workspace` is reachable. Call it after a long stage that did not use the registry."""
    retry_during_outage(lambda: get_mlflow_client(workspace).search_registered_models(max_results=1))


def _is_outage(error: BaseException | None) -> bool:
    """Return whether `error` or its cause means that MLflow, its database or the artifact store is unreachable."""
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import InterfaceError, OperationalError

    if error is None:
        return False
    if isinstance(error, OperationalError | InterfaceError):
        return not isinstance(error.orig, sqlite3.Error)
    if isinstance(error, MlflowException) and error.get_http_status_code() >= 500 and "API request" in str(error):
        return True
    return is_transient_s3_error(error) or _is_outage(error.__cause__ or error.__context__)


def iterate_search_results(search: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    """Yield the results of all pages of `search(*arguments)`, where `search` is a search method of the client."""
    page_token = None
    while True:
        page = search(*arguments, page_token=page_token)
        yield from page
        page_token = page.token
        if not page_token:
            return
