"""OpenAI's /v1/batches."""

import time
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import Field

from trunkline.errors import InvalidRequestError
from trunkline.server.apis.schemas import ApiBaseModel, Duration
from trunkline.server.batches.file_routes import build_page
from trunkline.server.batches.line_format import ENDPOINTS
from trunkline.server.batches.records import MAX_RETENTION_SECONDS, BatchRecord, generate_ordered_id
from trunkline.server.batches.runner import CurrentBatchRunner
from trunkline.server.http.body_parser import validate_body
from trunkline.server.http.serialization import Json, JsonResponse
from trunkline.server.state import CurrentPrincipal, CurrentServerState

router = APIRouter(default_response_class=JsonResponse)

_TIMESTAMPED_STATUSES = ("in_progress", "completed", "failed", "expired", "cancelling", "cancelled")


class OutputExpiration(ApiBaseModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(default=MAX_RETENTION_SECONDS, gt=0, le=MAX_RETENTION_SECONDS)


class CreateBatchRequest(ApiBaseModel):
    input_file_id: str = Field(max_length=256)
    endpoint: str
    completion_window: Duration = 86_400
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = Field(
        None, max_length=16
    )
    output_expires_after: OutputExpiration = OutputExpiration()


def _serialize_batch(batch: BatchRecord) -> Json:
    completed_count, failed_count = batch.get_count("succeeded"), batch.get_count("errored", "canceled", "expired")
    input_tokens, cached_tokens, output_tokens, reasoning_tokens = (
        batch.token_counts.get(name, 0) for name in ("input", "cached", "output", "reasoning")
    )
    times = {name: int(seconds) for name, seconds in batch.status_times.items()}
    window_seconds = round(batch.expires_at - batch.created_at)
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "status": batch.status,
        "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
        "input_file_id": batch.input_file_id,
        "output_file_id": batch.output_file_id if completed_count and not batch.is_active else None,
        "error_file_id": batch.error_file_id if failed_count and not batch.is_active else None,
        "completion_window": f"{window_seconds}s" if window_seconds % 3600 else f"{window_seconds // 3600}h",
        "created_at": int(batch.created_at),
        "expires_at": int(batch.expires_at),
        "finalizing_at": times.get("completed"),
        **{f"{status}_at": times.get(status) for status in _TIMESTAMPED_STATUSES},
        "request_counts": {"total": batch.request_count, "completed": completed_count, "failed": failed_count},
        "usage": {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": input_tokens + output_tokens,
        },
        "metadata": batch.metadata,
    }


@router.post("/v1/batches")
async def create_batch(
    request: Request, state: CurrentServerState, principal: CurrentPrincipal, runner: CurrentBatchRunner
) -> Json:
    body = await runner.executor.run_blocking(
        principal, partial(validate_body, CreateBatchRequest, await request.body())
    )
    if body.endpoint not in ENDPOINTS:
        raise InvalidRequestError("endpoint", f"must be one of {', '.join(ENDPOINTS)}.")
    if (await runner.store.get_object(principal, "file", body.input_file_id, "input_file_id"))["purpose"] != "batch":
        raise InvalidRequestError("input_file_id", "must be a file with the purpose batch.")
    batch = BatchRecord(
        id=generate_ordered_id("batch_"),
        api="openai",
        endpoint=body.endpoint,
        model=state.options.model_names[0],
        input_file_id=body.input_file_id,
        output_file_id=generate_ordered_id("file-"),
        error_file_id=generate_ordered_id("file-"),
        created_at=(now := time.time()),
        expires_at=now + body.completion_window,
        retention_seconds=min(body.output_expires_after.seconds, state.options.max_age),
        metadata=body.metadata,
    )
    await runner.add_batch(principal, batch)
    return _serialize_batch(batch)


@router.get("/v1/batches")
async def list_batches(
    principal: CurrentPrincipal,
    runner: CurrentBatchRunner,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Json:
    records, has_more = await runner.store.list_objects(principal, "openai", after, limit, is_ascending=False)
    return build_page([_serialize_batch(BatchRecord(**record)) for record in records], has_more=has_more)


@router.get("/v1/batches/{batch_id}")
async def retrieve_batch(batch_id: str, principal: CurrentPrincipal, runner: CurrentBatchRunner) -> Json:
    return _serialize_batch(await runner.store.get_batch(principal, "openai", batch_id))


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(batch_id: str, principal: CurrentPrincipal, runner: CurrentBatchRunner) -> Json:
    return _serialize_batch(await runner.cancel_batch(principal, "openai", batch_id))


@router.delete("/v1/batches/{batch_id}")
async def delete_batch(batch_id: str, principal: CurrentPrincipal, runner: CurrentBatchRunner) -> Json:
    await runner.delete_batch(principal, "openai", batch_id)
    return {"id": batch_id, "object": "batch", "deleted": True}
