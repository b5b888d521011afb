"""Starts and resumes the stored batches. Of the servers that share a cache directory, one runs each batch."""

import asyncio
import fcntl
import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Request

from trunkline.errors import InvalidRequestError, NotFoundError, TrunklineError
from trunkline.protocol.cache_control import Namespace, Scope
from trunkline.server.batches.executor import RequestExecutor
from trunkline.server.batches.job import BatchJob
from trunkline.server.batches.records import BatchApi, BatchRecord, Line
from trunkline.server.batches.store import BatchStore
from trunkline.server.fair_semaphore import FairSemaphore
from trunkline.server.state import ServerState
from trunkline.server.tenants import Principal

logger = logging.getLogger(__name__)

SCAN_INTERVAL_SECONDS = 5.0
# A tenant's other batches stay in the store without a job, and so without an open lock file, until one of these ends.
_MAX_JOBS_PER_TENANT = 4
_MAX_JOBS_PER_OWNER = 2


@contextmanager
def _lock_batch(directory: Path | None, batch_id: str) -> Iterator[None]:
    """Raise `BlockingIOError` if another server runs the batch. The lock ends with the process that holds it."""
    if directory is None:
        yield
        return
    path = directory / f"{batch_id}.lock"
    path.touch(0o600)
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not path.exists() or not os.path.samestat(path.stat(), os.fstat(file.fileno())):
            # Its previous holder has removed the file since it was opened.
            raise BlockingIOError
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


class BatchRunner:
    def __init__(self, app: FastAPI) -> None:
        self._state: ServerState = app.state.server_state
        self.store = BatchStore(self._state.options.cache_dir)
        self.executor = RequestExecutor(app)
        self.upload_semaphores = defaultdict[str, FairSemaphore](lambda: FairSemaphore(capacity=1, reserve=1))
        """Uploads are buffered in memory, so each tenant's are limited."""
        self._jobs: dict[str, tuple[BatchJob, asyncio.Task[None]]] = {}
        self._scan_event = asyncio.Event()
        self._logged_failures: set[str] = set()

    async def add_batch(self, principal: Principal, batch: BatchRecord, input_lines: list[Line] | None = None) -> None:
        # The scan finds the batch even if this request is cancelled during the write.
        await self.store.add_batch(principal, batch, input_lines)
        self._scan_event.set()

    async def cancel_batch(self, principal: Principal, api: BatchApi, batch_id: str) -> BatchRecord:
        await self.store.get_batch(principal, api, batch_id)
        batch = await self.store.cancel_batch(batch_id)
        self._wake_jobs()
        return batch

    async def delete_batch(self, principal: Principal, api: BatchApi, batch_id: str) -> None:
        """A batch that is being cancelled can be deleted, because on a full disk it cannot end."""
        if (await self.store.get_batch(principal, api, batch_id)).status in ("validating", "in_progress"):
            raise InvalidRequestError("batch_id", "the batch has not ended. Cancel it first.")
        await self.store.delete_object(batch_id)

    async def delete_file(self, principal: Principal, file_id: str) -> None:
        await self.store.get_object(principal, "file", file_id, "file_id")
        await self.store.delete_object(file_id)
        self._wake_jobs()

    async def erase_scope(self, scope: Scope) -> dict[str, int]:
        """Once this returns, no batch in `scope` submits another request."""
        try:
            return await self.store.erase_scope(scope)
        finally:
            await self._stop_jobs(scope)

    async def scan_store(self) -> None:
        """Start a job for each batch that needs one, and delete expired objects, until the task is cancelled."""
        try:
            while True:
                self._scan_event.clear()
                with self._log_storage_errors("scan"):
                    self._start_jobs(await self.store.list_active_batches())
                await self.store.delete_expired()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._scan_event.wait(), SCAN_INTERVAL_SECONDS)
        finally:
            await self._stop_jobs(Scope())

    def _wake_jobs(self) -> None:
        self._scan_event.set()
        for job, _ in self._jobs.values():
            job.wakeup_event.set()

    def _start_jobs(self, batches: list[tuple[Principal, BatchRecord]]) -> None:
        options = self._state.options
        owner_counts = Counter(job.principal for job, _ in self._jobs.values())
        tenant_counts = Counter(job.principal.tenant for job, _ in self._jobs.values())
        for principal, batch in batches:
            if batch.id in self._jobs:
                continue
            needs_engine = batch.status != "cancelling" and time.time() < batch.expires_at
            if needs_engine and not (
                batch.model in options.model_names
                and options.tenants.has_access(principal.tenant)
                and owner_counts[principal] < _MAX_JOBS_PER_OWNER
            ):
                continue
            if tenant_counts[principal.tenant] >= _MAX_JOBS_PER_TENANT * (1 if needs_engine else 2):
                continue
            lock = ExitStack()
            with self._log_storage_errors(batch.id), suppress(BlockingIOError):
                lock.enter_context(_lock_batch(options.cache_dir, batch.id))
                job = BatchJob(self._state, self.store, self.executor, principal, batch)
                task = asyncio.create_task(self._run_job(job))
                task.add_done_callback(partial(self._remove_job, batch.id, lock))
                self._jobs[batch.id] = job, task
                owner_counts[principal] += 1
                tenant_counts[principal.tenant] += 1

    async def _run_job(self, job: BatchJob) -> None:
        """A job that fails stays in the store, and the next periodic scan resumes it."""
        with self._log_storage_errors(job.batch.id), suppress(NotFoundError):
            await job.run()
            self._scan_event.set()
            self._logged_failures.discard(job.batch.id)

    def _remove_job(self, batch_id: str, lock: ExitStack, task: asyncio.Task[None]) -> None:
        del self._jobs[batch_id]
        lock.close()
        if not task.cancelled() and (error := task.exception()):
            logger.error("Batch %s raised an unexpected error, and will be resumed.", batch_id, exc_info=error)

    async def _stop_jobs(self, scope: Scope) -> None:
        tasks = [
            task
            for job, task in self._jobs.values()
            if scope.includes_namespace(Namespace(job.principal.tenant, job.principal.subtenant))
        ]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    @contextmanager
    def _log_storage_errors(self, operation: str) -> Iterator[None]:
        """Log only the first error of `operation`, which is repeated at every scan."""
        try:
            yield
        except (TrunklineError, OSError) as error:
            if operation not in self._logged_failures:
                logger.warning("Batches are paused until their storage works again (%s): %s", operation, error)
            self._logged_failures.add(operation)


@asynccontextmanager
async def run_batches(app: FastAPI) -> AsyncIterator[None]:
    """The lifespan of the batch routes."""
    app.state.batch_runner = runner = BatchRunner(app)
    task = asyncio.create_task(runner.scan_store())
    yield
    task.cancel()
    await asyncio.wait([task])


async def _get_batch_runner(request: Request) -> BatchRunner:
    return request.app.state.batch_runner


CurrentBatchRunner = Annotated[BatchRunner, Depends(_get_batch_runner)]
