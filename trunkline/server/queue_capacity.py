"""The limit on running and waiting sequences, and each tenant's and subtenant's guaranteed part of it."""

from collections import Counter, defaultdict
from collections.abc import Sized

from trunkline.errors import OverloadedError
from trunkline.protocol.cache_control import Namespace

# A tenant's subtenants that are below their part may exceed a full queue by this fraction of the tenant's part.
_SUBTENANT_RESERVE_DIVISOR = 4


class QueueCapacity:
    def __init__(self, capacity: int, tenants: Sized) -> None:
        """`tenants` is the live collection of the configured tenants."""
        self.total_count = 0
        self._capacity, self._tenants = capacity, tenants
        self._tenant_counts = Counter[str]()
        self._subtenant_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def resize_reservation(self, owner: Namespace, old_count: int, new_count: int) -> None:
        """Change one request's number of sequences. Raise `OverloadedError` if an increase does not fit."""
        if not (change := new_count - old_count):
            return
        if (
            change > 0
            and self.total_count + change > self._capacity
            and not self._is_entitled(owner, change, new_count)
        ):
            raise OverloadedError("The server's queue is full. Please try again in 1s.")
        self.total_count += change
        self._tenant_counts[owner.tenant] += change
        subtenant_counts = self._subtenant_counts[owner.tenant]
        subtenant_counts[owner.subtenant] += change
        if not subtenant_counts[owner.subtenant]:
            del subtenant_counts[owner.subtenant]

    def _is_entitled(self, owner: Namespace, change: int, request_count: int) -> bool:
        """Return whether `owner` may add `change` sequences although the queue is full."""
        tenant_share = max(1, self._capacity // max(1, len(self._tenants)))
        tenant_count = self._tenant_counts[owner.tenant] + change
        # A request that exceeds the whole queue could otherwise never run.
        if tenant_count <= tenant_share or tenant_count == request_count > self._capacity:
            return True
        subtenant_counts = self._subtenant_counts[owner.tenant]
        subtenant_share = tenant_share // (len(subtenant_counts) + (owner.subtenant not in subtenant_counts))
        reserve = max(1, tenant_share // _SUBTENANT_RESERVE_DIVISOR)
        return (
            subtenant_counts[owner.subtenant] + change <= max(1, subtenant_share)
            and tenant_count <= self._capacity + reserve
        )
