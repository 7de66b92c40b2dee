"""Limits on the size, the arrival rate and the complexity of request bodies, applied before they are parsed."""

import asyncio
import json
from collections import deque
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from crossray_serve.api.error_handlers import build_error_response
from crossray_serve.api.schema import MAX_BODY_BYTES, MAX_JSON_VALUES
from crossray_serve.errors import OverloadedError

MAX_BUFFERED_BYTES = 8 * MAX_BODY_BYTES  # the total over all requests
MIN_BYTES_PER_SECOND = 8 * 2**10
MAX_LAG_SECONDS = 10.0  # how far an upload may fall behind MIN_BYTES_PER_SECOND
_EVICTABLE_AFTER_SECONDS = 1
_SMALL_BODY_BYTES = 2**16  # a body up to this size is never rejected for lack of memory
_TOO_LARGE_MESSAGE = f"The request body is larger than {MAX_BODY_BYTES // 2**20} MiB."


@dataclass(eq=False)
class _Upload:
    """The buffered body of one request."""

    start_time: float
    timeout: asyncio.Timeout
    messages: deque[Message] = field(default_factory=deque)
    buffered_bytes: int = 0
    is_evicted: bool = False


class BodyLimitMiddleware:
    """Buffers each request body, and passes it to `app` only if it is within the limits."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._buffered_bytes = 0
        self._incomplete_uploads: dict[_Upload, None] = {}  # an ordered set, oldest first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Buffer the request's body and call the application, or respond with status 408, 413 or 429."""
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        headers, now = Headers(scope=scope), asyncio.get_running_loop().time()
        upload = _Upload(now, asyncio.timeout_at(now + MAX_LAG_SECONDS))

        async def replay_body() -> Message:
            """Return the next buffered message, and after the last one, the server's next message."""
            return upload.messages.popleft() if upload.messages else await receive()

        try:
            content_length = headers.get("content-length", "")
            if content_length.isdecimal() and int(content_length) > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE_MESSAGE)
            await self._read_body(upload, receive)
            if upload.buffered_bytes > MAX_JSON_VALUES and not headers.get("content-type", "").startswith("multipart/"):
                _check_value_count(b"".join(message.get("body", b"") for message in upload.messages))
        except HTTPException as error:
            self._release_buffer(upload)
            upload.messages.clear()
            response_headers = {"Connection": "close"} if error.status_code == 408 else None
            await build_error_response(error.status_code, error.detail, response_headers)(scope, receive, send)
        else:
            await self._app(scope, replay_body, send)
        finally:
            self._release_buffer(upload)

    async def _read_body(self, upload: _Upload, receive: Receive) -> None:
        """Buffer the body in `upload`. Raises `HTTPException` if it is too large or too slow, or is evicted."""
        loop, has_more = asyncio.get_running_loop(), True
        self._incomplete_uploads[upload] = None
        try:
            async with upload.timeout as timeout:
                while has_more:
                    message = await receive()
                    upload.messages.append(message)
                    if upload.is_evicted:
                        raise TimeoutError
                    size, has_more = len(message.get("body", b"")), message.get("more_body", False)
                    upload.buffered_bytes += size
                    self._buffered_bytes += size
                    if upload.buffered_bytes > MAX_BODY_BYTES:
                        raise HTTPException(413, _TOO_LARGE_MESSAGE)
                    if upload.buffered_bytes > _SMALL_BODY_BYTES:
                        self._evict_uploads(upload, loop.time())
                    if has_more:  # each chunk extends the deadline by its duration at the minimum rate
                        deadline = (timeout.when() or 0) + size / MIN_BYTES_PER_SECOND
                        timeout.reschedule(min(deadline, loop.time() + MAX_LAG_SECONDS))
        except TimeoutError:
            if upload.is_evicted:
                raise HTTPException(429, str(OverloadedError())) from None
            raise HTTPException(
                408, f"The body fell {MAX_LAG_SECONDS:g} seconds behind {MIN_BYTES_PER_SECOND // 2**10} KiB a second."
            ) from None
        finally:
            del self._incomplete_uploads[upload]

    def _evict_uploads(self, upload: _Upload, now: float) -> None:
        """Keep the total within `MAX_BUFFERED_BYTES` by evicting older uploads that are slow or larger than `upload`.

        Stalled uploads would otherwise block all others. Raises status 429 for `upload` if that frees too little.
        """
        for other in self._incomplete_uploads:
            if self._buffered_bytes <= MAX_BUFFERED_BYTES or other is upload:
                break
            is_slow = now - other.start_time > _EVICTABLE_AFTER_SECONDS
            if other.buffered_bytes > (0 if is_slow else upload.buffered_bytes):
                other.is_evicted = True
                self._release_buffer(other)
                if not other.timeout.expired():
                    other.timeout.reschedule(now)
        if self._buffered_bytes > MAX_BUFFERED_BYTES:
            raise HTTPException(429, str(OverloadedError()))

    def _release_buffer(self, upload: _Upload) -> None:
        """Stop counting `upload`'s bytes toward `MAX_BUFFERED_BYTES`. A second call does nothing."""
        self._buffered_bytes -= upload.buffered_bytes
        upload.buffered_bytes = 0


def _check_value_count(body: bytes) -> None:
    """Raise status 413 if the JSON `body` has more than `MAX_JSON_VALUES` values.

    Parsing blocks the event loop for each value, so this counts the delimiters outside strings instead.
    """

    def count_delimiters(text: bytes) -> int:
        """Count the characters that can precede a JSON value in an array or an object."""
        return sum(map(text.count, (b",", b"[", b"{")))

    if count_delimiters(body) <= MAX_JSON_VALUES:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    has_few_strings = unescaped.count(b'"') <= 4 * MAX_JSON_VALUES  # two quotes each for a value and its key
    is_utf_8 = json.detect_encoding(body).startswith("utf-8")
    if has_few_strings and is_utf_8:
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        if count_delimiters(outside_strings) <= MAX_JSON_VALUES:
            return
    raise HTTPException(413, f"The request has more than {MAX_JSON_VALUES:,} JSON values.")
