"""Grants, renews and ends leases. Leased blocks are in an offload tier, so they take no capacity from the pool."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trunkline.kernels.kv_layout import BLOCK_SIZE
from trunkline.offload.manager import OffloadManager
from trunkline.offload.peer_monitor import PeerChanges
from trunkline.offload.tier import LeaseRemoval, OffloadTier
from trunkline.protocol.cache_control import CacheControl, LeaseOutcome, LeaseRequest, Scope, TenantQuota
from trunkline.scheduler.cache.lease_table import Lease, LeaseTable
from trunkline.scheduler.cache.radix_tree import RadixNode
from trunkline.scheduler.sequence import Sequence

logger = logging.getLogger(__name__)

_MAX_EXPIRED_HASHES = _MAX_DELETED_HOLDERS = 1 << 16


@dataclass
class _UnconfirmedLease:
    """A lease with pending writes. Several requests can wait for writes of the same lease."""

    lease: Lease
    stored_terms: Lease | None
    """The terms to revert to if the writes fail, or `None` for a new lease."""
    write_count: int = 0


@dataclass(frozen=True)
class PendingGrant:
    """A lease that is in the lease table, but must not be reported before `LeaseManager.confirm_grant`."""

    outcome: LeaseOutcome
    terms: Lease
    state: _UnconfirmedLease

    @property
    def lease(self) -> Lease:
        return self.state.lease


class _RemovedLease(NamedTuple):
    lease: Lease
    freed_hashes: list[bytes]


class PendingRelease(NamedTuple):
    """Leases that left the lease table, but must not be reported as released before `LeaseManager.confirm_release`."""

    removed: list[_RemovedLease]
    writes: list[Future[Any]]


@dataclass(eq=False)
class PendingSync:
    """A read of the stored leases that is in progress. It may miss the local changes to `changed_ids`."""

    changed_ids: set[str]
    is_stale: bool = False


class LeaseManager:
    def __init__(
        self, offload_manager: OffloadManager, tenant_quotas: Mapping[str, TenantQuota], max_age: float
    ) -> None:
        self._tenant_quotas = dict(tenant_quotas)
        self.lease_table = LeaseTable(
            self._tenant_quotas,
            offload_manager.layout.get_record_bytes,
            offload_manager.layout.num_resume_blocks,
            offload_manager.layout.hybrid_block_bytes,
        )
        self.outcome_counts = Counter[str]()
        self.expired_hashes: OrderedDict[bytes, None] = OrderedDict()
        """The blocks whose last lease expired, which determine the reason for a later miss."""
        self._offload_manager = offload_manager
        self._max_age = max_age
        self._unconfirmed: dict[str, _UnconfirmedLease] = {}
        self._unconfirmed_releases: dict[str, _RemovedLease] = {}
        """Released leases whose rows may still be on disk, by lease id. A repeated release deletes the rows again."""
        self._deleted_holders: OrderedDict[str, None] = OrderedDict()
        """A request that used a resource before its deletion must not lease for it afterward."""
        self.peer_lease_version = offload_manager.persisted_lease_version
        """The last lease write of another server that the lease table reflects."""
        self._pending_syncs: set[PendingSync] = set()
        self._memory_only_ids: set[str] = set()
        for lease, path in offload_manager.persisted_leases:
            self.lease_table.add_lease(lease, path)

    @property
    def capacity_bytes(self) -> int:
        return self._offload_manager.get_lease_capacity(
            self._offload_manager.disk_tier or self._offload_manager.host_tier
        )

    def set_tenant_quotas(self, tenant_quotas: Mapping[str, TenantQuota]) -> None:
        """Update the mapping that the lease table reads."""
        self._tenant_quotas.clear()
        self._tenant_quotas.update(tenant_quotas)

    def get_required_tier(self, cache_control: CacheControl) -> OffloadTier:
        """Return the tier that must store a request's leases. Only the disk tier keeps them across a restart."""
        return (
            self._offload_manager.disk_tier
            if self._offload_manager.disk_tier and cache_control.to_disk
            else self._offload_manager.host_tier
        )

    def grant_lease(
        self, sequence: Sequence, lease_request: LeaseRequest, nodes: list[RadixNode], now: float
    ) -> LeaseOutcome | PendingGrant:
        """Add a lease on the prompt's cached blocks, `nodes`. Return a `LeaseOutcome` only if it is rejected."""
        checkpoint_span = self._offload_manager.layout.num_resume_blocks
        # A prompt's last token is always recomputed, so a hybrid model needs a checkpoint before that token.
        block_count = min(lease_request.token_count, sequence.prompt_length - bool(checkpoint_span)) // BLOCK_SIZE
        cache_control, path = sequence.cache_control, [node.block_hash for node in nodes[:block_count]]
        tier = self.get_required_tier(cache_control)
        capacity, max_total_bytes = (
            max(self.capacity_bytes, self._offload_manager.get_lease_capacity(tier)),
            self._get_available_capacity(tier),
        )
        status = self.lease_table.get_rejection_status(
            sequence.namespace.tenant, path, capacity, max_total_bytes, cache_control.other_replicas_leased_bytes
        )
        if not block_count or sequence.max_cached_tokens < block_count * BLOCK_SIZE:
            status = "not_stored" if block_count else "too_short"
        elif lease_request.holder in self._deleted_holders:
            status = "not_stored"
        elif not (
            status
            or self.lease_table.has_lease_ending_at(path[-1])
            or all(node.hybrid_node for node in nodes[:block_count][::-1][:checkpoint_span])
        ):
            status = "no_state"
        if status:
            self.outcome_counts[status] += 1
            return LeaseOutcome(status, block_count * BLOCK_SIZE)
        ttl_seconds = min(lease_request.ttl_seconds, self._max_age, cache_control.max_age)
        owner = sequence.namespace._replace(salt="")
        requested = Lease(
            owner, path[-1], block_count, ttl_seconds, now + ttl_seconds, lease_request.holder, cache_control.group
        )
        requested.is_on_shared_block = block_count <= sequence.shared_blocks
        existing = self.lease_table.leases.get(requested.id)
        state = self._unconfirmed.get(requested.id)
        if state is None or state.lease is not existing:
            state = _UnconfirmedLease(existing or requested, replace(existing) if existing else None)
            self._unconfirmed[requested.id] = state
        state.write_count += 1
        self._record_local_change(requested.id)
        if cache_control.to_disk:
            self._memory_only_ids.discard(requested.id)
        elif existing is None:
            self._memory_only_ids.add(requested.id)
        lease = self.lease_table.add_lease(requested, path)
        status = "granted" if ttl_seconds == lease_request.ttl_seconds else "shortened"
        return PendingGrant(
            LeaseOutcome(status, block_count * BLOCK_SIZE, lease.ttl_seconds, lease.id), replace(lease), state
        )

    def confirm_grant(self, grant: PendingGrant, now: float, *, is_stored: bool) -> LeaseOutcome:
        """Return the outcome to report, now that the write has finished. A failed write keeps any earlier terms."""
        state, lease = grant.state, grant.lease
        is_active = self.lease_table.leases.get(lease.id) is lease
        state.write_count -= 1
        if not state.write_count and self._unconfirmed.get(lease.id) is state:
            del self._unconfirmed[lease.id]
        if not is_stored:
            logger.error(
                "Rejected lease %s: its %d blocks and its row were not all written.", lease.id, lease.block_count
            )
            self.outcome_counts["broken"] += 1
            if is_active and not state.write_count:
                if state.stored_terms:
                    self.lease_table.restore_terms(lease, state.stored_terms)
                else:
                    self._end_leases([lease])
            return LeaseOutcome("no_capacity", grant.outcome.token_count)
        state.stored_terms = grant.terms
        was_released = not is_active and lease.expires_at > now
        outcome = LeaseOutcome("not_stored", grant.outcome.token_count) if was_released else grant.outcome
        self.outcome_counts[outcome.status] += 1
        return outcome

    def can_hold_leases(self, tier: OffloadTier) -> bool:
        """Return whether `tier` should store the leases that were just granted."""
        return (
            tier is self._offload_manager.disk_tier
            or self.lease_table.leased_bytes.total() <= self._offload_manager.get_lease_capacity(tier)
        )

    def expire_leases(self, now: float) -> None:
        self.expired_hashes.update(dict.fromkeys(self._end_leases(self.lease_table.pop_expired_leases(now))))
        while len(self.expired_hashes) > _MAX_EXPIRED_HASHES:
            self.expired_hashes.popitem(last=False)

    def start_release(
        self, scope: Scope, now: float, lease_id: str | None = None, group: str | None = None, holder: str | None = None
    ) -> PendingRelease:
        """Remove the leases in `scope` that match every filter that is not `None`, and submit the tiers' writes.

        Matching leases whose earlier release is pending or has failed are included, so that a client can retry.
        """

        def is_match(lease: Lease) -> bool:
            return (
                scope.includes_namespace(lease.namespace)
                and lease_id in (None, lease.id)
                and group in (None, lease.group)
                and holder in (None, lease.holder)
            )

        if holder:
            self._deleted_holders[holder] = None
            if len(self._deleted_holders) > _MAX_DELETED_HOLDERS:
                self._deleted_holders.popitem(last=False)
        table = self.lease_table
        self._unconfirmed_releases = unconfirmed = {
            key: entry for key, entry in self._unconfirmed_releases.items() if entry.lease.expires_at > now
        }
        for lease in list(filter(is_match, table.leases.values())):
            unconfirmed[lease.id] = _RemovedLease(lease, self._remove_lease(lease))
            self._record_local_change(lease.id)
        # A lease or a block may have been leased again since a release that failed.
        removed = [entry for key, entry in unconfirmed.items() if is_match(entry.lease) and key not in table.leases]
        freed_hashes = [
            block_hash for entry in removed for block_hash in entry.freed_hashes if not table.covers_block(block_hash)
        ]
        leases, tiers = [entry.lease for entry in removed], self._offload_manager.tiers
        return PendingRelease(removed, self._submit_removal(tiers, leases, freed_hashes, is_release=True))

    def confirm_release(self, release: PendingRelease) -> set[str]:
        """Record that every tier has deleted the rows of `release`, and return the ids of the released leases."""
        for entry in release.removed:
            if self._unconfirmed_releases.get(entry.lease.id) is entry:
                del self._unconfirmed_releases[entry.lease.id]
        return {entry.lease.id for entry in release.removed}

    def start_sync(self) -> PendingSync:
        self._pending_syncs.add(sync := PendingSync({*self._unconfirmed, *self._unconfirmed_releases}))
        return sync

    def finish_sync(self, sync: PendingSync, changes: PeerChanges | None) -> None:
        """Make the lease table match the stored leases, which servers on the same directory share."""
        self._pending_syncs.remove(sync)
        if changes is None or changes.leases is None or sync.is_stale:
            return
        retained_ids = {lease.id for lease, _ in changes.leases} | sync.changed_ids | self._memory_only_ids
        self._drop_leases([lease for key, lease in self.lease_table.leases.items() if key not in retained_ids])
        for lease, path in changes.leases:
            if lease.id not in sync.changed_ids:
                self.lease_table.add_lease(lease, path)
        # If a lease was skipped, the next sync reads it again.
        self.peer_lease_version = 0 if sync.changed_ids else changes.lease_version

    def invalidate_syncs(self) -> None:
        """Call this after a flush, which deletes rows that an earlier read may have returned."""
        self.peer_lease_version = 0
        for sync in self._pending_syncs:
            sync.is_stale = True

    def apply_peer_flush(self, scope: Scope) -> None:
        self._drop_leases(self.lease_table.list_leases(scope))
        self.invalidate_syncs()

    def _record_local_change(self, lease_id: str) -> None:
        for sync in self._pending_syncs:
            sync.changed_ids.add(lease_id)

    def _remove_lease(self, lease: Lease) -> list[bytes]:
        self._memory_only_ids.discard(lease.id)
        return self.lease_table.remove_lease(lease)

    def _drop_leases(self, leases: list[Lease]) -> None:
        """Remove `leases`, whose rows on disk a peer has deleted."""
        freed_hashes = [block_hash for lease in leases for block_hash in self._remove_lease(lease)]
        self._submit_removal([self._offload_manager.host_tier], leases, freed_hashes, is_release=True)

    def _end_leases(self, leases: list[Lease]) -> list[bytes]:
        """Remove `leases` without waiting for the tiers, and return the hashes that no lease covers any more."""
        freed_hashes = [block_hash for lease in leases for block_hash in self._remove_lease(lease)]
        self._submit_removal(self._offload_manager.tiers, leases, freed_hashes, is_release=False)
        return freed_hashes

    def _submit_removal(
        self, tiers: list[OffloadTier], leases: list[Lease], freed_hashes: list[bytes], *, is_release: bool
    ) -> list[Future[Any]]:
        manager, copies, writes = self._offload_manager, [replace(lease) for lease in leases], []
        for tier in tiers if leases else ():
            is_host = tier is manager.host_tier
            removal = LeaseRemoval(
                copies, freed_hashes, is_release or is_host, 0 if is_host else self.peer_lease_version
            )
            should_delete_blocks = is_host and not manager.host_caches_all_blocks
            writes.append(tier.submit_job(tier.end_leases, removal, should_delete_blocks, priority="urgent"))
        return writes

    def _get_available_capacity(self, tier: OffloadTier) -> int:
        if tier.is_failing:
            return 0
        # Other servers that share the directory have leases in it too.
        local_leased_bytes = self.lease_table.leased_bytes.total()
        record_bytes = self._offload_manager.typical_record_bytes
        foreign_leased_bytes = (
            max(0, tier.leased_bytes * record_bytes // tier.backend.get_footprint(record_bytes) - local_leased_bytes)
            if tier is self._offload_manager.disk_tier
            else 0
        )
        return self._offload_manager.get_lease_capacity(tier) - foreign_leased_bytes
