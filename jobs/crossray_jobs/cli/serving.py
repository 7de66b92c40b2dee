"""Starts and stops the search service for the commands `serve`, `run`, `demo`, `deploy` and `undeploy`.

Ray Serve is imported only after the cheap checks have passed and Ray has started.
"""

import json
import logging
import shlex
import urllib.request
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from crossray.errors import UserError
from crossray.release.release import Release
from crossray.storage import require_shared_lock
from crossray.workspace import validate_model_name
from crossray_jobs.cli.output import ResultWriter
from crossray_jobs.context import JobContext
from crossray_serve.settings import get_api_key, require_api_key, validate_address

_SAMPLE_HIT_COUNT = 5
_SAMPLE_TIMEOUT_SECONDS = 60

logger = logging.getLogger(__name__)


def validate_service_address(context: JobContext) -> None:
    """Raise `UserError` if `serving.host` and `serving.port` are unavailable, or unsafe without an API key."""
    validate_address(context.settings.serving, context.session.is_embedded)


def serve_until_stopped(
    context: JobContext,
    writer: ResultWriter,
    name: str,
    sample_query: str | None = None,
    extra_fields: Mapping[str, Any] | None = None,
) -> None:
    """Serve the version of `name` with the alias `champion`, and apply promotions and new indexes until Ctrl-C.

    Once the service is ready, its URL is printed with `extra_fields` and the results of a search for `sample_query`.
    """
    workspace, session = context.workspace, context.session
    validate_service_address(context)
    release = Release.from_reference(workspace, name)
    require_shared_lock(release.snapshot.directory)
    logger.info(f"Starting {release}")
    session.start()
    from crossray_serve.controller.watcher import RegistryWatcher
    from crossray_serve.hosting import run_service

    settings = context.settings.serving
    with run_service(workspace, name, release, settings, session.has_gpus, not session.is_embedded) as service:
        sample = _run_sample_search(service.url, sample_query) if sample_query else {}
        try:
            writer.write_result({**release.describe(), **(extra_fields or {}), "url": service.url, **sample})
            logger.info(f"Serving at {service.url}; open it in a browser to search, or press Ctrl-C to stop")
            RegistryWatcher(service, workspace, name).watch_until_stopped()
        except KeyboardInterrupt:
            logger.info("Stopping")


def deploy_to_cluster(context: JobContext, name: str) -> dict[str, Any]:
    """Start or update the service of `name` on the cluster, and return its version, index number and URL."""
    _require_cluster(context, "deploy")
    require_api_key()
    release = Release.from_reference(context.workspace, validate_model_name(name))
    release.validate_snapshot()
    context.session.require_token_on_all_nodes()
    from crossray_serve.hosting import deploy_service

    logger.info(f"Deploying {release}")
    settings = replace(context.settings.serving, host="0.0.0.0")  # HAProxy connects to replicas on other nodes
    return {**release.describe(), "url": deploy_service(context.workspace, name, settings)}


def undeploy_from_cluster(context: JobContext, name: str) -> None:
    """Stop the service of `name` on the joined cluster."""
    _require_cluster(context, "undeploy")
    context.session.start()
    from crossray_serve.hosting import undeploy_service

    undeploy_service(name)


def _require_cluster(context: JobContext, command_name: str) -> None:
    """Raise `UserError` for the command `command_name` if Ray is local to this program, and not a cluster."""
    if context.session.is_embedded:
        raise UserError(
            f"`{command_name}` needs a running cluster: use `crossray submit -- {command_name} NAME`, or set "
            "RAY_ADDRESS on one of its nodes. On one machine, `crossray serve` starts the service."
        )


def _run_sample_search(url: str, query: str) -> dict[str, Any]:
    """Search the service at `url` for the text `query`, and return the hits and the equivalent curl command."""
    body = json.dumps({"text": query, "k": _SAMPLE_HIT_COUNT})
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {get_api_key()}"}
    request = urllib.request.Request(f"{url}/v1/search", body.encode(), headers)
    direct_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct_opener.open(request, timeout=_SAMPLE_TIMEOUT_SECONDS) as response:
        hits = [{key: hit[key] for key in ("id", "score", "text")} for hit in json.load(response)["hits"]]
    return {"try": f"curl {url}/v1/search -H 'Content-Type: application/json' -d {shlex.quote(body)}", "hits": hits}
