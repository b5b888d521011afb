"""Anthropic's /v1/messages/batches."""

import re
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request
from starlette.responses import StreamingResponse

from trunkline.errors import InvalidRequestError
from trunkline.server.batches.file_routes import build_page, stream_file
from trunkline.server.batches.records import MAX_REQUESTS, MAX_RETENTION_SECONDS, BatchRecord, Line, generate_ordered_id
from trunkline.server.batches.runner import CurrentBatchRunner
from trunkline.server.batches.uploads import open_upload
from trunkline.server.http.serialization import Json, JsonResponse
from trunkline.server.state import CurrentPrincipal, CurrentServerState

router = APIRouter(default_response_class=JsonResponse)

_PATH = "/v1/messages/batches"
_COMPLETION_WINDOW_SECONDS = 86_400
_CUSTOM_ID_PATTERN = re.compile(rb'"[A-Za-z0-9_-]{1,64}"')
_REQUESTS_QUERY = """SELECT value, iif(type = 'object', value -> '$.custom_id', NULL)
    FROM json_each(CAST(?1 AS TEXT), '$.requests') WHERE typeof(key) = 'integer' LIMIT ?2"""


def _split_requests(body: bytearray) -> list[Line]:
    """Return each element of `requests` as a line.

    SQLite parses the body, because Python's parser would hold the GIL for seconds and use many times the body's size.
    """
    lines, indices = [], dict[bytes, int]()
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.text_factory = bytes
        if not connection.execute("SELECT json_valid(CAST(? AS TEXT))", (body,)).fetchone()[0]:
            raise InvalidRequestError("body", "not valid JSON.")
        for index, (data, custom_id) in enumerate(connection.execute(_REQUESTS_QUERY, (body, MAX_REQUESTS + 1))):
            field_path = f"requests[{index}].custom_id"
            if not _CUSTOM_ID_PATTERN.fullmatch(custom_id or b""):
                raise InvalidRequestError(field_path, "must consist of 1 to 64 letters, digits, - and _.")
            if indices.setdefault(custom_id, index) != index:
                raise InvalidRequestError(field_path, f"is already used by requests[{indices[custom_id]}].")
            lines.append(Line(index + 1, data))
    if not 0 < len(lines) <= MAX_REQUESTS:
        raise InvalidRequestError("requests", f"must be a list of 1 to {MAX_REQUESTS:,} requests.")
    return lines


def _format_time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _serialize_batch(batch: BatchRecord, request: Request) -> Json:
    counts = dict.fromkeys(("succeeded", "errored", "canceled", "expired"), 0) | batch.outcome_counts
    active_status = "canceling" if batch.status == "cancelling" else "in_progress"
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": active_status if batch.is_active else "ended",
        "request_counts": counts | {"processing": batch.request_count - sum(counts.values())},
        "created_at": _format_time(batch.created_at),
        "expires_at": _format_time(batch.expires_at),
        "ended_at": None if batch.is_active else _format_time(batch.status_times[batch.status]),
        "cancel_initiated_at": _format_time(batch.status_times.get("cancelling")),
        "archived_at": None,
        "results_url": None if batch.is_active else f"{str(request.base_url).rstrip('/')}{_PATH}/{batch.id}/results",
    }


@router.post(_PATH)
async def create_message_batch(
    request: Request, state: CurrentServerState, principal: CurrentPrincipal, runner: CurrentBatchRunner
) -> Json:
    async with open_upload(request, runner, principal) as chunks:
        body = bytearray()
        async for chunk in chunks:
            body += chunk
        lines = await runner.executor.run_blocking(principal, partial(_split_requests, body))
        batch = BatchRecord(
            id=generate_ordered_id("msgbatch_"),
            api="anthropic",
            endpoint="/v1/messages",
            model=state.options.model_names[0],
            input_file_id=generate_ordered_id("file-"),
            output_file_id=(results_id := generate_ordered_id("file-")),
            error_file_id=results_id,
            created_at=(now := time.time()),
            expires_at=now + _COMPLETION_WINDOW_SECONDS,
            retention_seconds=min(MAX_RETENTION_SECONDS, state.options.max_age),
            request_count=len(lines),
        )
        await runner.add_batch(principal, batch, lines)
    return _serialize_batch(batch, request)


@router.get(_PATH)
async def list_message_batches(
    request: Request,
    principal: CurrentPrincipal,
    runner: CurrentBatchRunner,
    after_id: str = "",
    before_id: str = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
) -> JsonResponse:
    records, has_more = await runner.store.list_objects(
        principal, "anthropic", before_id or after_id, limit, is_ascending=bool(before_id)
    )
    batches = [_serialize_batch(BatchRecord(**record), request) for record in records]
    return JsonResponse(build_page(batches[::-1] if before_id else batches, has_more=has_more))


@router.get(_PATH + "/{batch_id}")
async def retrieve_message_batch(
    batch_id: str, request: Request, principal: CurrentPrincipal, runner: CurrentBatchRunner
) -> Json:
    return _serialize_batch(await runner.store.get_batch(principal, "anthropic", batch_id), request)


@router.get(_PATH + "/{batch_id}/results")
async def download_message_batch_results(
    batch_id: str, principal: CurrentPrincipal, runner: CurrentBatchRunner
) -> StreamingResponse:
    batch = await runner.store.get_batch(principal, "anthropic", batch_id)
    if batch.is_active:
        raise InvalidRequestError("batch_id", "the batch has not ended, so it has no results yet.")
    return stream_file(runner.store, batch.output_file_id)


@router.post(_PATH + "/{batch_id}/cancel")
async def cancel_message_batch(
    batch_id: str, request: Request, principal: CurrentPrincipal, runner: CurrentBatchRunner
) -> Json:
    return _serialize_batch(await runner.cancel_batch(principal, "anthropic", batch_id), request)


@router.delete(_PATH + "/{batch_id}")
async def delete_message_batch(batch_id: str, principal: CurrentPrincipal, runner: CurrentBatchRunner) -> Json:
    await runner.delete_batch(principal, "anthropic", batch_id)
    return {"id": batch_id, "message_batch_id": batch_id, "type": "message_batch_deleted"}
