"""Starts and stops a service: one that lasts as long as `crossray serve`, or a deployed one that needs no client."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from pydantic import TypeAdapter
from ray import serve

from crossray.environment import configure_process
from crossray.errors import CrossrayError, JobError, UserError
from crossray.release.release import Release
from crossray.workspace import Workspace
from crossray_cluster.nodes import require_ray_token
from crossray_cluster.ray_compat import HEAD_NODE_RESOURCE, get_serve_instance, get_threadsafe_handle, uses_ray_token
from crossray_serve.api.middleware import AccessPolicy
from crossray_serve.controller.applications import LOGGING_CONFIG
from crossray_serve.controller.deployment import CONTROLLER_NAME, ControllerDeployment
from crossray_serve.controller.rollout import RolloutController
from crossray_serve.controller.watcher import LOAD_ERROR_PREFIX, read_registry_metadata
from crossray_serve.deployments.ingress import Ingress
from crossray_serve.deployments.serve_status import (
    get_application_statuses,
    list_release_applications,
    wait_for_applications,
)
from crossray_serve.deployments.standalone_ingress import StandaloneIngress
from crossray_serve.routing.routing_state import INGRESS_NAME
from crossray_serve.routing.state_store import RoutingStateStore
from crossray_serve.settings import SHUTDOWN_TIMEOUT_SECONDS, ServingSettings, get_api_key, require_api_key

_REDEPLOY_TIMEOUT_SECONDS = 1200
_INGRESS_OPTIONS: dict[str, Any] = {
    "name": INGRESS_NAME,
    "max_ongoing_requests": 4096,
    "ray_actor_options": {"num_cpus": 0},
    "logging_config": LOGGING_CONFIG,
    "graceful_shutdown_wait_loop_s": 0.2,
    "graceful_shutdown_timeout_s": SHUTDOWN_TIMEOUT_SECONDS + 5,
}
_CONTROLLER_OPTIONS: dict[str, Any] = {
    "name": CONTROLLER_NAME,
    "ray_actor_options": {"num_cpus": 0, "resources": {HEAD_NODE_RESOURCE: 0.001}},  # worker nodes may be removed
    "logging_config": LOGGING_CONFIG,
    "max_constructor_retry_count": 3,
}


@contextmanager
def run_service(
    workspace: Workspace,
    reference: str,
    release: Release,
    settings: ServingSettings,
    use_gpus: bool,
    is_joined_cluster: bool,
) -> Iterator[RolloutController]:
    """Serve `release`, which `reference` resolved to, during the block. Yields once every replica is warmed up.

    If `is_joined_cluster`, the cluster outlives this process, so requests go through Ray Serve's proxy and all
    applications are deleted on exit. Pass the controller to a `RegistryWatcher` to follow `reference`.
    """
    model_name = release.version.name
    has_started_serve = _start_serve(settings, with_proxy=is_joined_cluster)
    controller = RolloutController(model_name, settings, use_gpus)
    ingress = serve.deployment(serve.ingress()(Ingress) if is_joined_cluster else StandaloneIngress, **_INGRESS_OPTIONS)
    application = ingress.bind(model_name, AccessPolicy(get_api_key(), settings.public), settings)
    try:
        target = serve.RunTarget(application, model_name, route_prefix="/" if is_joined_cluster else None)
        serve.run_many([target], wait_for_applications_running=False)
        metadata = read_registry_metadata(workspace, release.version, reference)
        controller.start_service(release, metadata, defer_publishing=not is_joined_cluster)
        yield controller
    finally:
        controller.stop_refreshing()
        serve.delete(model_name)  # before the encoders, so that its requests can finish
        if is_joined_cluster:
            _delete_releases(model_name, shut_down_serve=has_started_serve)


def build_application(model_name: str, settings: ServingSettings, workspace: Workspace) -> serve.Application:
    """Return the Ray Serve application of a deployed service: its ingress replicas and its controller."""
    policy = AccessPolicy(require_api_key(), is_public=False)
    controller = serve.deployment(ControllerDeployment, **_CONTROLLER_OPTIONS).bind(workspace, model_name, settings)
    # max_surge_percent=100: a redeployment starts the new ingress replicas before it stops the old ones.
    options: dict[str, Any] = {**_INGRESS_OPTIONS, "num_replicas": settings.ingress_replicas, "max_surge_percent": 100}
    return serve.deployment(serve.ingress()(Ingress), **options).bind(model_name, policy, settings, controller)


def from_config(arguments: dict[str, Any]) -> serve.Application:
    """Return the application for a Serve config that has this function as its `import_path`.

    The config's `args` are `name`, the registered model to serve, and optionally `serving`, with serving settings.
    """
    configure_process()
    require_ray_token(uses_ray_token())
    settings = TypeAdapter(ServingSettings).validate_python(arguments.get("serving", {}), extra="forbid")
    return build_application(arguments["name"], settings, Workspace.current())


def deploy_service(workspace: Workspace, model_name: str, settings: ServingSettings) -> str:
    """Deploy a service for the champion of `model_name` on the current cluster, and return its URL once it is ready.

    If the service is already deployed, this replaces its settings and code with no failed request.
    """
    has_started_serve = _start_serve(settings, with_proxy=True, replaced_application=model_name)
    is_new = model_name not in get_application_statuses()
    target = serve.RunTarget(build_application(model_name, settings, workspace), model_name)
    serve.run_many([target], wait_for_applications_running=False)
    try:
        wait_for_applications([model_name])
    except CrossrayError:
        if is_new:
            serve.delete(model_name)
            _delete_releases(model_name, shut_down_serve=has_started_serve)
        raise
    _wait_for_current_config(model_name)
    head_node = next(node for node in ray.nodes() if node["Alive"] and HEAD_NODE_RESOURCE in node["Resources"])
    return f"http://{head_node['NodeManagerAddress']}:{settings.port}"


def undeploy_service(model_name: str) -> None:
    """Delete the deployed service of `model_name`, and shut down Ray Serve if it has no other application."""
    _silence_serve_logger()
    if model_name not in get_application_statuses():
        raise UserError(f"{model_name} is not deployed on this cluster.")
    serve.delete(model_name)
    _delete_releases(model_name, shut_down_serve=True)


def _wait_for_current_config(model_name: str) -> None:
    """Wait until the new controller has replaced the encoders that it took over with ones that have its config."""
    controller = get_threadsafe_handle(CONTROLLER_NAME, model_name)
    deadline = time.monotonic() + _REDEPLOY_TIMEOUT_SECONDS
    while True:
        status = controller.get_status.remote().result()
        if status.has_current_config:
            return
        if status.error and status.error.startswith(LOAD_ERROR_PREFIX):
            raise JobError(f"{status.error} The service keeps running with its previous settings and code.")
        if time.monotonic() > deadline:
            raise JobError(
                f"After {_REDEPLOY_TIMEOUT_SECONDS} seconds, the service still has its previous settings and code. "
                f"It keeps trying to apply the new ones. {status.error or ''}"
            )
        time.sleep(1)


def _delete_releases(model_name: str, shut_down_serve: bool) -> None:
    """Delete the routing state, encoders and shards for `model_name`. Serve is shut down only if left empty."""
    RoutingStateStore(model_name).delete_state()
    for application_name in list_release_applications(model_name):
        serve.delete(application_name)
    if shut_down_serve and not get_application_statuses():
        serve.shutdown()


def _start_serve(settings: ServingSettings, with_proxy: bool, replaced_application: str | None = None) -> bool:
    """Start Ray Serve at the address in `settings`, and return True, or return False if it is already running.

    A running instance keeps its address. Raises `UserError` if that is not the validated address in `settings`, or if
    an application other than `replaced_application` has the root route.
    """
    _silence_serve_logger()
    instance = get_serve_instance()
    if instance is None:
        http_options = {"host": settings.host, "port": settings.port}
        serve.start(None if with_proxy else "Disabled", http_options, logging_config=LOGGING_CONFIG)
        return True
    host, port = instance.host, instance.port
    if (host, port) != (settings.host, settings.port):
        raise UserError(f"Ray Serve already runs on this cluster; use its address with --host {host} --port {port}.")
    for application_name, route_prefix in instance.route_prefixes.items():
        if route_prefix == "/" and application_name != replaced_application:
            raise UserError(f"This cluster already serves {application_name} at {host}:{port}; stop that first.")
    return False


def _silence_serve_logger() -> None:
    """Hide Ray Serve's log messages in this process, since Crossray reports progress and failures itself."""
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
