"""The messages between an `EngineClient` and the engine's process.

The client sends a list of `Request`s or an `RpcRequest`. The engine sends `EngineInfo` or a `StartupError` once. After
that it sends a list of `EngineOutput`s for each step, an `RpcResponse` for each `RpcRequest` that has an id, and a
`RequestFailure` for each `Request` that it could not add.
"""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from trunkline.errors import TrunklineError
from trunkline.protocol.cache_control import Namespace, Scope, TenantQuota
from trunkline.protocol.cache_views import LeaseInfo, PrefixTreeView, merge_lease_listings
from trunkline.protocol.outputs import EngineOutput
from trunkline.protocol.request import Request
from trunkline.protocol.stats import EngineStats, sum_by_key


class RpcCall[ResultT](ABC):
    """The arguments of one call, which the engine runs between two steps and which returns a `ResultT`."""

    deletes_data: ClassVar[bool] = False
    """Such a call has succeeded only if it reached every replica that may still hold the data."""

    @abstractmethod
    def dispatch(self, handler: "RpcHandler") -> ResultT | Future[ResultT]:
        """Run the call on `handler`. A returned future is completed on the engine's thread."""

    @abstractmethod
    def merge_results(self, results: list[ResultT], *, is_disk_shared: bool) -> ResultT:
        """Combine the results of one or more replicas, which use one cache directory if `is_disk_shared` is set."""


class RpcCommand(RpcCall[None]):
    """A call without a result."""

    def merge_results(self, results: list[None], *, is_disk_shared: bool) -> None:
        return None


@dataclass(frozen=True)
class CancelSequence(RpcCommand):
    """Abort a sequence and release its blocks. The id of a finished sequence is ignored."""

    sequence_id: int

    def dispatch(self, handler: "RpcHandler") -> None:
        handler.cancel_sequence(self)


@dataclass(frozen=True)
class RetainForToolCall(RpcCommand):
    """Delay the eviction of a sequence that ended in a tool call, because its continuation is expected soon."""

    sequence_id: int

    def dispatch(self, handler: "RpcHandler") -> None:
        handler.retain_for_tool_call(self)


@dataclass(frozen=True)
class LoadTokenizer(RpcCommand):
    """Load the tokenizer that grammars are compiled against, and the tokens that end a turn."""

    tokenizer_json: str
    end_tokens: frozenset[int] = frozenset()

    def dispatch(self, handler: "RpcHandler") -> None:
        handler.load_tokenizer(self)


@dataclass(frozen=True)
class SetTenantQuotas(RpcCommand):
    """Replace the lease quotas after the keys file has changed. Existing leases are kept."""

    quotas: dict[str, TenantQuota]

    def dispatch(self, handler: "RpcHandler") -> None:
        handler.set_tenant_quotas(self)


@dataclass(frozen=True)
class CompileGrammar(RpcCall[str]):
    """Compile `grammar`. The result is the compiler's error message, or an empty string on success."""

    grammar: str
    namespace: Namespace

    def dispatch(self, handler: "RpcHandler") -> str | Future[str]:
        return handler.compile_grammar(self)

    def merge_results(self, results: list[str], *, is_disk_shared: bool) -> str:
        return next(filter(None, results), "")


@dataclass(frozen=True)
class GetStats(RpcCall[EngineStats]):
    """Collect statistics, with the usage of `tenant_scope` if it is given."""

    tenant_scope: Scope | None = None
    include_server_stats: bool = True

    def dispatch(self, handler: "RpcHandler") -> EngineStats:
        return handler.get_stats(self)

    def merge_results(self, results: list[EngineStats], *, is_disk_shared: bool) -> EngineStats:
        return EngineStats.merge(results, is_disk_shared=is_disk_shared)


@dataclass(frozen=True)
class GetPrefixTree(RpcCall[PrefixTreeView]):
    """Summarize the cached prefixes in `scope`."""

    scope: Scope

    def dispatch(self, handler: "RpcHandler") -> PrefixTreeView:
        return handler.get_prefix_tree(self)

    def merge_results(self, results: list[PrefixTreeView], *, is_disk_shared: bool) -> PrefixTreeView:
        return PrefixTreeView.merge(results)


