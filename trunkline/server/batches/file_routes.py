"""OpenAI's /v1/files, for the input and results of batches."""

import sys
import time
from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import StreamingResponse

from trunkline.errors import InvalidRequestError
from trunkline.server.batches.line_format import split_lines
from trunkline.server.batches.records import MAX_RETENTION_SECONDS, generate_ordered_id
from trunkline.server.batches.runner import CurrentBatchRunner
from trunkline.server.batches.store import BatchStore, build_file_object
from trunkline.server.batches.uploads import open_upload
from trunkline.server.http.errors import convert_validation_error
from trunkline.server.http.serialization import Json, JsonResponse
from trunkline.server.state import CurrentPrincipal, CurrentServerState

router = APIRouter(default_response_class=JsonResponse)

_MAX_FILENAME_LENGTH = 255
_MAX_PAGE_SIZE = 10_000


class _MemoryFormParser(MultiPartParser):
    """Never writes prompts to the temporary directory."""

    spool_max_size = sys.maxsize


class _UploadFields(BaseModel):
    purpose: Literal["batch"]
    retention_seconds: int = Field(
        MAX_RETENTION_SECONDS, gt=0, le=MAX_RETENTION_SECONDS, alias="expires_after[seconds]"
    )


def build_page(objects: list[Json], *, has_more: bool) -> Json:
    first_id, last_id = (objects[0]["id"], objects[-1]["id"]) if objects else (None, None)
    return {"object": "list", "data": objects, "first_id": first_id, "last_id": last_id, "has_more": has_more}


def stream_file(store: BatchStore, file_id: str, byte_count: int | None = None) -> StreamingResponse:
    """With `byte_count`, a client can tell that a file was deleted during its download."""

    async def iter_chunks() -> AsyncIterator[bytes]:
        async for page in store.iter_pages(file_id):
            yield b"".join(line.data for line in page)

    # A browser must not render a user's upload as a page of this origin.
    headers = {"X-Content-Type-Options": "nosniff"} | (
        {} if byte_count is None else {"Content-Length": str(byte_count)}
    )
    return StreamingResponse(iter_chunks(), media_type="application/octet-stream", headers=headers)


@router.post("/v1/files")
async def upload_file(
    request: Request, state: CurrentServerState, principal: CurrentPrincipal, runner: CurrentBatchRunner
) -> Json:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequestError("body", "must be multipart/form-data, with the fields file and purpose.")
    async with open_upload(request, runner, principal) as chunks:
        try:
            form = await _MemoryFormParser(
                request.headers, chunks, max_files=1, max_fields=8, max_part_size=1024
            ).parse()
            fields = _UploadFields.model_validate(dict(form))
        except MultiPartException as error:
            raise InvalidRequestError("body", error.message) from None
        except ValidationError as error:
            raise convert_validation_error(error.errors()[0]) from None
        if not isinstance(upload := form.get("file"), UploadFile):
            raise InvalidRequestError("file", "is required, as a form field with a filename.")
        lines = await runner.executor.run_blocking(principal, lambda: split_lines(upload.file))
        expires_at = time.time() + min(fields.retention_seconds, state.options.max_age)
        filename = (upload.filename or "")[:_MAX_FILENAME_LENGTH]
        file_object = build_file_object(generate_ordered_id("file-"), filename, "batch", upload.size or 0, expires_at)
        await runner.store.add_file(principal, file_object, lines, expires_at)
    return file_object


@router.get("/v1/files")
async def list_files(
    principal: CurrentPrincipal,
    runner: CurrentBatchRunner,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=_MAX_PAGE_SIZE)] = _MAX_PAGE_SIZE,
    order: Literal["asc", "desc"] = "desc",
    purpose: str = "",
) -> JsonResponse:
    files, has_more = await runner.store.list_objects(
        principal, "file", after, limit, is_ascending=order == "asc", purpose=purpose
    )
    return JsonResponse(build_page(files, has_more=has_more))


@router.get("/v1/files/{file_id}")
async def retrieve_file(file_id: str, principal: CurrentPrincipal, runner: CurrentBatchRunner) -> Json:
    return await runner.store.get_object(principal, "file", file_id, "file_id")


@router.get("/v1/files/{file_id}/content")
async def download_file(file_id: str, principal: CurrentPrincipal, runner: CurrentBatchRunner) -> StreamingResponse:
    file_object = await runner.store.get_object(principal, "file", file_id, "file_id")
    return stream_file(runner.store, file_id, file_object["bytes"])


@router.delete("/v1/files/{file_id}")
async def delete_file(file_id: str, principal: CurrentPrincipal, runner: CurrentBatchRunner) -> Json:
    await runner.delete_file(principal, file_id)
    return {"id": file_id, "object": "file", "deleted": True}
