"""Converts every error to the response `{"error": {"message": …}}`, which never contains a path or a traceback."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from ray.serve.exceptions import BackPressureError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from crossray.errors import CrossrayError, ItemNotFoundError, ServiceUnavailableError, UserError
from crossray.logs import log_error
from crossray_serve.api.schema import ErrorResponse
from crossray_serve.errors import OverloadedError, VersionMismatchError

_STATUS_DESCRIPTIONS = {
    400: "An input is invalid",
    401: "The API key is missing or wrong",
    403: "The Host header does not name this machine",
    404: "The item is unknown or was removed",
    408: "The body arrived too slowly",
    409: "`model` pins a version that is not being served",
    413: "The body is too large or has too many values",
    422: "A field is invalid, or an image cannot be decoded",
    429: "The service is overloaded; see Retry-After",
    503: "The service is starting, or a part of it is unavailable",
}
OPENAPI_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorResponse, "description": description} for status, description in _STATUS_DESCRIPTIONS.items()
}
_USER_ERROR_STATUSES = {ItemNotFoundError: 404, VersionMismatchError: 409, OverloadedError: 429}
_MAX_MESSAGE_LENGTH = 1000


def add_error_handlers(app: FastAPI) -> None:
    """Make `app` return every error in the format of `ErrorResponse`."""
    # Starlette re-raises an error that only the handler for `Exception` matches, so the expected types are listed too.
    expected_types = (HTTPException, RequestValidationError, ValidationError, CrossrayError, BackPressureError)
    for error_type in (*expected_types, Exception):
        app.add_exception_handler(error_type, _handle_error)


def sanitize_message(message: str) -> str:
    """Return `message` truncated and encodable as UTF-8. It may quote a request, of any length or with surrogates."""
    return message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()


def build_error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    """Return an error response. Status 429 and 503 get `Retry-After` instead of `headers`."""
    headers = {"Retry-After": "1"} if status in (429, 503) else headers
    return JSONResponse({"error": {"message": sanitize_message(message)}}, status, headers)


def describe_error(error: CrossrayError) -> tuple[int, str]:
    """Return the status and the message for a client. A system failure may name paths, so it goes to the log."""
    if isinstance(error, UserError):
        return _USER_ERROR_STATUSES.get(type(error), 422), str(error)
    log_error(f"A request failed with {type(error).__name__}", error.__cause__ or error)
    if isinstance(error, ServiceUnavailableError):
        return 503, str(error)
    return 503, "A storage or system failure stopped the request; try again."


def _describe_validation_error(error: RequestValidationError | ValidationError) -> str:
    """Return `field: reason` for the last invalid field in `error`."""
    detail = error.errors()[-1]
    if isinstance(detail.get("input"), bytes):
        return "Send a JSON body with `Content-Type: application/json`."
    # The location also has list indices and the names of a union's members, which mean nothing to a client.
    field_names = [
        str(part) for part in detail["loc"] if str(part).isidentifier() and part not in ("body", "str", "bool")
    ]
    return f"{'.'.join(field_names) or 'body'}: {detail['msg'].removeprefix('Value error, ')}"


async def _handle_error(request: Request, error: Exception) -> Response:
    """Return the response for an `error` that a route raised. An unexpected type gets status 500."""
    match error:
        case HTTPException():
            return build_error_response(error.status_code, error.detail, error.headers)
        case RequestValidationError() | ValidationError():
            return build_error_response(422, _describe_validation_error(error))
        case CrossrayError():
            return build_error_response(*describe_error(error))
        case BackPressureError():
            return build_error_response(*describe_error(OverloadedError()))
    return build_error_response(500, "The request failed; the service's log has the cause.")