@dataclass(frozen=True)
class ListLeases(RpcCall[list[LeaseInfo]]):
    """List the active leases in `scope`."""

    scope: Scope

    def dispatch(self, handler: "RpcHandler") -> Future[list[LeaseInfo]]:
        return handler.list_leases(self)

    def merge_results(self, results: list[list[LeaseInfo]], *, is_disk_shared: bool) -> list[LeaseInfo]:
        return merge_lease_listings(results)


@dataclass(frozen=True)
class LeaseUsage:
    """The bytes that a tenant has leased, and an upper bound on the bytes that its pending leases will add."""

    leased_bytes: int
    pending_bytes: int


@dataclass(frozen=True)
class GetLeaseUsage(RpcCall[LeaseUsage]):
    """Measure the leases of `tenant`, and bound the size of `pending_blocks` blocks in `pending_leases` leases."""

    tenant: str
    pending_blocks: int
    pending_leases: int

    def dispatch(self, handler: "RpcHandler") -> LeaseUsage:
        return handler.get_lease_usage(self)

    def merge_results(self, results: list[LeaseUsage], *, is_disk_shared: bool) -> LeaseUsage:
        return LeaseUsage(
            leased_bytes=sum(usage.leased_bytes for usage in results),
            pending_bytes=max(usage.pending_bytes for usage in results),
        )


@dataclass(frozen=True)
class ReleaseLeases(RpcCall[int]):
    """Release the leases in `scope` that match every filter that is not `None`. The result is their number."""

    scope: Scope
    lease_id: str | None = None
    group: str | None = None
    holder: str | None = None

    deletes_data = True

    def dispatch(self, handler: "RpcHandler") -> int | Future[int]:
        return handler.release_leases(self)

    def merge_results(self, results: list[int], *, is_disk_shared: bool) -> int:
        return sum(results)


@dataclass(frozen=True)
class FlushCache(RpcCall[dict[str, int]]):
    """Remove the leases and blocks in `scope` from every tier. The result counts what was removed, by kind."""

    scope: Scope

    deletes_data = True

    def dispatch(self, handler: "RpcHandler") -> Future[dict[str, int]]:
        return handler.flush_cache(self)

    def merge_results(self, results: list[dict[str, int]], *, is_disk_shared: bool) -> dict[str, int]:
        return sum_by_key(results)


class RpcHandler(Protocol):
    """The engine's side of the calls."""

    def cancel_sequence(self, call: CancelSequence) -> None: ...
    def retain_for_tool_call(self, call: RetainForToolCall) -> None: ...
    def load_tokenizer(self, call: LoadTokenizer) -> None: ...
    def set_tenant_quotas(self, call: SetTenantQuotas) -> None: ...
    def compile_grammar(self, call: CompileGrammar) -> str | Future[str]: ...
    def get_stats(self, call: GetStats) -> EngineStats: ...
    def get_prefix_tree(self, call: GetPrefixTree) -> PrefixTreeView: ...
    def list_leases(self, call: ListLeases) -> Future[list[LeaseInfo]]: ...
    def get_lease_usage(self, call: GetLeaseUsage) -> LeaseUsage: ...
    def release_leases(self, call: ReleaseLeases) -> int | Future[int]: ...
    def flush_cache(self, call: FlushCache) -> Future[dict[str, int]]: ...


@dataclass(frozen=True)
class RpcRequest[ResultT]:
    """A call on its way to the engine. Without a `call_id`, the engine sends no response."""

    call: RpcCall[ResultT]
    call_id: int | None = None


@dataclass(frozen=True)
class RpcResponse[ResultT]:
    """The result of the call with `call_id`, or the error that it failed with."""

    call_id: int
    result: ResultT | TrunklineError


@dataclass(frozen=True)
class RequestFailure:
    """The engine could not add the request with `request_id`, and holds none of its sequences."""

    request_id: int
    error: TrunklineError


type ClientMessage = list[Request] | RpcRequest[Any]
type EngineMessage = list[EngineOutput] | RpcResponse[Any] | RequestFailure
