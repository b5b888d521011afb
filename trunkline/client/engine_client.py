"""The server's interface to the engines, and the per-request queues that receive their outputs."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from trunkline.errors import OverloadedError, TrunklineError
from trunkline.protocol import rpc
from trunkline.protocol.cache_control import Namespace, Scope
from trunkline.protocol.cache_views import LeaseInfo, PrefixTreeView
from trunkline.protocol.outputs import EngineOutput
from trunkline.protocol.request import EngineInfo, Request
from trunkline.protocol.stats import EngineStats

MAX_BUFFERED_OUTPUTS = 16_384
# Waking a request and writing to its socket costs several times as much as processing a token. Above this many
# sequences, requests are therefore woken at a limited rate, and get several tokens at once. First and last tokens are
# never delayed.
MAX_UNDELAYED_SEQUENCES = 32
MAX_WAKEUPS_PER_SECOND = 5000
MAX_OUTPUT_DELAY_SECONDS = 0.05
ENGINE_STOPPED_MESSAGE = "The engine has stopped and is being restarted. Retry the request."


class RequestOutputQueue:
    def __init__(self, requests: list[Request]) -> None:
        self.active_sequence_ids = {request.id + choice for request in requests for choice in range(request.params.n)}
        self.buffered_outputs: list[EngineOutput] = []
        self.error: TrunklineError | None = None
        self.ready_event = asyncio.Event()
        self.min_batch_size = 1
        """Outputs other than a sequence's first and last wake the reader only once this many are buffered."""

    async def get_outputs(self) -> list[EngineOutput]:
        """Wait for outputs and return all that are buffered. After `wake_readers`, the list may be empty."""
        await self.ready_event.wait()
        self.ready_event.clear()
        if self.error:
            raise self.error
        outputs, self.buffered_outputs = self.buffered_outputs, []
        return outputs


