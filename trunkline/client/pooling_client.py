"""The client of an embedding model or a reranker that runs in a child process."""

import asyncio
import logging
import multiprocessing
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

import numpy as np

from trunkline.client.pooling_queue import PoolingQueue, QueuedRequest
from trunkline.config.engine_options import EngineOptions
from trunkline.engine.pooling import process
from trunkline.errors import EngineStoppedError, GenerationError, StartupError
from trunkline.protocol.cache_control import Scope
from trunkline.protocol.pooling import PoolingInfo, PoolingItem, PoolingOutput, PoolingTask

logger = logging.getLogger(__name__)


class _PendingRequest(QueuedRequest):
    def __init__(self, items: list[PoolingItem], is_background: bool, dimensions: int) -> None:
        super().__init__(items, is_background)
        self.output = PoolingOutput(np.empty((len(items), dimensions), np.float32), [0] * len(items))
        self.remaining_count = len(items)
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class PoolingClient:
    info: PoolingInfo

    def __init__(self, task: PoolingTask, name: str, options: EngineOptions, stall_timeout: float) -> None:
        """Start loading the model. Linux kills its process when the calling thread exits."""
        self.task, self.name, self._options, self._stall_timeout = task, name, options, stall_timeout
        self._queue = PoolingQueue[_PendingRequest]()
        self._batch_task: asyncio.Task[None] | None = None
        self._start_process()

    def wait_until_ready(self) -> None:
        try:
            self.info = self._loading.result()
        except BrokenProcessPool:
            raise StartupError(f"The process of {self.name} exited during startup.") from None

    def stop_process(self) -> None:
        self._executor.kill_workers()

    async def run_items(self, items: list[PoolingItem], *, is_background: bool = False) -> PoolingOutput:
        request = _PendingRequest(items, is_background, self.info.dimensions)
        self._queue.add_request(request)
        if self._batch_task is None or self._batch_task.done():
            self._batch_task = asyncio.create_task(self._run_batches())
        try:
            await request.done
        finally:
            self._queue.remove_request(request)
        if not np.isfinite(request.output.values).all():
            raise GenerationError("The model produced NaN or infinite values for this request.")
        return request.output

    async def flush_cache(self, scope: Scope) -> None:
        self._queue.disable_caching(scope)
        # A process that has stopped, or that has not loaded its model, has no cache.
        if self.info.is_decoder and self._loading.done() and not self._is_stopped:
            with suppress(BrokenProcessPool):
                await asyncio.wrap_future(self._executor.submit(process.flush_cache, scope))

    def _start_process(self) -> None:
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), process.initialize_process)
        self._loading = self._executor.submit(process.load_model, self.task, self.name, self._options)
        self._is_stopped = False

    async def _submit_batch(self, items: list[PoolingItem]) -> Future[PoolingOutput]:
        if not self._is_stopped:
            with suppress(BrokenProcessPool):
                return self._executor.submit(process.run_batch, items)
        logger.warning("The process of %s has stopped. Restarting it.", self.name)
        self._start_process()
        await asyncio.wrap_future(self._loading)
        return self._executor.submit(process.run_batch, items)

    async def _run_batches(self) -> None:
        while batch := self._queue.pop_batch(self.info.max_batch_tokens):
            try:
                future = await self._submit_batch([request.items[index] for request, index in batch])
                values, cached_tokens = await asyncio.wait_for(asyncio.wrap_future(future), self._stall_timeout)
            except Exception:  # The model's state is unknown after any failure, so its process is replaced.
                logger.exception("A batch of %s failed, or exceeded --stall-timeout.", self.name)
                self._is_stopped = True
                self.stop_process()
                self._fail_requests({request for request, _ in batch})
                continue
            for row, (request, index) in enumerate(batch):
                request.output.values[index], request.output.cached_tokens[index] = values[row], cached_tokens[row]
                request.remaining_count -= 1
                if not request.remaining_count and not request.done.done():
                    request.done.set_result(None)

    def _fail_requests(self, requests: set[_PendingRequest]) -> None:
        for request in requests:
            self._queue.remove_request(request)
            if not request.done.done():
                request.done.set_exception(EngineStoppedError(f"{self.name} has stopped. Retry the request."))
