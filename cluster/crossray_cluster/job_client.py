"""Submit, follow and stop jobs through Ray's Jobs API. Ray's client adds the authentication token itself."""

import asyncio
import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from crossray.environment import override_environment, redact_secrets
from crossray.errors import JobError, UserError
from crossray.logs import is_verbose

_DEFAULT_ADDRESS = "http://127.0.0.1:8265"
_ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
_POLL_INTERVAL_SECONDS = 1
_CONNECTION_TIMEOUT_SECONDS = 120
_PENDING_NOTICE_SECONDS = 15
_EXIT_CODES = {"SUCCEEDED": 0, "STOPPED": 130}
_FIRST_SIGNAL_EXIT_CODE = 128

logger = logging.getLogger(__name__)


class JobClient:
    """A client for the Jobs API at `address`, which defaults to RAY_API_SERVER_ADDRESS and then to this machine."""

    def __init__(self, address: str | None) -> None:
        configured = [os.environ.get(name, "") for name in _ADDRESS_VARIABLES]
        address = address or next((value for value in configured if value.startswith("http")), _DEFAULT_ADDRESS)
        self._address = address if "://" in address else f"http://{address}"
        if not self._address.startswith("http"):
            raise UserError(f"--address takes the URL of Ray's dashboard, such as {_DEFAULT_ADDRESS}, not {address}.")
        from ray.job_submission import JobSubmissionClient

        # Ray gives either variable precedence over its `address` argument.
        with override_environment(dict.fromkeys(_ADDRESS_VARIABLES, "")), self._translate_errors():
            self._client = JobSubmissionClient(self._address)

    def submit_job(
        self, command_name: str, *, entrypoint: str, runtime_env: dict[str, Any], metadata: dict[str, str]
    ) -> str:
        """Submit the shell command `entrypoint`, and return the job's id, which contains `command_name`."""
        job_id = f"crossray-{command_name}-{uuid.uuid4().hex[:8]}"
        with _suppress_info_logs(), self._translate_errors():
            self._client.submit_job(
                entrypoint=entrypoint, runtime_env=runtime_env, metadata=metadata, submission_id=job_id
            )
        return job_id

    def follow_job(self, job_id: str, write_log: Callable[[str], object]) -> dict[str, Any]:
        """Pass the job's log to `write_log` as it grows, and return the job's result and `exit_code` when it ends.

        A connection failure does not end the job, and raises `JobError` after `_CONNECTION_TIMEOUT_SECONDS`.
        """
        log_writer = _LogWriter(write_log)
        log_stream = threading.Thread(target=asyncio.run, args=(self._stream_log(job_id, log_writer),), daemon=True)
        log_stream.start()
        last_response_time, pending_message = time.monotonic(), None
        while True:
            try:
                details = self._get_job_details(job_id)
                if details.status.is_terminal():
                    log_writer.write(log := self.get_job_logs(job_id), offset=0)
                    return _build_result(details, log)
                if not log_stream.is_alive():  # the WebSocket failed, for example at a proxy
                    log_writer.write(self.get_job_logs(job_id), offset=0)
            except JobError as error:
                if time.monotonic() - last_response_time > _CONNECTION_TIMEOUT_SECONDS:
                    raise JobError(f"{error} The job {job_id} may still be running.") from None
            else:
                last_response_time = time.monotonic()
                is_delayed = time.time() - details.start_time / 1000 > _PENDING_NOTICE_SECONDS
                if details.status == "PENDING" and is_delayed and details.message != pending_message:
                    pending_message = details.message
                    logger.info("%s", pending_message)
            time.sleep(_POLL_INTERVAL_SECONDS)

    def get_job_logs(self, job_id: str) -> str:
        """Return the job's log so far."""
        with self._translate_errors(job_id):
            return str(self._client.get_job_logs(job_id))

    def stop_job(self, job_id: str) -> dict[str, Any]:
        """Stop the job, wait until it has ended, and return its description."""
        with self._translate_errors(job_id):
            self._client.stop_job(job_id)
        while not (details := self._get_job_details(job_id)).status.is_terminal():
            time.sleep(_POLL_INTERVAL_SECONDS)
        return _describe_job(details)

    def list_jobs(self) -> list[dict[str, Any]]:
        """Return a description of each submitted job, oldest first."""
        with self._translate_errors():
            jobs = [job for job in self._client.list_jobs() if job.submission_id]
        return [_describe_job(job) for job in sorted(jobs, key=lambda job: job.start_time or 0)]

    async def _stream_log(self, job_id: str, log_writer: _LogWriter) -> None:
        """Pass the job's log to `log_writer` from a WebSocket, until the job ends or the connection fails."""
        offset = 0
        try:
            async for chunk in self._client.tail_job_logs(job_id):
                log_writer.write(chunk, offset)
                offset += len(chunk)
        except Exception as error:
            logger.debug("Cannot stream the log of %s; polling it instead", job_id, exc_info=error)

    def _get_job_details(self, job_id: str) -> Any:
        """Return Ray's `JobDetails` for the job `job_id`."""
        with self._translate_errors(job_id):
            return self._client.get_job_info(job_id)

    @contextmanager
    def _translate_errors(self, job_id: str | None = None) -> Iterator[None]:
        """Raise the errors of Ray's client as `UserError` or `JobError`."""
        from ray.exceptions import AuthenticationError

        address = redact_secrets(self._address)
        try:
            yield
        except AuthenticationError:
            raise UserError(
                f"Ray at {address} requires its token; set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN or "
                "RAY_AUTH_TOKEN_PATH."
            ) from None
        except OSError:
            raise JobError(f"Ray's Jobs API is unreachable at {address}; see --address.") from None
        except RuntimeError as error:
            if job_id and "404" in str(error):
                raise UserError(f"The cluster has no job {job_id}; `crossray jobs` lists them.") from None
            raise JobError(f"Ray at {address} rejected the request: {error}") from None