class EngineClient(ABC):
    """The server's interface to one engine or to several replicas. A failed call raises a `TrunklineError`."""

    def __init__(self, engine_info: EngineInfo) -> None:
        self.engine_info = engine_info
        self.on_restart: Callable[[], Awaitable[None]] | None = None
        self._output_queues: dict[int, RequestOutputQueue] = {}
        self._next_id = 0
        self._unwoken_queues: dict[RequestOutputQueue, None] = {}
        self._wakeup_timer: asyncio.TimerHandle | None = None

    @property
    def is_under_load(self) -> bool:
        return len(self._output_queues) > MAX_UNDELAYED_SEQUENCES

    @abstractmethod
    def attach_to_loop(self) -> None:
        """Register the client's readers and background tasks with the running event loop."""

    @abstractmethod
    def detach_from_loop(self) -> None: ...

    @abstractmethod
    def check_alive(self) -> None: ...

    @abstractmethod
    async def run_call[ResultT](self, call: rpc.RpcCall[ResultT]) -> ResultT:
        """Run `call` between two steps, and return its result."""

    @abstractmethod
    def send_call(self, call: rpc.RpcCall[Any]) -> None:
        """Send `call` without waiting for its result. A failure is only logged."""

    @abstractmethod
    async def load_tokenizer(self, tokenizer_json: str) -> None: ...

    @abstractmethod
    def _send_requests(self, requests: list[Request], output_queue: RequestOutputQueue) -> None: ...

    async def compile_grammar(self, grammar: str, namespace: Namespace) -> str:
        """Return the compiler's error message for `grammar`, or an empty string on success."""
        return await self.run_call(rpc.CompileGrammar(grammar, namespace))

    async def get_stats(self, tenant_scope: Scope | None = None, *, include_server_stats: bool = True) -> EngineStats:
        """Return the statistics, with the usage of `tenant_scope` if it is given."""
        return await self.run_call(rpc.GetStats(tenant_scope, include_server_stats))

    async def get_prefix_tree(self, scope: Scope) -> PrefixTreeView:
        return await self.run_call(rpc.GetPrefixTree(scope))

    async def list_leases(self, scope: Scope) -> list[LeaseInfo]:
        return await self.run_call(rpc.ListLeases(scope))

    async def release_leases(
        self, scope: Scope, *, lease_id: str | None = None, group: str | None = None, holder: str | None = None
    ) -> int:
        """Release the leases in `scope` that match every given filter, and return their number."""
        return await self.run_call(rpc.ReleaseLeases(scope, lease_id, group, holder))

    def release_leases_nowait(self, scope: Scope, *, holder: str) -> None:
        """Release the leases of `holder` without waiting, which a cancelled task cannot do."""
        self.send_call(rpc.ReleaseLeases(scope, holder=holder))

    async def flush_cache(self, scope: Scope) -> dict[str, int]:
        """Remove the leases and blocks in `scope` from every tier, and return the number removed of each kind."""
        return await self.run_call(rpc.FlushCache(scope))

    def retain_for_tool_call(self, sequence_id: int) -> None:
        """Delay the eviction of a sequence that ended in a tool call."""
        self.send_call(rpc.RetainForToolCall(sequence_id))

    def reserve_ids(self, count: int) -> int:
        self._next_id += count
        return self._next_id - count

    def submit_requests(self, requests: list[Request]) -> RequestOutputQueue:
        self.check_alive()
        output_queue = RequestOutputQueue(requests)
        self._output_queues.update(dict.fromkeys(output_queue.active_sequence_ids, output_queue))
        self._send_requests(requests, output_queue)
        return output_queue

    def cancel_sequence(self, sequence_id: int) -> None:
        if output_queue := self._output_queues.pop(sequence_id, None):
            output_queue.active_sequence_ids.remove(sequence_id)
            self._send_cancellation(sequence_id, output_queue)

    def wake_readers(self) -> None:
        for output_queue in self._output_queues.values():
            output_queue.ready_event.set()

    def _send_cancellation(self, sequence_id: int, output_queue: RequestOutputQueue) -> None:
        self.send_call(rpc.CancelSequence(sequence_id))

    def _dispatch_outputs(self, outputs: Iterable[EngineOutput], *, may_delay: bool = False) -> None:
        output_queues, unwoken_queues = self._output_queues, self._unwoken_queues
        is_delayed = may_delay and self.is_under_load
        for output in outputs:
            if output_queue := output_queues.get(output.sequence_id):
                output_queue.buffered_outputs.append(output)
                buffered_count = len(output_queue.buffered_outputs)
                if output.finish_reason or output.cache_report:
                    output_queue.ready_event.set()
                    if output.finish_reason:
                        output_queues.pop(output.sequence_id).active_sequence_ids.remove(output.sequence_id)
                elif buffered_count < output_queue.min_batch_size:
                    continue
                elif is_delayed:
                    unwoken_queues[output_queue] = None
                else:
                    output_queue.ready_event.set()
                if buffered_count > MAX_BUFFERED_OUTPUTS:
                    self._fail_request(
                        output_queue,
                        OverloadedError(f"The client fell {MAX_BUFFERED_OUTPUTS:,} tokens behind the response."),
                    )
        if unwoken_queues and self._wakeup_timer is None:
            self._wake_delayed_queues()

    def _wake_delayed_queues(self) -> None:
        """Wake the requests that have outputs, and hold the next outputs for as long as the rate limit requires."""
        self._wakeup_timer = None
        if self._unwoken_queues:
            delay = min(MAX_OUTPUT_DELAY_SECONDS, len(self._unwoken_queues) / MAX_WAKEUPS_PER_SECOND)
            self._wakeup_timer = asyncio.get_running_loop().call_later(delay, self._wake_delayed_queues)
        for output_queue in self._unwoken_queues:
            if output_queue.buffered_outputs:
                output_queue.ready_event.set()
        self._unwoken_queues.clear()

    def _fail_request(self, output_queue: RequestOutputQueue, error: TrunklineError) -> None:
        output_queue.error, output_queue.buffered_outputs = error, []
        output_queue.ready_event.set()
        for sequence_id in [*output_queue.active_sequence_ids]:
            self.cancel_sequence(sequence_id)
