"""Reads what other servers on the same cache directory have flushed, leased and released."""

from typing import TYPE_CHECKING, NamedTuple

from trunkline.offload.change_log import PeerFlush
from trunkline.offload.tier import OffloadTier
from trunkline.protocol.cache_control import Scope
from trunkline.scheduler.cache.lease_table import Lease

if TYPE_CHECKING:
    from trunkline.offload.disk_backend import DiskBackend

# The engine thread reads the flushes. If the index stays locked for longer, the next periodic read finds them.
_LOCK_TIMEOUT_SECONDS = 1


class PeerChanges(NamedTuple):
    flushes: list[PeerFlush]
    lease_version: int
    leases: list[tuple[Lease, list[bytes]]] | None
    """Every stored lease with its block hashes, or `None` if no peer has changed one."""


class PeerMonitor:
    def __init__(self, tier: OffloadTier, backend: "DiskBackend") -> None:
        self.flush_sequence = 0
        """The sequence number of the last peer flush that this engine has applied."""
        self._tier, self._backend = tier, backend
        self._flush_marker = backend.read_flush_marker()

    def poll_flushes(self) -> list[Scope]:
        """Return the scopes of new peer flushes. This costs one `stat` call unless there has been a flush."""
        if (marker := self._backend.read_flush_marker()) != self._flush_marker:
            self._flush_marker = marker
            with (
                self._tier.suppress_storage_errors(),
                self._backend.open_transaction(write=False, timeout=_LOCK_TIMEOUT_SECONDS) as index,
            ):
                return self.accept_flushes(index.changes.list_peer_flushes(self.flush_sequence))
        return []

    def accept_flushes(self, flushes: list[PeerFlush]) -> list[Scope]:
        """Return the scopes of the `flushes` that have not been applied, which the caller must now apply."""
        scopes = [flush.scope for flush in flushes if flush.sequence > self.flush_sequence]
        if scopes:
            self.flush_sequence = flushes[-1].sequence
        return scopes

    def read_changes(self, known_lease_version: int, now: float) -> PeerChanges | None:
        """Return `None` after a storage error. This blocks, so it runs on the reader thread."""
        with self._tier.suppress_storage_errors(), self._backend.open_transaction(write=False) as index:
            version = index.changes.get_peer_lease_version()
            leases = None if version == known_lease_version else index.load_leases(now)
            return PeerChanges(index.changes.list_peer_flushes(self.flush_sequence), version, leases)
        return None
