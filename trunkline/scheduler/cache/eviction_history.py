"""A bounded history of the blocks removed from the radix tree: their usage and removal reason, by block hash."""

from typing import NamedTuple

from trunkline.protocol.cache_control import MissReason
from trunkline.scheduler.cache.radix_tree import RadixNode

_POOLS_PER_GENERATION = 6
_MIN_GENERATION_SIZE, _MAX_GENERATION_SIZE = 1 << 14, 1 << 18


class EvictionRecord(NamedTuple):
    hit_count: int
    category: int
    released_at: int
    expires_at: float
    miss_reason: MissReason


class EvictionHistory:
    def __init__(self, pool_blocks: int) -> None:
        self._generation_size = min(
            _MAX_GENERATION_SIZE, max(_MIN_GENERATION_SIZE, _POOLS_PER_GENERATION * pool_blocks)
        )
        self._young_generation: dict[bytes, EvictionRecord] = {}
        self._old_generation: dict[bytes, EvictionRecord] = {}
        self._last_record: EvictionRecord | None = None

    def record_eviction(self, node: RadixNode, miss_reason: MissReason) -> None:
        if len(self._young_generation) >= self._generation_size:
            self._young_generation, self._old_generation = {}, self._young_generation
        fields = (node.hit_count, node.category, node.released_at, node.expires_at, miss_reason)
        # The blocks of one prompt are evicted consecutively, so they can share a record.
        if self._last_record is None or fields != self._last_record:
            self._last_record = EvictionRecord(*fields)
        self._young_generation[node.block_hash] = self._last_record

    def get_record(self, block_hash: bytes) -> EvictionRecord | None:
        return self._young_generation.get(block_hash) or self._old_generation.get(block_hash)

    def pop_record(self, block_hash: bytes) -> EvictionRecord | None:
        old_record = self._old_generation.pop(block_hash, None)
        return self._young_generation.pop(block_hash, old_record)
