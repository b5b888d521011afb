"""The client of the replicas. API keys, chat templates, stored responses and quota totals stay in the server."""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any, Concatenate

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from trunkline.client.engine_client import ENGINE_STOPPED_MESSAGE, EngineClient, RequestOutputQueue
from trunkline.client.replicas.aggregation import ReplicaResult, collect_results
from trunkline.client.replicas.deployment import Replica
from trunkline.client.replicas.prefix_affinity import compute_block_hashes
from trunkline.config.engine_options import EngineOptions
from trunkline.errors import EngineStoppedError, TrunklineError
from trunkline.kernels.kv_layout import BLOCK_SIZE
from trunkline.protocol import rpc
from trunkline.protocol.cache_control import Namespace, Scope
from trunkline.protocol.request import EngineInfo, Request
from trunkline.protocol.stats import EngineStats

logger = logging.getLogger(__name__)

_HEALTH_CHECK_INTERVAL_SECONDS = 1
_PENDING_LEASES_RANK = -1


def _convert_error(error: BaseException) -> TrunklineError:
    """Return the error for the client. Only Ray's own errors mean that a replica has stopped; any other is a bug."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, TrunklineError):
        return cause
    if isinstance(cause, RayError | RayServeException | asyncio.CancelledError):
        return EngineStoppedError(ENGINE_STOPPED_MESSAGE)
    logger.error("A call to a replica failed.", exc_info=error)
    return TrunklineError(f"A call to a replica failed ({type(cause).__name__}). See the server's log.")


class ReplicaEngineClient(EngineClient):
    def __init__(
        self, handle: DeploymentHandle, options: EngineOptions, *, replica_count: int, is_disk_shared: bool
    ) -> None:
        """With `is_disk_shared`, all replicas run on one machine and so use the same `options.cache_dir`."""
        replica_infos: list[EngineInfo] = handle.broadcast(Replica.get_engine_info.__name__).results()
        super().__init__(
            replace(
                min(replica_infos, key=lambda engine_info: engine_info.max_model_len),
                max_num_seqs=sum(engine_info.max_num_seqs for engine_info in replica_infos),
            )
        )
        self._handle, self._generate_handle = handle, handle.options(method_name=Replica.generate.__name__, stream=True)
        self._lease_quotas = {
            tenant: quota.lease_bytes for tenant, quota in options.tenants.items() if quota.lease_bytes is not None
        }
        self._replica_count = replica_count
        self._has_disk_tier, self._is_disk_shared = options.cache_dir is not None, is_disk_shared
        self._hash_secret = secrets.token_bytes(32)
        self._is_alive = True
        self._tasks: set[asyncio.Task[None]] = set()
        self._stream_tasks: dict[RequestOutputQueue, asyncio.Task[None]] = {}
        self._pending_lease_blocks: dict[str, dict[RequestOutputQueue, set[bytes]]] = defaultdict(dict)
        """By tenant and request, the block hashes of leases that no replica has granted or rejected yet."""

    def attach_to_loop(self) -> None:
        self._spawn_task(self._monitor_health())

    def detach_from_loop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def check_alive(self) -> None:
        if not self._is_alive:
            raise EngineStoppedError(ENGINE_STOPPED_MESSAGE)

    def send_call(self, call: rpc.RpcCall[Any]) -> None:
        async def run_and_log_failure() -> None:
            try:
                await self._run_on_all_replicas(call)
            except TrunklineError as error:
                # The sequences of a stopped engine have ended with it, so only a deletion still matters then.
                if call.deletes_data or not isinstance(error, EngineStoppedError):
                    logger.warning("%s failed: %s", type(call).__name__, error)

        self._spawn_task(run_and_log_failure())

    async def run_call[ResultT](self, call: rpc.RpcCall[ResultT]) -> ResultT:
        results = await self._run_on_all_replicas(call)
        return call.merge_results(list(results.values()), is_disk_shared=self._is_disk_shared)

    async def compile_grammar(self, grammar: str, namespace: Namespace) -> str:
        """Check `grammar` on any one replica. The replica that runs the request compiles it again."""
        handle = self._handle.options(method_name=Replica.run_call.__name__)
        try:
            result: ReplicaResult[str] = await handle.remote(rpc.CompileGrammar(grammar, namespace))
        except (RayError, RayServeException) as error:
            raise _convert_error(error) from None
        return result.value

    async def get_stats(self, tenant_scope: Scope | None = None, *, include_server_stats: bool = True) -> EngineStats:
        """Report an explicit lease quota once, because it applies to all replicas together."""
        stats = await super().get_stats(tenant_scope, include_server_stats=include_server_stats)
        if stats.tenant and tenant_scope and tenant_scope.tenant in self._lease_quotas:
            return replace(
                stats, tenant=replace(stats.tenant, lease_quota_bytes=self._lease_quotas[tenant_scope.tenant])
            )
        return stats

    async def load_tokenizer(self, tokenizer_json: str) -> None:
        """Do nothing, because each replica receives the tokenizer at startup."""

    def _spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _broadcast_method[**Params, ResultT](
        self,
        method: Callable[Concatenate[Replica, Params], Awaitable[ResultT]],
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> list[ResultT | TrunklineError]:
        """Call `method` on every running replica, and return each one's result or error."""
        try:
            results = await self._handle.broadcast(method.__name__, *args, **kwargs).results_async(
                return_exceptions=True
            )
        except (RayError, RayServeException) as error:
            results = [error]
        return [_convert_error(result) if isinstance(result, BaseException) else result for result in results]

    async def _run_on_all_replicas[ResultT](self, call: rpc.RpcCall[ResultT]) -> dict[int, ResultT]:
        """Return the result of `call` by replica rank."""
        self.check_alive()
        responses = await self._broadcast_method(Replica.run_call, call)
        return collect_results(call, responses, replica_count=self._replica_count, has_disk_tier=self._has_disk_tier)

    async def _monitor_health(self) -> None:
        while True:
            try:
                async with asyncio.timeout(5 * _HEALTH_CHECK_INTERVAL_SECONDS):
                    responses = await self._broadcast_method(Replica.get_engine_info)
                self._is_alive = any(isinstance(response, EngineInfo) for response in responses)
            except TimeoutError:
                self._is_alive = self._is_alive and self._handle.running_replicas_populated()
            await asyncio.sleep(_HEALTH_CHECK_INTERVAL_SECONDS)

    def _send_requests(self, requests: list[Request], output_queue: RequestOutputQueue) -> None:
        self._stream_tasks[output_queue] = task = self._spawn_task(self._stream_outputs(requests, output_queue))
        task.add_done_callback(lambda _: self._stream_tasks.pop(output_queue))

    def _send_cancellation(self, sequence_id: int, output_queue: RequestOutputQueue) -> None:
        def send_cancellation() -> None:
            if output_queue.active_sequence_ids:
                self.send_call(rpc.CancelSequence(sequence_id))
            elif output_queue in self._stream_tasks:
                self._stream_tasks[output_queue].cancel()

        # One iteration later, it is known whether all sequences were cancelled, which needs no broadcast.
        asyncio.get_running_loop().call_soon(send_cancellation)

    async def _stream_outputs(self, requests: list[Request], output_queue: RequestOutputQueue) -> None:
        stream: Any = None
        pending_lease_blocks = self._pending_lease_blocks[requests[0].namespace.tenant]
        pending_request_ids = {request.id for request in requests}
        try:
            block_hashes = compute_block_hashes(requests[0], self._hash_secret)
            leased_bytes_by_rank = await self._get_leased_bytes(requests, block_hashes, output_queue)
            stream = self._generate_handle.remote(requests, leased_bytes_by_rank, block_hashes=block_hashes)
            async for outputs in stream:
                self._dispatch_outputs(outputs)
                pending_request_ids -= {output.sequence_id for output in outputs}
                if not pending_request_ids:
                    pending_lease_blocks.pop(output_queue, None)
        except Exception as error:
            # Nothing awaits this task, so an exception that escaped would leave the request waiting forever.
            self._fail_request(output_queue, _convert_error(error))
        except asyncio.CancelledError:
            if stream is not None:
                stream.cancel()
            if output_queue.active_sequence_ids:
                self._fail_request(output_queue, EngineStoppedError(ENGINE_STOPPED_MESSAGE))
        finally:
            pending_lease_blocks.pop(output_queue, None)

    async def _get_leased_bytes(
        self, requests: list[Request], first_hashes: list[bytes], output_queue: RequestOutputQueue
    ) -> dict[int, int]:
        """Return the tenant's leased bytes by rank, for its cluster-wide quota. Pending leases count as granted."""
        tenant = requests[0].namespace.tenant
        if tenant not in self._lease_quotas or not any(request.cache.leases for request in requests):
            return {}
        leased_block_counts = (
            max((lease.token_count for lease in request.cache.leases), default=0) // BLOCK_SIZE for request in requests
        )
        hashes = [first_hashes, *(compute_block_hashes(request, self._hash_secret) for request in requests[1:])]
        requested_blocks = {
            block_hash
            for request_hashes, block_count in zip(hashes, leased_block_counts, strict=True)
            for block_hash in request_hashes[:block_count]
        }
        other_pending_blocks = list(self._pending_lease_blocks[tenant].values())
        self._pending_lease_blocks[tenant][output_queue] = requested_blocks
        call = rpc.GetLeaseUsage(
            tenant,
            pending_blocks=len(set().union(*other_pending_blocks) - requested_blocks),
            pending_leases=len(other_pending_blocks),
        )
        usage_by_rank = await self._run_on_all_replicas(call)
        total_usage = call.merge_results(list(usage_by_rank.values()), is_disk_shared=self._is_disk_shared)
        return {rank: usage.leased_bytes for rank, usage in usage_by_rank.items()} | {
            _PENDING_LEASES_RANK: total_usage.pending_bytes
        }
