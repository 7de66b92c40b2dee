"""ASGI middleware that runs before a request's body is parsed: access control and request metrics."""

import hmac
import ipaddress
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import parse_qs, quote

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from crossray_serve.api.error_handlers import build_error_response
from crossray_serve.metrics import Metrics

THUMBNAIL_PATH = "/v1/thumbnail"
_PROBE_PATHS = ("/healthz", "/readyz")
_PAGE_PATH_PATTERN = re.compile(r"/|/page/[\w.]+")
_SIGNATURE_PERIOD_SECONDS = 3600


@dataclass(frozen=True)
class AccessPolicy:
    """Decides which requests are allowed.

    With an `api_key`, a request needs the key or a signed URL. Without one, it must address the service by IP address
    or as `localhost`, unless the service `is_public`.
    """

    api_key: str | None
    is_public: bool

    def build_thumbnail_url(self, item_id: str, image_hash: str) -> str:
        """Return the URL path of an item's thumbnail, with a signature if the service has an API key.

        A signed URL stays the same for an hour, so that browsers can cache it, and is valid for one more hour.
        """
        url = f"{THUMBNAIL_PATH}?id={quote(item_id, safe='')}&v={image_hash[:8]}"
        if not self.api_key:
            return url
        expires = str((int(time.time()) // _SIGNATURE_PERIOD_SECONDS + 2) * _SIGNATURE_PERIOD_SECONDS)
        return f"{url}&expires={expires}&signature={self._compute_signature(item_id, expires)}"

    def check_request(self, scope: Scope, headers: Headers) -> Response | None:
        """Return the response with status 401 or 403 that rejects a request, or None if the request is allowed."""
        path = scope["path"]
        if path in _PROBE_PATHS:
            return None
        if not self.api_key:
            # Through DNS rebinding, a page on another site could otherwise reach loopback under its own host name.
            if self.is_public or _is_address_or_localhost(headers.get("host", "localhost")):
                return None
            return build_error_response(
                403, "A Host header other than localhost or an IP address needs a service with an API key or --public."
            )
        scheme, _, token = headers.get("authorization", "").partition(" ")
        has_key = hmac.compare_digest(token.encode("latin-1"), self.api_key.encode()) and scheme.lower() == "bearer"
        if has_key or _PAGE_PATH_PATTERN.fullmatch(path):
            return None
        if path == THUMBNAIL_PATH and self._has_valid_signature(scope["query_string"]):
            return None
        return build_error_response(401, "Send `Authorization: Bearer KEY`.", {"WWW-Authenticate": "Bearer"})

    def _compute_signature(self, item_id: str, expires: str) -> str:
        """Return the HMAC, under the API key, that grants access to `item_id` until the Unix time `expires`."""
        return hmac.digest((self.api_key or "").encode(), f"{expires}:{item_id}".encode(), "sha256").hex()[:32]

    def _has_valid_signature(self, query_string: bytes) -> bool:
        """Return whether a thumbnail URL's `query_string` has one item id with an authentic, unexpired signature."""
        parameters = parse_qs(query_string.decode("latin-1"))
        if any(len(parameters.get(name, [])) != 1 for name in ("id", "expires", "signature")):
            return False
        [item_id], [expires], [signature] = parameters["id"], parameters["expires"], parameters["signature"]
        is_authentic = hmac.compare_digest(signature.encode(), self._compute_signature(item_id, expires).encode())
        return is_authentic and expires.isdecimal() and int(expires) > time.time()


def _is_address_or_localhost(host: str) -> bool:
    """Return whether the Host header `host` is an IP address or `localhost`, which DNS cannot rebind."""
    name = re.sub(r":\d*$", "", host).strip("[]").lower()
    try:
        return bool(ipaddress.ip_address(name))
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


class AccessMiddleware:
    """Rejects requests that `policy` does not allow, and sends a multipart search to the upload route."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            if rejection := self._policy.check_request(scope, headers):
                return await rejection(scope, receive, send)
            if scope["path"] == "/v1/search" and headers.get("content-type", "").startswith("multipart/"):
                scope["path"] += "/upload"
        await self._app(scope, receive, send)


class MetricsMiddleware:
    """Counts requests, and records the duration of successful POST requests.

    The label `route` is a route's pattern and never the path that a client sent, which keeps its values few.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics, get_version_name: Callable[[], str]) -> None:
        self._app = app
        self._metrics = metrics
        self._get_version_name = get_version_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, version_name, status = time.monotonic(), self._get_version_name(), 500

        async def send_and_record_status(message: Message) -> None:
            """Send `message`, and record its status if it starts the response."""
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        finally:
            if scope["type"] == "http":
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.requests.labels(route, status, version_name).inc()
                if scope["method"] == "POST" and status == 200:
                    self._metrics.stage_seconds.labels("request", version_name).observe(time.monotonic() - start_time)
