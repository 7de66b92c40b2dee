"""Assembles the FastAPI application, and defines its status routes, its probes and the search page."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import FileResponse, Response
from starlette.staticfiles import StaticFiles

import crossray
from crossray.errors import ServiceUnavailableError
from crossray.index.tombstones import Tombstones
from crossray_serve.api.body_limits import BodyLimitMiddleware
from crossray_serve.api.error_handlers import OPENAPI_ERROR_RESPONSES, add_error_handlers
from crossray_serve.api.middleware import AccessMiddleware, AccessPolicy, MetricsMiddleware
from crossray_serve.api.openai_routes import create_openai_routes
from crossray_serve.api.schema import ReleaseDetails
from crossray_serve.api.search_routes import create_search_routes
from crossray_serve.metrics import MergedCollector, Metrics
from crossray_serve.routing.router import READY_TIMEOUT_SECONDS, ReleaseRouter

type GatherMetrics = Callable[[], Awaitable[MergedCollector]]

_PAGE_DIRECTORY = Path(__file__).parents[1] / "page"
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
}


def create_app(
    router: ReleaseRouter, metrics: Metrics, policy: AccessPolicy, gather_metrics: GatherMetrics | None = None
) -> FastAPI:
    """Return the HTTP application that answers from `router`'s active release, under the access `policy`.

    `/metrics` shows `metrics`, or in a service with several ingress replicas, the result of `gather_metrics`.
    """

    def get_version_name() -> str:
        """Return the served version, such as `photos/3`, or an empty string before the first release."""
        return router.active_client.version_name if router.active_client else ""

    app = FastAPIOffline(
        title="Crossray", version=crossray.__version__, redoc_url=None, responses=OPENAPI_ERROR_RESPONSES
    )
    # The middleware that is added last runs first.
    app.add_middleware(BodyLimitMiddleware)
    app.add_middleware(AccessMiddleware, policy=policy)
    app.add_middleware(MetricsMiddleware, metrics=metrics, get_version_name=get_version_name)
    # This dependency only makes `/docs` ask for the key; AccessMiddleware checks it.
    dependencies = [Depends(HTTPBearer(auto_error=False))] if policy.api_key else []
    app.include_router(create_search_routes(router, policy), dependencies=dependencies)
    app.include_router(create_openai_routes(router), dependencies=dependencies)
    app.include_router(_create_status_routes(router, metrics, gather_metrics), dependencies=dependencies)
    app.include_router(_create_public_routes(router))
    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))
    add_error_handlers(app)
    return app


def _create_status_routes(router: ReleaseRouter, metrics: Metrics, gather_metrics: GatherMetrics | None) -> APIRouter:
    """Return the routes `/v1/release` and `/metrics`. See `create_app` for the parameters."""
    routes = APIRouter()

    @routes.get("/v1/release", response_model=ReleaseDetails)
    async def get_release() -> dict[str, Any]:
        """Describe the served release: its size, its filter fields, its mean recall and its promotion history."""
        async with router.acquire_release() as client:
            manifest, state = client.release.snapshot.manifest, router.state
            statistics = await asyncio.to_thread(client.get_index_statistics)
        return {
            "release": client.release_info,
            "items": statistics.item_count,
            "width": manifest.embedding_dim,
            "indexed_as_of": state.data_timestamp,
            "attributes": manifest.inputs.attributes,
            "labels": statistics.labels,
            "mean_recall": state.metadata.mean_recall,
            "history": state.metadata.history,
        }

    @routes.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def get_metrics() -> Response:
        """Return the service's metrics in Prometheus's text format."""
        collector = await gather_metrics() if gather_metrics else metrics.registry
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    return routes


def _create_public_routes(router: ReleaseRouter) -> APIRouter:
    """Return the routes that need no API key: the probes and the search page."""
    routes = APIRouter()

    @routes.get("/healthz")
    async def check_liveness() -> dict[str, str]:
        """Return status 200 while the service is running."""
        return {"status": "ok"}

    @routes.get("/readyz")
    async def check_readiness() -> dict[str, Any]:
        """Return status 200 if the service can answer searches. `problem` says why its release may be out of date."""
        async with router.acquire_release() as client:
            try:
                await asyncio.wait_for(client.ping_encoders(), READY_TIMEOUT_SECONDS)
            except Exception as error:
                raise ServiceUnavailableError("An encoder or a shard is unavailable.") from error
            await asyncio.to_thread(Tombstones.get_current, client.release.tombstones_file)  # raises if unreadable
        return {"status": "ready", "release": client.release_info, "problem": router.state.error}

    @routes.get("/", include_in_schema=False)
    async def get_page() -> Response:
        """Return the HTML of the search page."""
        return FileResponse(_PAGE_DIRECTORY / "index.html", headers=_PAGE_HEADERS)

    return routes
