"""The boto3 client: its configuration, retries through an outage, and the translation of its errors."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from threading import Lock
from typing import Any

from crossray.environment import read_seconds_variable
from crossray.errors import SystemFailure
from crossray.retries import retry_until_timeout

_MAX_CONCURRENCY = 16
_DEFAULT_RETRY_SECONDS = 30
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown", "Throttling", "ThrottlingException")
_client_lock = Lock()
_retries_enabled = ContextVar("retries_enabled", default=True)


class StorageError(SystemFailure):
    """A request to S3 failed.

    It is not an `OSError`, so that no reader mistakes an outage for a bad file and rejects its row.
    """


class AccessDeniedError(StorageError):
    """The credentials are missing, or do not allow the request."""


class PreconditionFailedError(StorageError):
    """A conditional write failed because the object exists or has changed."""


_ERROR_TYPES_BY_STATUS = {403: AccessDeniedError, 409: PreconditionFailedError, 412: PreconditionFailedError}


def get_client() -> Any:
    """Return this process's boto3 client for the endpoint that the environment names."""
    with _client_lock:
        return _create_client(os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"))


@cache
def _create_client(endpoint_url: str | None) -> Any:
    """Return an S3 client for `endpoint_url`. It uses EC2 metadata credentials only if the user enabled them."""
    import boto3
    import botocore.session
    from botocore.config import Config

    session = botocore.session.get_session()
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "true").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    # boto3's retries last only about a second, but they let a multipart transfer continue instead of restarting.
    retries = {"mode": "standard", "total_max_attempts": 2}
    config = Config(max_pool_connections=4 * _MAX_CONCURRENCY, connect_timeout=5, read_timeout=30, retries=retries)
    return boto3.Session(botocore_session=session).client(
        "s3", endpoint_url=endpoint_url or os.environ.get("MLFLOW_S3_ENDPOINT_URL"), config=config
    )


def call_with_retries[T](url: object, function: Callable[[Any], T]) -> T:
    """Call `function` with the client, and retry it through an outage of up to CROSSRAY_RETRY_SECONDS.

    `url` names the object in error messages. A missing object raises `FileNotFoundError`, a range past its end raises
    `EOFError`, and any other failure raises `StorageError`.
    """
    timeout_seconds = 0.0
    if _retries_enabled.get():
        timeout_seconds = read_seconds_variable("CROSSRAY_RETRY_SECONDS", _DEFAULT_RETRY_SECONDS)
    warning = f"Waiting up to {timeout_seconds:g} seconds for S3"
    with _translate_errors(url):
        return retry_until_timeout(lambda: function(get_client()), is_transient_s3_error, timeout_seconds, warning)


@contextmanager
def disable_retries() -> Iterator[None]:
    """Make S3 requests fail immediately inside the block, for callers that must not wait through an outage."""
    token = _retries_enabled.set(False)
    try:
        yield
    finally:
        _retries_enabled.reset(token)


def is_transient_s3_error(error: BaseException | None) -> bool:
    """Return whether `error` is a boto3 error that a retry may resolve: throttling, or a server or network failure."""
    from boto3.exceptions import RetriesExceededError, S3UploadFailedError
    from botocore import exceptions

    if isinstance(error, S3UploadFailedError):
        return is_transient_s3_error(error.__context__)
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status in _TRANSIENT_STATUSES or error.response.get("Error", {}).get("Code") in _TRANSIENT_CODES
    network_errors = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
    return isinstance(error, (*network_errors, RetriesExceededError)) and not isinstance(error, exceptions.SSLError)


@contextmanager
def _translate_errors(url: object) -> Iterator[None]:
    """Convert the block's boto3 errors about `url` to `FileNotFoundError`, `EOFError` or a `StorageError`."""
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

    try:
        yield
    except NoCredentialsError:
        raise AccessDeniedError(
            f"There are no AWS credentials for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
            "for an EC2 instance's role, set AWS_EC2_METADATA_DISABLED=false."
        ) from None
    except ClientError as error:
        code = error.response["Error"].get("Code")
        if code in ("404", "NoSuchKey"):
            raise FileNotFoundError(f"{url} does not exist.") from None
        if code == "InvalidRange":
            raise EOFError from None
        error_type = _ERROR_TYPES_BY_STATUS.get(error.response["ResponseMetadata"].get("HTTPStatusCode"), StorageError)
        raise error_type(
            f"S3 rejected the request for {url}: {error.response['Error'].get('Message')} ({code})"
        ) from None
    except (BotoCoreError, Boto3Error) as error:
        raise StorageError(f"S3 failed at {url} (see AWS_ENDPOINT_URL): {error}") from None


def map_concurrently[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `function(item)` for each of `items`, in order, from a thread pool. It is for I/O-bound functions.

    The threads inherit the caller's context variables, so `disable_retries` applies to them.
    """
    with ThreadPoolExecutor(_MAX_CONCURRENCY) as executor:
        context = copy_context()
        return list(executor.map(lambda item: context.copy().run(function, item), items))
