"""Forms batches from the inputs of waiting requests, with equal tokens for each tenant and each of its subtenants."""

from collections import deque
from dataclasses import dataclass

from trunkline.protocol.cache_control import Scope
from trunkline.protocol.pooling import PoolingItem


@dataclass(eq=False)
class QueuedRequest:
    items: list[PoolingItem]
    is_background: bool

    def __post_init__(self) -> None:
        # Inputs of similar length share a batch, which minimizes padding.
        self.pending_indices = deque(sorted(range(len(self.items)), key=lambda i: -len(self.items[i].input.tokens)))
        namespace = self.items[0].namespace
        self.owners = (
            (self.is_background, namespace.tenant),
            (self.is_background, namespace.tenant, namespace.subtenant),
        )


class PoolingQueue[RequestT: QueuedRequest]:
    def __init__(self) -> None:
        self._requests: dict[RequestT, None] = {}
        self._served_tokens: dict[tuple[object, ...], int] = {}
        """The tokens that each waiting tenant and subtenant has had."""

    def add_request(self, request: RequestT) -> None:
        self._requests[request] = None
        for owner in request.owners:
            if owner not in self._served_tokens:
                # An idle owner accumulates no credit: it starts level with the least served of its peers.
                peers = (count for other, count in self._served_tokens.items() if other[:-1] == owner[:-1])
                self._served_tokens[owner] = min(peers, default=0)

    def remove_request(self, request: RequestT) -> None:
        self._requests.pop(request, None)

    def disable_caching(self, scope: Scope) -> None:
        """Keep the waiting inputs in `scope` out of the cache."""
        for request in self._requests:
            if scope.includes_namespace(request.items[0].namespace):
                request.items = [item._replace(is_cacheable=False) for item in request.items]

    def pop_batch(self, max_tokens: int) -> list[tuple[RequestT, int]]:
        """Return requests and input indices with at most `max_tokens` tokens in total, or else one input."""
        served = self._served_tokens
        batch: list[tuple[RequestT, int]] = []
        for request in sorted(self._requests, key=lambda r: (r.is_background, *map(served.__getitem__, r.owners))):
            first_position, pending = len(batch), request.pending_indices
            while pending and ((length := len(request.items[pending[0]].input.tokens)) <= max_tokens or not batch):
                batch.append((request, pending.popleft()))
                max_tokens -= length
                for owner in request.owners:
                    served[owner] += length
            if len(batch) > first_position:
                # An owner's requests take turns, so that a query does not wait for its own bulk request.
                self.remove_request(request)
                self._requests |= {request: None} if pending else {}
            if pending:
                break
        self._served_tokens = {owner: served[owner] for request in self._requests for owner in request.owners}
        return batch
