"""A running service for the system tests that only send requests."""

import httpx
import pytest

from helpers import synthetic_data
from helpers.cli_process import CliProcess, find_free_port
from helpers.workspace import API_KEY, MARKUP, ROWS, WorkspaceHarness


@pytest.fixture(scope="module")
def authenticated_service_url(base_model, fine_tuned_model, tmp_path_factory):
    """Start a service that requires `API_KEY` and return its URL.

    It serves `ROWS` and one item whose id, caption and label need escaping. The attribute `price` is served and `cost`
    is not. The service stops after each test file, because an idle one would slow down the remaining tests.
    """
    directory = tmp_path_factory.mktemp("service")
    row_to_escape = {
        **ROWS[-1],
        "id": "SKU-4471/&图",
        "image": synthetic_data.draw_bar_image("red", "top", 777),
        "captions": [MARKUP],
        "label": MARKUP,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSRAY_HOME", str(directory / "workspace"))
        harness = WorkspaceHarness(directory, base_model)
        data_path = harness.write_rows([{**row, "cost": 1} for row in [*ROWS, row_to_escape]])
        version = harness.register_version(fine_tuned_model, indexed=False)
        harness("index", version, data_path, sets=["index.attributes=price"])
        harness.promote(version)
    arguments = ["serve", "shop", "--port", find_free_port(), "--set=queue_seconds=30"]
    with CliProcess(directory, *arguments, CROSSRAY_API_KEY=API_KEY) as service:
        yield service.read_result()["url"]
        service.process.terminate()
        service.wait_for_exit()


@pytest.fixture
def http_client(authenticated_service_url):
    """Return a client that sends the API key to the service."""
    headers = {"Authorization": f"Bearer {API_KEY}"}
    with httpx.Client(base_url=authenticated_service_url, headers=headers, timeout=60, trust_env=False) as client:
        yield client
