"""Opens the offload tiers, and restores prefixes from them."""

import logging
import math
import secrets
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trunkline.config.engine_options import EngineOptions
from trunkline.config.units import format_size, parse_size
from trunkline.offload.block_copier import BlockCopier, OffloadedCache
from trunkline.offload.peer_monitor import PeerChanges, PeerMonitor
from trunkline.offload.storage_backend import HostMemoryBackend
from trunkline.offload.tier import LoadRequest, LoadResult, OffloadTier
from trunkline.protocol.cache_control import MissReason, Tier
from trunkline.scheduler.cache.lease_table import Lease

logger = logging.getLogger(__name__)

# The prior of a tier's read throughput, which applies until the tier has been timed.
_PRIOR_BYTES, _PRIOR_SECONDS = 64 << 20, 0.05


class RestoreResult(NamedTuple):
    block_count: int
    tier: Tier | None
    miss_reason: MissReason | None
    lost_blocks: int
    seconds: float


class ThroughputEstimator:
    """Estimates the seconds per unit of work as an exponentially weighted mean."""

    def __init__(self, units: float = 0, seconds: float = 0) -> None:
        self._prior = units, seconds
        self._units = self._seconds = 0.0

    def record_sample(self, units: float, seconds: float) -> None:
        self._units, self._seconds = 0.95 * self._units + units, 0.95 * self._seconds + seconds

    @property
    def seconds_per_unit(self) -> float | None:
        units = self._prior[0] + self._units
        return (self._prior[1] + self._seconds) / units if units else None


def _find_prefix(tier: OffloadTier, load_request: LoadRequest) -> LoadResult:
    with tier.suppress_storage_errors():
        return tier.find_prefix(load_request)
    return LoadResult()


