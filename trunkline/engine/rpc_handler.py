"""Runs a client's messages on the engine. A message that raises an exception fails alone, and the engine continues."""

import logging
from collections.abc import Callable
from concurrent.futures import Future

from trunkline.engine.cache_views import build_lease_listing, build_prefix_tree_view
from trunkline.engine.core import EngineCore
from trunkline.engine.stats import collect_engine_stats
from trunkline.errors import TrunklineError
from trunkline.protocol import rpc
from trunkline.protocol.cache_views import LeaseInfo, PrefixTreeView
from trunkline.protocol.request import Request
from trunkline.protocol.stats import EngineStats

logger = logging.getLogger(__name__)


def _report_failure(operation: str, error: BaseException) -> TrunklineError:
    """Log `error`, and return the error for the client. An unexpected exception's text stays in the log."""
    if isinstance(error, TrunklineError):
        logger.error("The engine failed to %s. %s", operation, error)
        return error
    logger.error("The engine failed to %s.", operation, exc_info=error)
    return TrunklineError(f"The engine failed to {operation} ({type(error).__name__}). See the server's log.")


class EngineRpcHandler:
    """Implements `RpcHandler` on `core`, and passes responses and failures to `send_message`."""

    def __init__(self, core: EngineCore, send_message: Callable[[rpc.EngineMessage], None]) -> None:
        self._core, self._send_message = core, send_message

    def handle_message(self, message: rpc.ClientMessage) -> None:
        if isinstance(message, rpc.RpcRequest):
            self._run_call(message)
        else:
            for request in message:
                self._add_request(request)

    def cancel_sequence(self, call: rpc.CancelSequence) -> None:
        self._core.cancel_sequence(call.sequence_id)

    def retain_for_tool_call(self, call: rpc.RetainForToolCall) -> None:
        self._core.retain_for_tool_call(call.sequence_id)

    def load_tokenizer(self, call: rpc.LoadTokenizer) -> None:
        self._core.load_tokenizer(call.tokenizer_json, call.end_tokens)

    def set_tenant_quotas(self, call: rpc.SetTenantQuotas) -> None:
        self._core.lease_manager.set_tenant_quotas(call.quotas)

    def compile_grammar(self, call: rpc.CompileGrammar) -> str | Future[str]:
        return self._core.compile_grammar(call.grammar, call.namespace)

    def get_stats(self, call: rpc.GetStats) -> EngineStats:
        return collect_engine_stats(self._core, call.tenant_scope, include_server_stats=call.include_server_stats)

    def get_prefix_tree(self, call: rpc.GetPrefixTree) -> PrefixTreeView:
        return build_prefix_tree_view(
            self._core.scheduler.cache_manager, self._core.lease_manager.lease_table, call.scope
        )

    def list_leases(self, call: rpc.ListLeases) -> Future[list[LeaseInfo]]:
        lease_table = self._core.lease_manager.lease_table
        return self._core.offload_coordinator.resolve_after_sync(lambda: build_lease_listing(lease_table, call.scope))

    def get_lease_usage(self, call: rpc.GetLeaseUsage) -> rpc.LeaseUsage:
        return rpc.LeaseUsage(*self._core.get_lease_usage(call.tenant, call.pending_blocks, call.pending_leases))

    def release_leases(self, call: rpc.ReleaseLeases) -> Future[int]:
        return self._core.release_leases(call.scope, call.lease_id, call.group, call.holder)

    def flush_cache(self, call: rpc.FlushCache) -> Future[dict[str, int]]:
        return self._core.flush_cache(call.scope)

    def _add_request(self, request: Request) -> None:
        try:
            self._core.add_request(request)
        except Exception as error:
            failure = rpc.RequestFailure(request.id, _report_failure("add the request", error))
            # Some choices may be queued already. If removing them fails too, the state is unknown and the engine ends.
            for sequence_id in range(request.id, request.id + request.params.n):
                self._core.cancel_sequence(sequence_id)
            self._send_message(failure)

    def _run_call[ResultT](self, request: rpc.RpcRequest[ResultT]) -> None:
        operation = f"run {type(request.call).__name__}"

        def send_response(result: ResultT | TrunklineError) -> None:
            if request.call_id is not None:
                self._send_message(rpc.RpcResponse(request.call_id, result))

        def send_future_result(future: Future[ResultT]) -> None:
            error = future.exception()
            send_response(future.result() if error is None else _report_failure(operation, error))

        try:
            result = request.call.dispatch(self)
        except Exception as error:
            send_response(_report_failure(operation, error))
            return
        if isinstance(result, Future):
            result.add_done_callback(send_future_result)
        else:
            send_response(result)
