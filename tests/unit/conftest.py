"""Fixtures for the unit tests that need a registry."""

import shutil

import pytest

from crossray.registry.client import get_mlflow_client
from crossray.workspace import Workspace


@pytest.fixture(scope="session")
def empty_workspace(tmp_path_factory):
    """Return the root of a workspace with an empty registry. Tests copy it, since creating the tables takes 1 s."""
    workspace = Workspace(tmp_path_factory.mktemp("empty"))
    get_mlflow_client(workspace)
    return workspace.root


@pytest.fixture
def harness(base_model, fine_tuned_model, empty_workspace, tmp_path, monkeypatch):
    """Return a `WorkspaceHarness` in a new workspace."""
    from helpers.workspace import WorkspaceHarness  # imports Ray, which most unit tests do not need

    monkeypatch.setenv("CROSSRAY_HOME", str(shutil.copytree(empty_workspace, tmp_path / "home")))
    return WorkspaceHarness(tmp_path, base_model)