class OffloadManager:
    def __init__(self, options: EngineOptions, cache: OffloadedCache, host_bytes: int, fingerprint: str) -> None:
        reserved_shares = options.reserved_shares
        self.layout = cache.layout
        self.typical_record_bytes = self.layout.block_bytes or self.layout.hybrid_block_bytes
        """The size of one block's record. A model with only sliding window layers has no data in the main pool."""
        self.host_backend = HostMemoryBackend(host_bytes)
        self.host_tier = OffloadTier(
            "host", self.host_backend, "", cache, reserved_shares if options.host_cache_size else {}
        )
        self.host_caches_all_blocks = bool(options.host_cache_size)
        """If false, the host tier keeps only leased blocks."""
        self.disk_tier: OffloadTier | None = None
        self.secret = secrets.token_bytes(32)
        self.persisted_leases: list[tuple[Lease, list[bytes]]] = []
        self.persisted_lease_version = 0
        self.peer_monitor: PeerMonitor | None = None
        if options.cache_dir is not None:
            self._open_disk_tier(options, Path(options.cache_dir).expanduser(), cache, fingerprint)
        self.tiers = [self.host_tier, self.disk_tier] if self.disk_tier else [self.host_tier]
        self._throughputs = {tier: ThroughputEstimator(_PRIOR_BYTES, _PRIOR_SECONDS) for tier in self.tiers}
        self._copier = BlockCopier(cache)
        self._read_executor = ThreadPoolExecutor(1, "trunkline-restore")

    def may_contain_block(self, block_hash: bytes) -> bool:
        """Return whether a tier may hold `block_hash`. The disk is queried only on the reader thread."""
        return self.disk_tier is not None or block_hash in self.host_backend

    def get_lease_capacity(self, tier: OffloadTier | None) -> int:
        """Return the capacity of `tier` for leases, in the bytes that the lease table counts.

        A tier that also serves automatic caching keeps half of its capacity for that.
        """
        if tier is None:
            return 0
        is_lease_only = tier is self.host_tier and not self.host_caches_all_blocks
        record_bytes = self.typical_record_bytes
        return (
            tier.usable_bytes // (1 if is_lease_only else 2) * record_bytes // tier.backend.get_footprint(record_bytes)
        )

    def submit_restore(
        self, load_request: LoadRequest, compute_seconds_per_block: float | None
    ) -> Future[RestoreResult]:
        """Load blocks on the reader thread, unless recomputing them at `compute_seconds_per_block` is faster.

        With `None`, blocks are loaded at any speed.
        """
        return self._read_executor.submit(
            self._restore_prefix,
            load_request,
            math.inf if compute_seconds_per_block is None else compute_seconds_per_block,
        )

    def submit_peer_read(self, known_lease_version: int, now: float) -> Future[PeerChanges | None]:
        """Read on the reader thread, which unlike the writer thread never waits for a peer's write lock."""
        assert self.peer_monitor is not None
        return self._read_executor.submit(self.peer_monitor.read_changes, known_lease_version, now)

    def drain_queues(self, timeout: float | None = None) -> None:
        """Wait up to `timeout` seconds for all submitted reads and writes."""
        wait([self._read_executor.submit(int), *(tier.submit_job(int) for tier in self.tiers)], timeout)

    def _restore_prefix(self, load_request: LoadRequest, compute_seconds_per_block: float) -> RestoreResult:
        result, checkpoint_span = RestoreResult(0, None, None, 0, 0), self.layout.num_resume_blocks
        # A second tier would overwrite the first one's hybrid blocks, so only the tier with the longest match is read.
        for tier in (
            sorted(self.tiers, key=lambda s: -_find_prefix(s, load_request).block_count)
            if checkpoint_span
            else self.tiers
        ):
            restored_count, start = result.block_count, time.perf_counter()
            if restored_count == len(load_request.block_hashes) or (restored_count and checkpoint_span):
                break
            remaining_request = replace(
                load_request,
                first_index=load_request.first_index + restored_count,
                block_hashes=load_request.block_hashes[restored_count:],
                blocks=load_request.blocks[restored_count:],
            )
            load_result = self._load_from_tier(tier, remaining_request, compute_seconds_per_block)
            seconds = time.perf_counter() - start
            if load_result.block_count:
                self._throughputs[tier].record_sample(self._count_restore_bytes(load_result.block_count), seconds)
                result = RestoreResult(
                    restored_count + load_result.block_count, tier.name, None, 0, result.seconds + seconds
                )
            if load_result.lost_blocks:
                result = result._replace(miss_reason=load_result.miss_reason, lost_blocks=load_result.lost_blocks)
        return result

    def _load_from_tier(
        self, tier: OffloadTier, load_request: LoadRequest, compute_seconds_per_block: float
    ) -> LoadResult:
        found, throughput = _find_prefix(tier, load_request), self._throughputs[tier]
        if not found.block_count:
            return found
        if (throughput.seconds_per_unit or 0) * self._count_restore_bytes(
            found.block_count
        ) >= compute_seconds_per_block * found.block_count:
            # An empty sample decays the estimate toward the prior, so that a slow tier is eventually retried.
            throughput.record_sample(0, 0)
            return LoadResult(0, "recomputed", found.block_count)
        with tier.suppress_storage_errors():
            load_result = tier.load_prefix(load_request, found.block_count, self._copier)
            return load_result if load_result.miss_reason else found
        return LoadResult()

    def _count_restore_bytes(self, block_count: int) -> int:
        return (
            block_count * self.layout.block_bytes
            + min(block_count, self.layout.num_resume_blocks) * self.layout.hybrid_block_bytes
        )

    def _open_disk_tier(
        self, options: EngineOptions, cache_directory: Path, cache: OffloadedCache, fingerprint: str
    ) -> None:
        from trunkline.offload.disk_backend import DiskBackend  # Only the disk tier needs xxhash.

        backend = DiskBackend(cache_directory, parse_size(options.disk_cache_size), fingerprint, options.replica)
        self.disk_tier = disk_tier = OffloadTier("disk", backend, fingerprint, cache, options.reserved_shares)
        self.peer_monitor = peer_monitor = PeerMonitor(disk_tier, backend)
        with disk_tier.suppress_storage_errors():
            backend.open_index()
            # A cleanup that fails, as on a full disk, must not keep the leases from loading.
            with disk_tier.suppress_storage_errors():
                with backend.open_transaction(write=True) as index:
                    backend.delete_unlisted_files(index)
                    index.limit_age(options.max_age)
                disk_tier.expire_blocks(time.time())
                # A flush on a full disk could not create the table or the marker file.
                with backend.open_transaction(write=True) as index:
                    index.changes.create_table()
                backend.notify_peers()
            with backend.open_transaction(write=False) as index:
                self.persisted_leases = index.load_leases(time.time())
                self.persisted_lease_version = index.changes.get_peer_lease_version()
                peer_monitor.accept_flushes(index.changes.list_peer_flushes(0))
            used_bytes, capacity_bytes = sum(disk_tier.bytes_by_owner.values()), parse_size(options.disk_cache_size)
            logger.info(
                "Disk cache: %s of %s in use, in %s.",
                format_size(used_bytes),
                format_size(capacity_bytes),
                cache_directory,
            )
        self.secret = backend.secret
