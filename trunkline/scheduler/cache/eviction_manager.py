"""Decides how long idle blocks stay in the radix tree, from the eviction policy, their age and pending requests."""

import heapq
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping

from trunkline.protocol.cache_control import LossFacts, MissReason
from trunkline.scheduler.cache.eviction_history import EvictionHistory
from trunkline.scheduler.cache.eviction_policies import create_eviction_policy
from trunkline.scheduler.cache.eviction_queue import EvictionQueue
from trunkline.scheduler.cache.radix_tree import NO_BLOCK, RadixNode
from trunkline.scheduler.sequence import Sequence

TOOL_CALL_RETENTION_SECONDS = 300


class EvictionManager:
    def __init__(
        self,
        total_blocks: int,
        policy: str = "adaptive",
        max_age: float = math.inf,
        reserved_blocks: Mapping[str, int] | None = None,
    ) -> None:
        self.max_age = max_age
        self.now = 0.0
        """The current time. The caller sets it, because the scheduler reads no clock."""
        self.policy = create_eviction_policy(policy, total_blocks)
        self.queue = EvictionQueue(self.policy, reserved_blocks or {})
        self.eviction_counts = Counter[MissReason]()
        self._history = EvictionHistory(total_blocks)
        self._tool_call_deadlines: OrderedDict[RadixNode, float] = OrderedDict()
        self._deadline_heap: list[tuple[float, int, RadixNode]] = []
        self._max_heap_size = 2 * total_blocks
        self._heap_counter = itertools.count()

    def get_deadline(self, sequence: Sequence) -> float:
        return self.now + min(self.max_age, sequence.cache_control.max_age)

    def record_insertion(self, node: RadixNode, sequence: Sequence) -> None:
        self.queue.logical_clock += 1
        node.category = sequence.new_block_category
        if record := self._history.pop_record(node.block_hash):
            self.policy.record_reuse(record.category, self.queue.logical_clock - record.released_at)
            node.hit_count, node.category = record.hit_count, record.category
            self.record_hit(node, sequence)

    def record_hit(self, node: RadixNode, sequence: Sequence) -> None:
        if sequence.counts_as_reuse:
            node.hit_count += 1
            node.category = self.policy.get_reuse_category(node.hit_count)
        if self._tool_call_deadlines and self._tool_call_deadlines.pop(node, None) is not None:
            self.decrement_pending_count(node)

    def mark_active(self, node: RadixNode) -> None:
        self.queue.remove_node(node)
        self.policy.record_reuse(node.category, self.queue.logical_clock - node.released_at)

    def mark_idle(self, node: RadixNode) -> None:
        self.queue.add_node(node)
        self._schedule_expiry(node)

    def record_removal(self, node: RadixNode, miss_reason: MissReason | None) -> None:
        """Record that the idle leaf `node` left the tree. `miss_reason` is `None` if a longer block replaced it."""
        assert node.parent is not None
        self.queue.remove_node(node)
        self.queue.requeue_if_evictable(node.parent)
        self._schedule_expiry(node.parent)
        self._tool_call_deadlines.pop(node, None)
        if miss_reason:
            self.eviction_counts[miss_reason] += 1
            self._history.record_eviction(node, miss_reason)

    def decrement_pending_count(self, node: RadixNode) -> None:
        node.pending_request_count -= 1
        self.queue.requeue_if_evictable(node)

    def retain_for_tool_call(self, node: RadixNode) -> None:
        """Protect the prefix that ends at `node` until its next hit, for at most `TOOL_CALL_RETENTION_SECONDS`."""
        if node.block != NO_BLOCK:
            node.pending_request_count += self._tool_call_deadlines.pop(node, None) is None
            self._tool_call_deadlines[node] = self.now + TOOL_CALL_RETENTION_SECONDS

    def pop_expired_leaves(self) -> Iterator[RadixNode]:
        """End the expired tool call retentions, and yield the expired leaves, which may be active again."""
        while self._tool_call_deadlines and next(iter(self._tool_call_deadlines.values())) <= self.now:
            self.decrement_pending_count(self._tool_call_deadlines.popitem(last=False)[0])
        while self._deadline_heap and self._deadline_heap[0][0] <= self.now:
            node = heapq.heappop(self._deadline_heap)[2]
            if node.block != NO_BLOCK and not node.children and node.expires_at <= self.now:
                yield node

    def find_lost_blocks(self, block_hashes: Iterable[bytes]) -> tuple[int, LossFacts]:
        """Return how many leading `block_hashes` were once cached, and how the first of them was removed."""
        records = list(itertools.takewhile(bool, map(self._history.get_record, block_hashes)))
        if not records or records[0] is None:
            return 0, LossFacts()
        return len(records), LossFacts(records[0].miss_reason, is_past_max_age=records[0].expires_at <= self.now)

    def _schedule_expiry(self, node: RadixNode) -> None:
        if node.expires_at < math.inf and not node.children and node.parent is not None:
            if len(self._deadline_heap) > self._max_heap_size:
                live_entries = {
                    n: (n.expires_at, tiebreaker, n) for _, tiebreaker, n in self._deadline_heap if n.block != NO_BLOCK
                }
                self._deadline_heap = sorted(live_entries.values())
            heapq.heappush(self._deadline_heap, (node.expires_at, next(self._heap_counter), node))
