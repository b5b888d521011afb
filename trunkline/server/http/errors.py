"""Error responses in the format of each API. They never echo text from the request."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from trunkline.errors import (
    EngineStoppedError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    PromptTooLongError,
    TrunklineError,
    UnknownModelError,
)
from trunkline.server.http.serialization import Json, JsonResponse

ApiProtocol = Literal["openai", "anthropic", "gemini", "interactions", "ollama"]

# Each entry is an exception type, an HTTP status and an error code. The first matching entry applies.
_ERROR_STATUSES: list[tuple[type[Exception], int, str | None]] = [
    (PromptTooLongError, 400, "context_length_exceeded"),
    (UnknownModelError, 404, "model_not_found"),
    (NotFoundError, 404, "not_found"),
    (InvalidRequestError, 400, None),
    (ForbiddenError, 403, None),
    (OverloadedError, 429, "rate_limit_exceeded"),
    (EngineStoppedError, 503, "engine_stopped"),
    (Exception, 500, None),
]
# Maps an HTTP status to OpenAI's error type, Anthropic's error type and Google's status name.
_ERROR_TYPES = {
    400: ("invalid_request_error", "invalid_request_error", "INVALID_ARGUMENT"),
    401: ("authentication_error", "authentication_error", "UNAUTHENTICATED"),
    403: ("permission_error", "permission_error", "PERMISSION_DENIED"),
    404: ("invalid_request_error", "not_found_error", "NOT_FOUND"),
    413: ("invalid_request_error", "request_too_large", "INVALID_ARGUMENT"),
    429: ("rate_limit_error", "rate_limit_error", "RESOURCE_EXHAUSTED"),
    500: ("server_error", "api_error", "INTERNAL"),
    503: ("server_error", "api_error", "UNAVAILABLE"),
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "2"}}
_GEMINI_PATH_PATTERN = re.compile(r"/v1beta/|/v1/(?:cachedContents|models/.*:[a-zA-Z]+(?:Content|Tokens)$)")


@dataclass(frozen=True)
class ErrorResponse:
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    anthropic_message: str | None = None

    @classmethod
    def from_exception(cls, error: Exception) -> "ErrorResponse":
        status, code = next(
            (status, code) for error_type, status, code in _ERROR_STATUSES if isinstance(error, error_type)
        )
        # Claude Code detects a context overflow by matching this wording.
        anthropic_message = (
            f"prompt is too long: {error.token_count} tokens > {error.max_model_len - 1} maximum"
            if isinstance(error, PromptTooLongError)
            else None
        )
        param = error.field if isinstance(error, InvalidRequestError) else None
        return cls(status, str(error), param, code, anthropic_message)

    def to_json(self, api: ApiProtocol) -> Json:
        openai_type, anthropic_type, google_status = _ERROR_TYPES.get(self.status, _ERROR_TYPES[400])
        if api == "anthropic":
            return {
                "type": "error",
                "error": {"type": anthropic_type, "message": self.anthropic_message or self.message},
            }
        if api == "ollama":
            return {"error": self.message}
        if api == "interactions":
            return {"error": {"code": google_status.lower(), "message": self.message}}
        if api == "gemini":
            return {"error": {"code": self.status, "message": self.message, "status": google_status}}
        return {"error": {"message": self.message, "type": openai_type, "param": self.param, "code": self.code}}


def detect_api_protocol(scope: Scope) -> ApiProtocol:
    """Return the request's API, determined by its path or, on routes that several APIs share, by its headers."""
    path, headers = scope["path"], Headers(scope=scope)
    if path.startswith("/v1/messages") or (path.startswith("/v1/models") and "anthropic-version" in headers):
        return "anthropic"
    if path.startswith("/api/"):
        return "ollama"
    if path.startswith(("/v1/interactions", "/v1beta/interactions")):
        return "interactions"
    is_google = _GEMINI_PATH_PATTERN.match(path) or (path.startswith("/v1/models") and "x-goog-api-key" in headers)
    return "gemini" if is_google else "openai"


def render_error_response(scope: Scope, error: ErrorResponse) -> JsonResponse:
    return JsonResponse(error.to_json(detect_api_protocol(scope)), error.status, _ERROR_HEADERS.get(error.status))


def convert_validation_error(error_details: Any, skipped_parts: int = 0) -> InvalidRequestError:
    """Convert a pydantic error to `InvalidRequestError`, dropping the first `skipped_parts` parts of its location."""
    # The location also contains union member tags, which `apis.schemas` prefixes with "<".
    parts = [part for part in error_details["loc"][skipped_parts:] if not str(part).startswith(("<", "["))]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
    if path.startswith("logit_bias"):
        path = "logit_bias"
    return InvalidRequestError(path or "body", error_details["msg"].removeprefix("Value error, ") + ".")


async def _handle_exception(request: Request, error: Exception) -> JsonResponse:
    if isinstance(error, HTTPException):
        response = render_error_response(request.scope, ErrorResponse(error.status_code, error.detail))
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        error_details = error.errors()[0]
        error = convert_validation_error(error_details, 1)
        if error_details["type"] == "json_invalid":
            error = InvalidRequestError(
                "body", f"not valid JSON: {error_details['ctx']['error']} at character {error_details['loc'][1]}."
            )
    return render_error_response(request.scope, ErrorResponse.from_exception(error))


def install_error_handlers(app: FastAPI) -> None:
    for error_type in (TrunklineError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_type, _handle_exception)
