"""Outages of S3 and PostgreSQL, and stores that behave unlike AWS. A proxy in front of SeaweedFS injects the faults."""

import os
import time
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from threading import Timer
from urllib.parse import urlsplit

import pytest

from crossray.errors import ServiceUnavailableError, UserError
from crossray.index import tombstones
from crossray.index.tombstones import Tombstones, write_tombstones
from crossray.registry.client import get_mlflow_client, retry_during_outage
from crossray.storage import StorageError, acquire_lock, acquire_shared_lock, download_to_cache, require_shared_lock
from crossray.storage.s3 import leases
from crossray.storage.s3.path import S3Path
from crossray.workspace import Workspace
from helpers.http_server import serve_http

pytestmark = pytest.mark.cluster

EMPTY_PAGE = b"""<ListBucketResult>
<IsTruncated>true</IsTruncated><NextContinuationToken>2</NextContinuationToken>
</ListBucketResult>"""
LAST_PAGE = b"""<ListBucketResult><Contents>
<Key>directory/file</Key><Size>1</Size><ETag>"1"</ETag><LastModified>2020-01-01T00:00:00Z</LastModified>
</Contents></ListBucketResult>"""


class FaultyProxy(BaseHTTPRequestHandler):
    """Forwards each request to the store, unless `server.respond(request)` returns a status and a body to inject."""

    protocol_version = "HTTP/1.1"

    def forward_request(self):
        body, headers = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        if injected := self.server.respond(self):
            status, content = injected
        else:
            with closing(HTTPConnection(self.server.upstream)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                status, content, headers = response.status, response.read(), dict(response.headers)
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request


@pytest.fixture
def proxy(bucket, monkeypatch):
    upstream = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc
    with serve_http(FaultyProxy, upstream=upstream, respond=lambda _: None) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


def start_outage(proxy, seconds):
    """Answer every request with 503 for the next `seconds`."""
    end_time = time.monotonic() + seconds
    proxy.respond = lambda _: (503, b"") if time.monotonic() < end_time else None


@pytest.mark.slow
def test_reads_and_writes_are_retried_until_the_deadline(bucket, proxy, tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"content")
    start_outage(proxy, 5)
    (bucket / "file").upload_file(tmp_path / "file")
    for read_file in ((bucket / "file").read_bytes, lambda: download_to_cache(bucket / "file").read_bytes()):
        start_outage(proxy, 3)
        assert read_file() == b"content"
    monkeypatch.setenv("CROSSRAY_RETRY_SECONDS", "1")
    start_outage(proxy, 600)
    with pytest.raises(StorageError, match="503"):
        bucket.list_files()


def test_listing_continues_after_an_empty_truncated_page(bucket, proxy):
    proxy.respond = lambda request: (200, LAST_PAGE if "continuation-token=2" in request.path else EMPTY_PAGE)
    assert S3Path(bucket.bucket, "directory").is_dir()
    assert list(S3Path(bucket.bucket, "directory").list_files()) == ["file"]


@pytest.mark.parametrize("header", ["If-None-Match", "If-Match"])
def test_lock_rejects_a_store_that_ignores_conditional_writes(bucket, proxy, monkeypatch, header):
    monkeypatch.setattr(leases, "_checked_buckets", set())
    proxy.respond = lambda request: (200, b"") if header in request.headers else None
    with pytest.raises(UserError, match=f"ignores {header}"), acquire_lock(bucket / "directory"):
        pass
    assert bucket.list_files() == {}


def test_required_shared_lock_rejects_read_only_credentials(bucket, proxy):
    proxy.respond = lambda request: (403, b"") if request.command == "PUT" else None
    assert acquire_shared_lock(bucket / "snapshot") == bucket / "snapshot"  # a short command goes without the lock
    with pytest.raises(UserError, match="s3:PutObject"):
        require_shared_lock(bucket / "snapshot")


def test_stale_tombstones_raise_until_the_store_recovers(bucket, proxy, monkeypatch):
    monkeypatch.setattr(tombstones, "MAX_AGE_SECONDS", 3)
    file = bucket / "removals.json"
    write_tombstones(file, Tombstones(["item"]))
    assert Tombstones.get_current(file).ids == ["item"]
    start_outage(proxy, 5)
    time.sleep(4)
    with pytest.raises(ServiceUnavailableError):
        Tombstones.get_current(file)
    time.sleep(4)
    assert Tombstones.get_current(file).ids == ["item"]


def test_download_cache_eviction_keeps_unrelated_files(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSRAY_COPIES_GIB", "0")
    user_directory = tmp_path / "download_cache" / "data"
    user_directory.mkdir(parents=True)
    (user_directory / "file").write_text("unrelated")
    os.utime(user_directory, (0, 0))
    (bucket / "file").write_bytes(b"content")
    assert download_to_cache(bucket / "file").exists() and (user_directory / "file").exists()


def test_registry_call_is_retried_while_postgresql_restarts(s3_server, tmp_path, monkeypatch):
    s3_server.start_postgres()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", s3_server.database_uri)
    client = get_mlflow_client(Workspace(tmp_path))
    s3_server.stop_service("postgres")
    restart_timer = Timer(3, s3_server.start_postgres)
    restart_timer.start()
    assert retry_during_outage(lambda: client.create_registered_model("shop")).name == "shop"
    restart_timer.join()
    s3_server.stop_service("postgres")
