import shutil
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from crossray.storage import release_all_shared_locks
from crossray.storage.s3.path import S3Path
from stack import BUCKET, SERVER_BINARIES, LocalServices


@contextmanager
def create_public_directory():
    """Yield a directory that PostgreSQL can enter. It runs as another user, who has no access to pytest's."""
    with tempfile.TemporaryDirectory(prefix="stack-") as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)


@pytest.fixture(scope="session")
def server_binaries():
    if missing_binaries := [binary for binary in SERVER_BINARIES if not shutil.which(binary)]:
        pytest.skip(f"{', '.join(missing_binaries)} must be on the PATH; see cluster/stack.py")


@pytest.fixture(scope="module")
def shared_directory():
    with create_public_directory() as directory:
        yield directory


@pytest.fixture(scope="session")
def s3_server(server_binaries):
    with create_public_directory() as directory, LocalServices(directory) as services:
        services.start_s3()
        yield services


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    """An empty directory on S3, with the credentials and an empty download cache in the environment."""
    for name, value in s3_server.environment.items():
        if name.startswith("AWS_"):
            monkeypatch.setenv(name, value)
    monkeypatch.setenv("CROSSRAY_COPIES", str(tmp_path / "download_cache"))
    yield S3Path(BUCKET, uuid.uuid4().hex)
    release_all_shared_locks()