class _LogWriter:
    """Writes each character of a log once, although the WebSocket and the polling thread deliver overlapping text."""

    def __init__(self, write_log: Callable[[str], object]) -> None:
        self._write_log = write_log
        self._written_length = 0
        self._lock = threading.Lock()

    def write(self, text: str, offset: int) -> None:
        """Write the part of `text`, which starts at character `offset` of the log, that has not been written."""
        with self._lock:
            if new_text := text[self._written_length - offset :]:
                self._write_log(new_text)
                self._written_length += len(new_text)


@contextmanager
def _suppress_info_logs() -> Iterator[None]:
    """Disable INFO records inside the block, unless logging is verbose. Ray's client logs each upload."""
    previous_level = logging.root.manager.disable
    if not is_verbose():
        logging.disable(max(previous_level, logging.INFO))
    try:
        yield
    finally:
        logging.disable(previous_level)


def _describe_job(details: Any) -> dict[str, Any]:
    """Return the id, status, start time and command in Ray's `JobDetails`, as `crossray jobs` lists them."""
    return {
        "job_id": details.submission_id,
        "status": details.status.value.lower(),
        "started": datetime.fromtimestamp((details.start_time or 0) / 1000, UTC).isoformat(timespec="seconds"),
        "command": (details.metadata or {}).get("crossray", details.entrypoint),
    }


def _build_result(details: Any, log: str) -> dict[str, Any]:
    """Return the last JSON object that the command printed under --json, with the job's status and exit code.

    A job whose process or node died has no exit code of its own, and gets 1 and Ray's message.
    """
    has_error_code = 0 < (details.driver_exit_code or 0) < _FIRST_SIGNAL_EXIT_CODE
    exit_code = _EXIT_CODES.get(details.status.value, details.driver_exit_code if has_error_code else 1)
    result: dict[str, Any] = {}
    for line in log.splitlines():
        if line.startswith('{"'):
            with suppress(ValueError):
                result = json.loads(line)
    if exit_code and details.driver_exit_code != exit_code:
        reason = str(details.message).partition("last available logs")[0].rstrip(", ")
        logger.warning("%s", reason)
        result.setdefault("error", {"message": reason})
    return {**result, "job_id": details.submission_id, "status": details.status.value.lower(), "exit_code": exit_code}
