"""The lines of a batch's input and results, in OpenAI's and Anthropic's formats."""

import io
import re
from codecs import BOM_UTF8
from dataclasses import dataclass
from typing import IO, Any

from trunkline.errors import InvalidRequestError
from trunkline.server.batches.records import MAX_REQUESTS, BatchApi, Line, LineResult, Outcome
from trunkline.server.http.body_parser import parse_json_body
from trunkline.server.http.connection_guard import MAX_BODY_BYTES
from trunkline.server.http.errors import ErrorResponse
from trunkline.server.http.serialization import Json, generate_id, to_json

ENDPOINTS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/v1/rerank",
)
MAX_CUSTOM_ID_LENGTH = 512
# Each request may be followed by a blank line.
_MAX_LINES = 2 * MAX_REQUESTS
_BLANK_LINE = re.compile(rb"(?:\xef\xbb\xbf)?\s*")
_FORMAT_HINT = "Each line must be one JSON object, with no enclosing array or comments."
_SKIP_ERRORS = {
    "canceled": ("batch_cancelled", "the batch ended before this request was run."),
    "expired": ("batch_expired", "the completion window ended before this request was run."),
}

type CustomId = str | int


@dataclass(frozen=True)
class BatchRequest:
    number: int
    custom_id: CustomId | None = None
    url: str = ""
    body: Any = None
    size_bytes: int = 0
    error: InvalidRequestError | None = None
    """Why the line is not a request. The body is validated only when it is run."""


def split_lines(file: IO[bytes]) -> list[Line]:
    """Split `file` at LF, CRLF or CR. Joining the lines gives the same bytes."""
    # Latin-1 maps each byte to one character, so invalid UTF-8 fails only its own line, when that is parsed.
    text, lines, request_count = io.TextIOWrapper(file, "latin-1", newline=""), [], 0
    for number, data in enumerate(iter(text.readline, ""), 1):
        lines.append(line := Line(number, data.encode("latin-1")))
        request_count += not is_blank_line(line)
        if request_count > MAX_REQUESTS or number > _MAX_LINES:
            raise InvalidRequestError("file", f"may have at most {MAX_REQUESTS:,} requests, in {_MAX_LINES:,} lines.")
    return lines


def is_blank_line(line: Line) -> bool:
    return _BLANK_LINE.fullmatch(line.data) is not None


class _LineError(InvalidRequestError):
    """An error of the whole line, whose message names no field."""

    def __init__(self, detail: str) -> None:
        super().__init__("line", detail)
        self.args = (detail,)


def _parse_object(data: bytes) -> Json:
    if len(data) > MAX_BODY_BYTES:
        raise _LineError(f"larger than {MAX_BODY_BYTES >> 20} MiB.")
    try:
        # In concatenated files, each part can start with its own byte order mark.
        (data := data.removeprefix(BOM_UTF8)).decode()
        fields = parse_json_body(data)
    except UnicodeDecodeError:
        raise _LineError("not valid UTF-8. Save the file with that encoding.") from None
    except InvalidRequestError as error:
        raise _LineError(f"{error.detail} {_FORMAT_HINT}") from None
    if not isinstance(fields, dict):
        raise _LineError(f"not a JSON object. {_FORMAT_HINT}")
    return fields


def parse_request(line: Line, api: BatchApi, default_url: str) -> BatchRequest:
    custom_id, body_field = None, "params" if api == "anthropic" else "body"
    try:
        fields = _parse_object(line.data)
        value = fields.get("custom_id")
        if type(value) not in (str, int) or not 0 < len(str(value)) <= MAX_CUSTOM_ID_LENGTH:
            raise InvalidRequestError("custom_id", f"must be a string of 1 to {MAX_CUSTOM_ID_LENGTH} characters.")
        custom_id = value
        url = default_url if api == "anthropic" else fields.get("url") or default_url
        if url not in ENDPOINTS:
            raise InvalidRequestError("url", f"must be one of {', '.join(ENDPOINTS)}.")
        if str(fields.get("method") or "POST").strip().upper() != "POST":
            raise InvalidRequestError("method", "must be POST.")
        if not isinstance(body := fields.get(body_field), dict):
            raise InvalidRequestError(body_field, "must be a JSON object with the request's fields.")
    except InvalidRequestError as error:
        return BatchRequest(line.number, custom_id, error=error)
    return BatchRequest(line.number, custom_id, url, body, len(line.data))


def _build_result(
    request: BatchRequest, outcome: Outcome, fields: Json, token_counts: dict[str, int] | None = None
) -> LineResult:
    data = to_json({"custom_id": request.custom_id, "line": request.number} | fields).encode() + b"\n"
    return LineResult(Line(request.number, data), outcome, token_counts or {})


def _build_openai_fields(response: tuple[int, Json | None] | None, error: Json | None = None) -> Json:
    request_id = generate_id("batch_req_")
    serialized = response and {"status_code": response[0], "request_id": request_id, "body": response[1]}
    return {"id": request_id, "error": error, "response": serialized}


def format_success(api: BatchApi, request: BatchRequest, body: bytes, token_counts: dict[str, int]) -> LineResult:
    fields = (
        {"result": {"type": "succeeded", "message": None}} if api == "anthropic" else _build_openai_fields((200, None))
    )
    result = _build_result(request, "succeeded", fields, token_counts)
    # The body is already JSON, and replaces the last value.
    data = b"".join((result.line.data.removesuffix(b"null}}\n"), body, b"}}\n"))
    return result._replace(line=Line(request.number, data))


def format_error(api: BatchApi, request: BatchRequest, error: ErrorResponse) -> LineResult:
    if api == "anthropic":
        return _build_result(request, "errored", {"result": {"type": "errored", "error": error.to_json(api)}})
    summary = {"code": error.code or _get_default_code(error), "message": f"Line {request.number}: {error.message}"}
    response = None if request.error else (error.status, error.to_json(api))
    return _build_result(request, "errored", _build_openai_fields(response, summary))


def format_skipped(api: BatchApi, request: BatchRequest, outcome: Outcome) -> LineResult:
    if api == "anthropic":
        return _build_result(request, outcome, {"result": {"type": outcome}})
    code, message = _SKIP_ERRORS[outcome]
    summary = {"code": code, "message": f"Line {request.number}: {message}"}
    return _build_result(request, outcome, _build_openai_fields(None, summary))


def _get_default_code(error: ErrorResponse) -> str:
    return "invalid_request" if error.status < 500 else "server_error"
