"""Hooks and fixtures for all tests.

tests/gpu runs on hosts without Ray or MLflow, and the thread limit must be set before torch is imported, so the
fixtures import what they need when they run.
"""

import gc
import json
import os
import tarfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from crossray.environment import configure_process

TESTS_DIRECTORY = Path(__file__).parent
# pytest-xdist hands out files in this order, longest first, so that no worker starts a long file when the rest is done.
LONGEST_TEST_PATHS = (
    "cluster/test_autoscaler.py",
    "cluster/test_two_nodes.py",
    "system/test_reference.py",
    "system",
    "cluster",
)

pytest.register_assert_rewrite("helpers")
configure_process()
gc.set_threshold(200_000)  # as in a command; garbage collection otherwise takes a fifth of the import time

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already occupy the cores. Ray's actors choose their own thread count, and must not spin while waiting.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Report a skipped test as a failure.")


def pytest_itemcollected(item):
    """Mark every test that depends on the real datasets as `real_data`."""
    if "real_data_directory" in item.fixturenames:
        item.add_marker("real_data")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Under pytest-xdist, move the tests in `LONGEST_TEST_PATHS` to the front."""

    def get_priority(item):
        matches = [item.path.is_relative_to(TESTS_DIRECTORY / path) for path in LONGEST_TEST_PATHS]
        return matches.index(True) if any(matches) else len(matches)

    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=get_priority)


def pytest_runtest_setup(item):
    """Skip a test that is marked `gpu` where there is no CUDA device."""
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("requires a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Apply `--no-skips`."""
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def isolated_workspace(tmp_path_factory):
    """Point Crossray at a temporary workspace, so that no test uses the developer's workspace, registry or cluster."""
    from crossray.workspace import Workspace

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSRAY_HOME", str(tmp_path_factory.mktemp("home")))
        for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "CROSSRAY_API_KEY"):
            patch.delenv(name, raising=False)
        yield Workspace.current()


@pytest.fixture(scope="session")
def siglip_checkpoint(tmp_path_factory) -> Path:
    """Return the directory of a tiny transformers checkpoint with random weights."""
    from helpers import tiny_models

    return tiny_models.write_checkpoint(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session", params=["siglip", "siglip2", "clip", "chinese_clip"])
def checkpoint_per_family(request, tmp_path_factory) -> Path:
    """Return a tiny transformers checkpoint of each supported model family in turn."""
    from helpers import tiny_models

    return tiny_models.write_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="session")
def synthetic_parquet(tmp_path_factory) -> Path:
    """Return a Parquet file of 240 captioned images of colored bars."""
    from helpers.synthetic_data import generate_bar_rows, write_parquet

    return write_parquet(tmp_path_factory.mktemp("data") / "bars.parquet", generate_bar_rows())


@pytest.fixture(scope="session")
def real_data_directory() -> Path:
    """Return `CROSSRAY_TEST_DATA`, the directory of the datasets that this repository may not redistribute."""
    directory = Path(os.environ.get("CROSSRAY_TEST_DATA", "")).resolve()
    if not (directory / "rsicd").is_dir():
        pytest.skip("requires CROSSRAY_TEST_DATA to name a directory that contains rsicd/")
    return directory


@pytest.fixture(scope="session")
def require_openvino() -> None:
    """Skip the test where the int8 engine cannot run."""
    from crossray.inference import int8

    if not int8.is_int8_supported():
        pytest.skip("requires OpenVINO and an x86 CPU with AVX2")


@pytest.fixture(scope="session")
def base_model(siglip_checkpoint, isolated_workspace) -> Path:
    """Return the directory of `siglip_checkpoint` converted to Crossray's model format."""
    from crossray.registry.references import resolve_model_path

    return resolve_model_path(isolated_workspace, str(siglip_checkpoint))


@pytest.fixture(scope="session")
def dataset(synthetic_parquet):
    """Return `synthetic_parquet` as a prepared `Dataset`."""
    from helpers import stages

    return stages.prepare_locally(synthetic_parquet)


@pytest.fixture(scope="session")
def fine_tuned_model(base_model, dataset, tmp_path_factory) -> Path:
    """Return the directory of `base_model` after fine-tuning on `dataset`."""
    from helpers import stages

    return stages.write_fine_tuned_model(base_model, dataset, tmp_path_factory.mktemp("fine_tuned"))


@pytest.fixture
def format_1(tmp_path, monkeypatch) -> dict:
    """Extract the workspace that version 0.1.0 wrote, with its inputs, and return the outputs that it gave."""
    with tarfile.open(TESTS_DIRECTORY / "fixtures" / "format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("CROSSRAY_HOME", str(tmp_path / "workspace"))
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())
