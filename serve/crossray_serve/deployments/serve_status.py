"""Reads the status of Ray Serve's applications, and waits for them to start."""

import logging
import re
import threading
import time
from collections.abc import Callable

from ray import serve
from ray.serve.schema import ApplicationStatusOverview

from crossray.errors import JobError
from crossray_serve.routing.routing_state import INGRESS_NAME, is_release_application

type ApplicationStatuses = dict[str, ApplicationStatusOverview]

_START_TIMEOUT_SECONDS = 600
_POLL_SECONDS = 0.25
_EXCEPTION_LINE_PATTERN = re.compile(r"^[\w.]+(?:Error|Exception|Failed|Failure|Denied): (.+)", re.MULTILINE)
_REQUIRED_RESOURCES_PATTERN = re.compile(r"Resources required for each replica: (.*?), total")

logger = logging.getLogger(__name__)

# Ray Serve registers and unregisters a module with cloudpickle for each config that it builds, which is not
# thread-safe. Hold this lock around `serve.run_many` and `serve.status` wherever another thread may call them.
serve_config_lock = threading.RLock()


def get_application_statuses() -> ApplicationStatuses:
    """Return the status of every Ray Serve application on the cluster, by name."""
    with serve_config_lock:
        return serve.status().applications


def list_release_applications(service_name: str) -> set[str]:
    """Return the names of the encoder and shard applications of all releases of the service `service_name`."""
    return {name for name in get_application_statuses() if is_release_application(name, service_name)}


def count_running_replicas(application: ApplicationStatusOverview, deployment_name: str) -> int:
    """Return how many replicas of the deployment `deployment_name` in `application` are running."""
    deployment = application.deployments.get(deployment_name)
    return sum(count for state, count in deployment.replica_states.items() if state == "RUNNING") if deployment else 0


def wait_for_applications(application_names: list[str]) -> None:
    """Wait until all of `application_names` are running. Raises `JobError` on a failure or a timeout."""
    _wait_until_ready(application_names, lambda application: application.status == "RUNNING")


def wait_for_ingress(service_name: str) -> None:
    """Wait until an ingress replica of the service is running. Raises `JobError` on a failure or a timeout.

    The rest of the service's application is ignored, since the caller may be the constructor of its controller.
    """
    _wait_until_ready([service_name], lambda application: count_running_replicas(application, INGRESS_NAME) > 0)


def _wait_until_ready(application_names: list[str], is_ready: Callable[[ApplicationStatusOverview], bool]) -> None:
    """Poll until `is_ready` holds for all of `application_names`, and log any wait for cluster resources.

    Raises `JobError` if one of them fails to deploy, or after `_START_TIMEOUT_SECONDS`.
    """
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    logged_requirements: set[str] = set()
    while True:
        statuses = get_application_statuses()
        pending = [statuses[name] for name in application_names if not is_ready(statuses[name])]
        if not pending:
            return
        failed = [application for application in pending if application.status == "DEPLOY_FAILED"]
        if failed or time.monotonic() > deadline:
            raise JobError(_describe_start_failure((failed or pending)[0]))
        messages = " ".join(map(_join_deployment_messages, statuses.values()))
        for requirement in set(_REQUIRED_RESOURCES_PATTERN.findall(messages)) - logged_requirements:
            logger.warning("Waiting for resources for a replica, which needs %s", requirement)
            logged_requirements.add(requirement)
        time.sleep(_POLL_SECONDS)


def _join_deployment_messages(application: ApplicationStatusOverview) -> str:
    """Return the status messages of all deployments in `application` as one string."""
    return " ".join(deployment.message for deployment in application.deployments.values())


def _describe_start_failure(application: ApplicationStatusOverview) -> str:
    """Return why `application` did not start. A failed constructor reports a traceback; its last error is the cause."""
    message = _join_deployment_messages(application) or application.message
    causes: list[str] = _EXCEPTION_LINE_PATTERN.findall(message)
    return causes[-1] if causes else f"The replicas did not start. {message}"
