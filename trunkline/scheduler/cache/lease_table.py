"""The table of leases: which prefixes are guaranteed to which tenant, and until when.

Leased blocks form a tree of block hashes, so a block under several leases is counted once.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from hashlib import blake2b

from trunkline.protocol.cache_control import LeaseStatus, Namespace, Scope, TenantQuota
from trunkline.scheduler.cache.radix_tree import HYBRID_HASH_SUFFIX, get_hybrid_hash

# Further leases on the same blocks use no quota, so the number of leases has its own limit.
MAX_LEASES_PER_TENANT = 100_000


@dataclass(slots=True)
class Lease:
    namespace: Namespace
    """The owner. The salt is omitted, because `block_hash` covers it."""
    block_hash: bytes
    block_count: int
    ttl_seconds: float
    expires_at: float
    holder: str = ""
    group: str = ""
    is_on_shared_block: bool = False
    """Whether a subtenant's lease ends in its tenant's prewarmed prefix, where `block_hash` identifies no owner."""

    @property
    def id(self) -> str:
        owner = self.namespace.subtenant if self.is_on_shared_block else ""
        return "lease_" + blake2b(self.block_hash + (owner + self.holder).encode(), digest_size=12).hexdigest()


@dataclass(slots=True)
class _LeasedBlock:
    parent_hash: bytes | None
    size_bytes: int
    child_count: int = 0


class LeaseTable:
    def __init__(
        self,
        tenant_quotas: Mapping[str, TenantQuota],
        get_block_bytes: Callable[[int], int],
        checkpoint_span: int = 0,
        hybrid_block_bytes: int = 0,
    ) -> None:
        """`get_block_bytes(index)` is the size of a prefix's block at `index`.

        A lease also covers the hybrid blocks of its last `checkpoint_span` blocks.
        """
        self._checkpoint_span, self._hybrid_block_bytes = checkpoint_span, hybrid_block_bytes
        self._hybrid_ref_counts = Counter[bytes]()
        self.leases: dict[str, Lease] = {}
        self.leased_bytes = Counter[str]()
        self._lease_counts = Counter[str]()
        self._tenant_quotas = tenant_quotas
        self._get_block_bytes = get_block_bytes
        self._blocks: dict[bytes, _LeasedBlock] = {}
        self._leases_by_last_block: dict[bytes, dict[str, Lease]] = {}
        self._expiry_heap: list[tuple[float, str]] = []

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._blocks

    def covers_block(self, block_hash: bytes) -> bool:
        """Return whether a lease covers the main or hybrid block that has `block_hash`."""
        return block_hash in self._blocks or block_hash[: -len(HYBRID_HASH_SUFFIX)] in self._hybrid_ref_counts

    def has_lease_ending_at(self, block_hash: bytes) -> bool:
        return block_hash in self._leases_by_last_block

    @property
    def next_expiry(self) -> float:
        """A lower bound on the expiry time of every lease."""
        return self._expiry_heap[0][0] if self._expiry_heap else math.inf

    def get_quota(self, tenant: str, capacity: int) -> int:
        """Return the lease quota of `tenant` in bytes.

        The default is an equal part of `capacity`, so that one tenant's leases never cause another's to be rejected.
        """
        explicit_quota = self._tenant_quotas.get(tenant, TenantQuota()).lease_bytes
        if explicit_quota is not None:
            return explicit_quota
        quotas = [tenant_quota.lease_bytes for tenant_quota in self._tenant_quotas.values()]
        return max(0, capacity - sum(filter(None, quotas))) // max(1, quotas.count(None))

    def get_rejection_status(
        self, tenant: str, path: list[bytes], capacity: int, max_total_bytes: int, bytes_on_other_replicas: int = 0
    ) -> LeaseStatus | None:
        """Return why a lease on `path` must be rejected, or `None`. `max_total_bytes` limits all leases together."""
        added_bytes = sum(
            self._get_block_bytes(index) for index, block_hash in enumerate(path) if block_hash not in self._blocks
        )
        added_bytes += self._hybrid_block_bytes * sum(
            block_hash not in self._hybrid_ref_counts for block_hash in path[::-1][: self._checkpoint_span]
        )
        if added_bytes and self.leased_bytes.total() + added_bytes > max_total_bytes:
            return "no_capacity"
        is_over_quota = added_bytes and self.leased_bytes[
            tenant
        ] + bytes_on_other_replicas + added_bytes > self.get_quota(tenant, capacity)
        return "over_quota" if is_over_quota or self._lease_counts[tenant] >= MAX_LEASES_PER_TENANT else None

    def add_lease(self, lease: Lease, path: list[bytes]) -> Lease:
        """Add `lease`, or update and return the existing lease with its id.

        A repeated request never shortens a renewing lease. A lease with a holder takes the new expiry time.
        """
        if existing := self.leases.get(lease.id):
            if lease.holder:
                existing.ttl_seconds, existing.expires_at = lease.ttl_seconds, lease.expires_at
                self._schedule_expiry(existing)
            else:
                existing.ttl_seconds, existing.expires_at = (
                    max(existing.ttl_seconds, lease.ttl_seconds),
                    max(existing.expires_at, lease.expires_at),
                )
            return existing
        for index, block_hash in enumerate(path):
            if block_hash not in self._blocks:
                self._blocks[block_hash] = block = _LeasedBlock(
                    path[index - 1] if index else None, self._get_block_bytes(index)
                )
                self.leased_bytes[lease.namespace.tenant] += block.size_bytes
                if block.parent_hash:
                    self._blocks[block.parent_hash].child_count += 1
        for block_hash in self._get_checkpoint_hashes(lease):
            self.leased_bytes[lease.namespace.tenant] += self._hybrid_block_bytes * (
                block_hash not in self._hybrid_ref_counts
            )
            self._hybrid_ref_counts[block_hash] += 1
        self.leases[lease.id] = self._leases_by_last_block.setdefault(lease.block_hash, {})[lease.id] = lease
        self._lease_counts[lease.namespace.tenant] += 1
        self._schedule_expiry(lease)
        return lease

    def restore_terms(self, lease: Lease, previous: Lease) -> None:
        """Undo an extension. A renewal since then still counts, for the `previous` duration."""
        renewed_until = 0 if lease.holder else lease.expires_at - lease.ttl_seconds + previous.ttl_seconds
        lease.ttl_seconds, lease.expires_at = previous.ttl_seconds, max(previous.expires_at, renewed_until)
        self._schedule_expiry(lease)

    def renew_leases(self, read_hashes: Iterable[bytes], now: float, subtenant: str = "") -> list[Lease]:
        """Renew and return the leases without a holder whose last block is in `read_hashes`.

        A read by `subtenant` renews only its own leases and its tenant's.
        """
        renewed = [
            lease
            for block_hash in read_hashes
            if block_hash in self._leases_by_last_block
            for lease in self._leases_by_last_block[block_hash].values()
            if not lease.holder and lease.namespace.subtenant in ("", subtenant)
        ]
        for lease in renewed:
            lease.expires_at = max(lease.expires_at, now + lease.ttl_seconds)
        return renewed

    def list_leases(self, scope: Scope) -> list[Lease]:
        return [lease for lease in self.leases.values() if scope.includes_namespace(lease.namespace)]

    def pop_expired_leases(self, now: float) -> list[Lease]:
        expired = {}
        while self._expiry_heap and self._expiry_heap[0][0] <= now:
            if lease := self.leases.get(heapq.heappop(self._expiry_heap)[1]):
                if lease.expires_at <= now:
                    expired[lease.id] = lease
                else:
                    heapq.heappush(self._expiry_heap, (lease.expires_at, lease.id))
        return list(expired.values())

    def remove_lease(self, lease: Lease) -> list[bytes]:
        """Remove `lease`, and return the hashes of the blocks that no lease covers any more."""
        tenant = lease.namespace.tenant
        del self.leases[lease.id], self._leases_by_last_block[lease.block_hash][lease.id]
        self._lease_counts[tenant] -= 1
        if not self._leases_by_last_block[lease.block_hash]:
            del self._leases_by_last_block[lease.block_hash]
        freed_hashes: list[bytes] = []
        for checkpoint_hash in self._get_checkpoint_hashes(lease):
            self._hybrid_ref_counts[checkpoint_hash] -= 1
            if not self._hybrid_ref_counts[checkpoint_hash]:
                del self._hybrid_ref_counts[checkpoint_hash]
                freed_hashes.append(get_hybrid_hash(checkpoint_hash))
                self.leased_bytes[tenant] -= self._hybrid_block_bytes
        block_hash: bytes | None = lease.block_hash
        while block_hash and not self._blocks[block_hash].child_count and block_hash not in self._leases_by_last_block:
            freed_hashes.append(block_hash)
            block = self._blocks.pop(block_hash)
            self.leased_bytes[tenant] -= block.size_bytes
            if block_hash := block.parent_hash:
                self._blocks[block_hash].child_count -= 1
        return freed_hashes

    def _get_checkpoint_hashes(self, lease: Lease) -> list[bytes]:
        """Return the hashes of the blocks whose hybrid blocks `lease` covers."""
        block_hashes = [lease.block_hash]
        while len(block_hashes) < self._checkpoint_span and (parent := self._blocks[block_hashes[-1]].parent_hash):
            block_hashes.append(parent)
        return block_hashes[: self._checkpoint_span]

    def _schedule_expiry(self, lease: Lease) -> None:
        heapq.heappush(self._expiry_heap, (lease.expires_at, lease.id))
        if len(self._expiry_heap) > 2 * len(self.leases) + 64:
            self._expiry_heap = sorted(
                (active_lease.expires_at, lease_id) for lease_id, active_lease in self.leases.items()
            )
