"""`JobClient.follow_job` against a fake of Ray's client. tests/cluster/ runs it against the real Jobs API."""

import os
import time
from types import SimpleNamespace

import pytest
from ray.job_submission import JobStatus

from crossray.errors import JobError
from crossray_cluster import job_client
from crossray_cluster.job_client import JobClient

LOG = 'Training\nRegistered shop/1\n{"version": 1}\n'


class FakeSubmissionClient:
    """A job that ends at the fifth status request. Its log stream fails after `streamed_length` characters."""

    streamed_length = len(LOG)

    def __init__(self, address):
        self.address, self.request_count = address, 0

    def get_job_info(self, job_id):
        self.request_count += 1
        if self.request_count == 2:
            raise ConnectionError
        status = JobStatus.SUCCEEDED if self.request_count >= 5 else JobStatus.RUNNING
        return SimpleNamespace(submission_id=job_id, status=status, start_time=time.time() * 1000, driver_exit_code=0)

    def get_job_logs(self, job_id):
        return LOG if self.request_count >= 5 else LOG[:12]

    async def tail_job_logs(self, job_id):
        for character in LOG[: self.streamed_length]:
            yield character
        raise RuntimeError("WebSocket connection closed unexpectedly")


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr("ray.job_submission.JobSubmissionClient", FakeSubmissionClient)
    monkeypatch.setattr(job_client, "_POLL_INTERVAL_SECONDS", 0.01)
    return JobClient("127.0.0.1:1")


@pytest.mark.parametrize("streamed_length", [0, 5, 20, len(LOG)])
def test_follow_job_writes_the_log_once_despite_connection_failures(client, monkeypatch, streamed_length):
    monkeypatch.setattr(FakeSubmissionClient, "streamed_length", streamed_length)
    chunks = []
    result = client.follow_job("job", chunks.append)
    assert "".join(chunks) == LOG
    assert result == {"version": 1, "job_id": "job", "status": "succeeded", "exit_code": 0}


def test_follow_job_times_out_when_the_cluster_is_unreachable(client, monkeypatch):
    monkeypatch.setattr(job_client, "_CONNECTION_TIMEOUT_SECONDS", 0)
    with pytest.raises(JobError, match="may still be running"):
        client.follow_job("job", lambda chunk: None)


def test_address_argument_overrides_the_environment_without_changing_it(client, monkeypatch):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "http://127.0.0.1:2")
    assert JobClient(None)._client.address == "http://127.0.0.1:2"
    assert JobClient("127.0.0.1:1")._client.address == "http://127.0.0.1:1"
    assert os.environ["RAY_API_SERVER_ADDRESS"] == "http://127.0.0.1:2"
