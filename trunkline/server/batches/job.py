"""One batch from its stored state to its end: planning, execution in prefix order, and the storing of results."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from trunkline.errors import InvalidRequestError
from trunkline.server.batches import line_format
from trunkline.server.batches.executor import RequestExecutor, RequestPlan
from trunkline.server.batches.line_format import BatchRequest, CustomId
from trunkline.server.batches.records import BatchRecord, BatchStatus, Line, LineResult
from trunkline.server.batches.store import PAGE_LINES, BatchStore
from trunkline.server.http.errors import ErrorResponse
from trunkline.server.http.serialization import Json
from trunkline.server.state import ServerState
from trunkline.server.tenants import Principal

# This bounds the work that a crash loses, and the delay of a cancellation through another server.
COMMIT_INTERVAL_SECONDS = 0.5
_MAX_PENDING_BYTES = 32 << 20
_MAX_REPORTED_ERRORS = 20
_STORAGE_ERROR = {"code": "storage_limit", "message": "The tenant's files and batches exceed their limit."}
_EMPTY_FILE_ERROR = {"code": "empty_file", "message": "The input file has no requests."}


class BatchJob:
    """Each run starts from the store, so after any interruption a new job resumes the batch."""

    def __init__(
        self, state: ServerState, store: BatchStore, executor: RequestExecutor, principal: Principal, batch: BatchRecord
    ) -> None:
        self.principal, self.batch = principal, batch
        self.wakeup_event = asyncio.Event()
        """Setting it makes the job store its results and read its status now."""
        self._state, self._store, self._executor = state, store, executor
        self._results: list[LineResult] = []
        self._errors: list[Json] = []
        # As many sequences wait as run, so that the engine never idles and keeps the prefixes that they need.
        self._max_sequences = 2 * state.engine.engine_info.max_num_seqs
        self._sequence_count = self._pending_bytes = 0
        self._capacity_event = asyncio.Event()

    async def run(self) -> None:
        """Return when the batch has ended, or when its tenant has lost access."""
        self.batch = await self._store.reload_batch(self.batch.id)
        if not self.batch.is_active:
            return
        if (status := self._get_stop_status()) is None:
            work = asyncio.create_task(self._run_requests())
            work.add_done_callback(lambda _: self.wakeup_event.set())
            try:
                status = await self._store_results_until_stopped(work)
            finally:
                work.cancel()
                await asyncio.wait([work])
        await self._store_results()
        if status in ("cancelled", "expired") or _STORAGE_ERROR in self._errors:
            await self._skip_remaining_requests(is_expired=status == "expired")
        if status:
            await self._store.end_batch(self.batch.id, status, self._errors)

    def _get_stop_status(self) -> BatchStatus | None:
        if self.batch.status == "cancelling":
            return "cancelled"
        return "expired" if time.time() >= self.batch.expires_at else None

    async def _store_results_until_stopped(self, work: asyncio.Task[None]) -> BatchStatus | None:
        while self._state.options.tenants.has_access(self.principal.tenant):
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wakeup_event.wait(), COMMIT_INTERVAL_SECONDS)
            self.wakeup_event.clear()
            is_within_limit = await self._store_results()
            self.batch = await self._store.reload_batch(self.batch.id)
            if work.done() and self.batch.status != "cancelling":
                work.result()
                return "failed" if self._errors else "completed"
            if status := self._get_stop_status():
                return status
            if not is_within_limit:
                self._errors = [_STORAGE_ERROR]
                return "failed"
        return None

    async def _store_results(self) -> bool:
        """Return whether the tenant is within its storage limit."""
        results, self._results = self._results, []
        is_within_limit = not results or await self._store.add_results(self.principal, self.batch.id, results)
        self._release_capacity(0, sum(len(result.line.data) for result in results))
        return is_within_limit

    def _add_result(self, result: LineResult) -> None:
        self._results.append(result)
        self._pending_bytes += len(result.line.data)
        if self._pending_bytes >= _MAX_PENDING_BYTES:
            self.wakeup_event.set()

    def _release_capacity(self, sequence_count: int, byte_count: int) -> None:
        self._sequence_count -= sequence_count
        self._pending_bytes -= byte_count
        self._capacity_event.set()

    def _parse_lines(self, lines: list[Line]) -> list[BatchRequest]:
        parse_request = partial(line_format.parse_request, api=self.batch.api, default_url=self.batch.endpoint)
        return [parse_request(line) for line in lines if not line_format.is_blank_line(line)]

    async def _iter_requests(self) -> AsyncIterator[BatchRequest]:
        first_lines: dict[CustomId | None, int] = {}
        async for page in self._store.iter_pages(self.batch.input_file_id):
            for request in await self._executor.run_blocking(self.principal, partial(self._parse_lines, page)):
                if (
                    request.error
                    or (first := first_lines.setdefault(request.custom_id, request.number)) == request.number
                ):
                    yield request
                else:
                    yield replace(request, error=InvalidRequestError("custom_id", f"is already used on line {first}."))

    async def _plan_requests(self) -> list[RequestPlan]:
        """Record the lines that are not requests as errors, and return the unfinished requests in prefix order."""
        finished_lines, plans = await self._store.list_finished_lines(self.batch), []
        request_count, has_valid_line, errors = 0, False, list[Json]()
        async for request in self._iter_requests():
            request_count += 1
            has_valid_line |= request.error is None
            if request.error and len(errors) < _MAX_REPORTED_ERRORS:
                errors.append({"code": "invalid_request", "line": request.number, "message": str(request.error)})
            if request.number in finished_lines:
                continue
            if request.error:
                error = ErrorResponse.from_exception(request.error)
                self._add_result(line_format.format_error(self.batch.api, request, error))
            else:
                plans.append(await self._executor.plan_request(self.principal, request))
                # A small request is processed without suspending, so this lets interactive requests run.
                await asyncio.sleep(0)
        if not has_valid_line and self.batch.api == "openai":
            self._errors = errors or [_EMPTY_FILE_ERROR]
        await self._store.start_batch(self.batch.id, request_count)
        return await self._executor.run_blocking(self.principal, partial(sorted, plans))

    async def _run_requests(self) -> None:
        plans, index, tasks = await self._plan_requests(), 0, set[asyncio.Task[None]]()
        try:
            while lines := await self._store.read_lines(
                self.batch.input_file_id, [plan.line_number for plan in plans[index : index + PAGE_LINES]]
            ):
                requests = await self._executor.run_blocking(self.principal, partial(self._parse_lines, lines))
                for request in requests:
                    await self._reserve_capacity(plans[index], request.size_bytes)
                    tasks.add(task := asyncio.create_task(self._run_request(request, plans[index])))
                    task.add_done_callback(tasks.discard)
                    index += 1
                    await asyncio.sleep(0)
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _reserve_capacity(self, plan: RequestPlan, byte_count: int) -> None:
        while self._sequence_count >= self._max_sequences or self._pending_bytes >= _MAX_PENDING_BYTES:
            self._capacity_event.clear()
            await self._capacity_event.wait()
        get_limiter = partial(self._state.options.tenants.get_rate_limiter, self.principal.tenant)
        # The wait is split, because a refund or a reload of the keys file can shorten it.
        while (limiter := get_limiter()) and (delay := limiter.get_background_delay()):
            await asyncio.sleep(min(delay, COMMIT_INTERVAL_SECONDS))
        if limiter:
            limiter.charge_background_request(plan.prompt_tokens)
        self._sequence_count += plan.sequence_count
        self._pending_bytes += byte_count

    async def _run_request(self, request: BatchRequest, plan: RequestPlan) -> None:
        result = await self._executor.run_request(self.principal, self.batch.api, request)
        if limiter := self._state.options.tenants.get_rate_limiter(self.principal.tenant):
            input_tokens, cached_tokens, output_tokens = (
                result.token_counts.get(name, 0) for name in ("input", "cached", "output")
            )
            limiter.charge_tokens(input_tokens - cached_tokens + output_tokens - plan.prompt_tokens)
        self._add_result(result)
        self._release_capacity(plan.sequence_count, request.size_bytes)

    async def _skip_remaining_requests(self, *, is_expired: bool) -> None:
        finished_lines, request_count = await self._store.list_finished_lines(self.batch), 0
        async for request in self._iter_requests():
            request_count += 1
            if request.number not in finished_lines:
                self._add_result(
                    line_format.format_skipped(self.batch.api, request, "expired" if is_expired else "canceled")
                )
            if len(self._results) == PAGE_LINES:
                await self._store_results()
        await self._store_results()
        await self._store.start_batch(self.batch.id, max(request_count, self.batch.request_count))
