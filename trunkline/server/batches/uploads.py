"""Reads the bodies of uploads, which are too large for `ConnectionGuard` to buffer."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from trunkline.protocol.cache_control import Namespace
from trunkline.server.batches.runner import BatchRunner
from trunkline.server.tenants import Principal

MAX_UPLOAD_BYTES = 256 << 20
UPLOAD_TIMEOUT_SECONDS = 600


async def _iter_limited_chunks(request: Request) -> AsyncGenerator[bytes]:
    byte_count = 0
    async for chunk in request.stream():
        byte_count += len(chunk)
        if byte_count > MAX_UPLOAD_BYTES:
            raise HTTPException(413, f"The upload is larger than {MAX_UPLOAD_BYTES >> 20} MiB.")
        yield chunk


@asynccontextmanager
async def open_upload(
    request: Request, runner: BatchRunner, principal: Principal
) -> AsyncIterator[AsyncGenerator[bytes]]:
    """Yield the body's chunks. The caller holds one of the tenant's upload slots until it has stored them."""
    try:
        async with (
            asyncio.timeout(UPLOAD_TIMEOUT_SECONDS),
            runner.upload_semaphores[principal.tenant].acquire(Namespace(principal.tenant, principal.subtenant)),
        ):
            yield _iter_limited_chunks(request)
    except TimeoutError:
        raise HTTPException(408, f"The upload did not finish within {UPLOAD_TIMEOUT_SECONDS} s.") from None
    except ClientDisconnect:
        raise HTTPException(400, "The client disconnected during the upload.") from None
