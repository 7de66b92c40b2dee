"""The environment variables of the processes that Crossray starts. Importing Crossray changes no variable."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import urlsplit

from crossray.errors import UserError

# Set only for the processes that Crossray starts on a cluster. It is visible in job listings, so it has no secret.
FORWARDED_VARIABLE = "CROSSRAY_SENT"
_FORWARDED_NAMES = (
    "CROSSRAY_HOME",
    "CROSSRAY_NODE_GROUPS",
    "CROSSRAY_NODE_TIMEOUT_SECONDS",
    "CROSSRAY_RETRY_SECONDS",
    "MLFLOW_TRACKING_URI",
    "MLFLOW_S3_ENDPOINT_URL",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)
_LIBRARY_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "USE_HUB_KERNELS": "NO",
    # With its default settings, MLflow blocks silently for four minutes when its server is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_PROCESS_DEFAULTS = {
    **_LIBRARY_DEFAULTS,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*@|(?<=[?&])(password|token|secret)=[^&\s]*", re.IGNORECASE)


def configure_process() -> None:
    """Disable telemetry, and set the environment variables that a job's submitter sent in `FORWARDED_VARIABLE`.

    Call this before MLflow or transformers is imported. A forwarded loopback address may be the sender's tunnel, so a
    value that is set on the node takes precedence over it.
    """
    for name, value in _PROCESS_DEFAULTS.items():
        os.environ.setdefault(name, value)
    for name, value in json.loads(os.environ.get(FORWARDED_VARIABLE, "{}")).items():
        is_loopback = "://" in value and urlsplit(value).hostname in ("localhost", "127.0.0.1", "::1")
        if not (os.environ.get(name) and is_loopback):
            os.environ[name] = value


@contextmanager
def use_library_defaults() -> Iterator[None]:
    """Disable MLflow's and Hugging Face's telemetry inside the block, for a call from another program.

    A variable that the caller has set keeps its value.
    """
    with override_environment({name: value for name, value in _LIBRARY_DEFAULTS.items() if name not in os.environ}):
        yield


@contextmanager
def override_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables in `values` inside the block, and restore their previous values afterwards."""
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def read_seconds_variable(name: str, default: float) -> float:
    """Return the number of seconds in the environment variable `name`, or `default` if it is unset or empty."""
    value = os.environ.get(name) or str(default)
    if not re.fullmatch(r"\d+(\.\d+)?", value):
        raise UserError(f"{name} must be a number of seconds, not {value!r}.")
    return float(value)


def redact_secrets(text: str) -> str:
    """Return `text` without the user information and the secret query parameters of its URLs."""
    return _SECRET_IN_URL.sub("", text)


def list_excluded_variables() -> list[str]:
    """Return the names of the environment variables that are not sent to a cluster, as their URL has a credential."""
    return [name for name in _FORWARDED_NAMES if _SECRET_IN_URL.search(os.environ.get(name, ""))]


def pack_forwarded_variables() -> dict[str, str]:
    """Return `{FORWARDED_VARIABLE: json}`, with the credential-free environment variables to send to a cluster."""
    names = sorted(set(_FORWARDED_NAMES) - set(list_excluded_variables()))
    return {FORWARDED_VARIABLE: json.dumps({name: value for name in names if (value := os.environ.get(name))})}
