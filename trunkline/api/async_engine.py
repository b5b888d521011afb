"""`trunkline.AsyncEngine`."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import Any, Self

from trunkline.api.batch_runner import Batch, BatchRunner
from trunkline.api.progress import ResultCollector
from trunkline.api.request_builder import (
    ChatCallOptions,
    Conversation,
    Conversations,
    GenerateOptions,
    Params,
    PreparedPrompt,
    Prompt,
    Prompts,
)
from trunkline.api.results import Delta, Result
from trunkline.config.engine_options import DEFAULT_MODEL
from trunkline.engine.stats import collect_engine_stats
from trunkline.errors import EngineStoppedError
from trunkline.protocol import rpc
from trunkline.protocol.cache_control import Scope

_Preparation = Callable[[], list[PreparedPrompt]]


class AsyncEngine:
    """The methods of `Engine` as coroutines. Concurrent calls are batched together, on a thread of the engine's own."""

    def __init__(self, model: str = DEFAULT_MODEL, **options: Any) -> None:
        """Load `model`, which blocks."""
        self._executor = ThreadPoolExecutor(1, "trunkline-engine")
        self._runner = self._executor.submit(BatchRunner, model, **options).result()
        self._builder, self._is_stepping = self._runner.request_builder, False
        self._open_batches: set[Batch] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def generate(
        self, prompts: Prompts, params: Params = None, *, progress: bool | None = False, **options: Any
    ) -> list[Result]:
        prepare = partial(self._builder.prepare_prompts, prompts, params, GenerateOptions(**options))
        return await self._collect_results(prepare, progress)

    async def chat(
        self, conversations: Conversations, params: Params = None, *, progress: bool | None = False, **options: Any
    ) -> list[Result]:
        prepare = partial(self._builder.prepare_conversations, conversations, params, ChatCallOptions(**options))
        return await self._collect_results(prepare, progress)

    def stream_generate(self, prompts: Prompts, params: Params = None, **options: Any) -> AsyncGenerator[Delta, None]:
        return self._stream_deltas(partial(self._builder.prepare_prompts, prompts, params, GenerateOptions(**options)))

    def stream_chat(
        self, conversations: Conversations, params: Params = None, **options: Any
    ) -> AsyncGenerator[Delta, None]:
        prepare = partial(self._builder.prepare_conversations, conversations, params, ChatCallOptions(**options))
        return self._stream_deltas(prepare)

    async def prewarm(self, prefix: Prompt | Conversation, **options: Any) -> Result:
        return (await self._collect_results(partial(self._builder.prepare_prefix, prefix, options), progress=False))[0]

    async def list_leases(self) -> list[dict[str, Any]]:
        leases = await self._run_on_engine_thread(lambda: self._runner.run_call(rpc.ListLeases(Scope(""))))
        return [lease.to_json() for lease in leases]

    async def release_leases(self, lease_id: str | None = None) -> int:
        return await self._run_on_engine_thread(lambda: self._runner.run_call(rpc.ReleaseLeases(Scope(""), lease_id)))

    async def flush_cache(self) -> dict[str, int]:
        return await self._run_on_engine_thread(self._runner.flush_cache)

    async def cache_stats(self) -> dict[str, Any]:
        return await self._run_on_engine_thread(lambda: collect_engine_stats(self._runner.core).to_json())

    async def close(self) -> None:
        """End the open calls with `EngineStoppedError`, and stop the engine's thread."""
        for batch in [*self._open_batches]:
            batch.send_item(EngineStoppedError("The engine is closed."))
            self._close_batch(batch)
        self._executor.shutdown(wait=False)
        await asyncio.to_thread(self._executor.shutdown)

    async def _run_on_engine_thread[ResultT](self, function: Callable[[], ResultT]) -> ResultT:
        try:
            future = self._executor.submit(function)
        except RuntimeError:
            raise EngineStoppedError("The engine is closed.") from None
        return await asyncio.wrap_future(future)

    def _submit_batch(self, batch: Batch) -> None:
        self._runner.submit_batch(batch)
        if not self._is_stepping:
            self._schedule_step()

    def _schedule_step(self) -> None:
        """Each step is a separate job, so that calls are submitted and cancelled between steps."""
        self._is_stepping = self._runner.core.has_work
        if self._is_stepping:
            # The executor rejects jobs once it is shut down.
            with suppress(RuntimeError):
                self._executor.submit(self._run_step)

    def _run_step(self) -> None:
        try:
            # If this fails, the runner sends the error to every open call.
            self._runner.step()
        finally:
            self._schedule_step()

    def _close_batch(self, batch: Batch) -> None:
        self._open_batches.discard(batch)
        with suppress(RuntimeError):
            self._executor.submit(self._runner.close_batch, batch)

    async def _collect_results(self, prepare: _Preparation, progress: bool | None) -> list[Result]:
        prompts = await asyncio.to_thread(prepare)
        with closing(ResultCollector(len(prompts), progress)) as collector:
            async with aclosing(self._stream_deltas(lambda: prompts, is_streamed=False)) as deltas:
                async for delta in deltas:
                    collector.add_delta(delta)
        return collector.get_results()

    async def _stream_deltas(self, prepare: _Preparation, *, is_streamed: bool = True) -> AsyncGenerator[Delta, None]:
        loop, items = asyncio.get_running_loop(), asyncio.Queue[Delta | Exception]()

        def send_item(item: Delta | Exception) -> None:
            # The caller's event loop may have closed, which must not fail the step.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(items.put_nowait, item)

        batch = Batch(await asyncio.to_thread(prepare), send_item, is_streamed)
        self._open_batches.add(batch)
        try:
            await self._run_on_engine_thread(partial(self._submit_batch, batch))
            remaining_count = len(batch.prompts)
            while remaining_count:
                if isinstance(item := await items.get(), Exception):
                    raise item
                remaining_count -= item.result is not None
                yield item
        finally:
            self._close_batch(batch)
