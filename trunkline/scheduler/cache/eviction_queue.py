"""Selects the next idle block to evict, at a cost that is independent of the number of blocks.

Each category has a queue of idle blocks, oldest first, so only the queue heads are compared. Only a leaf can be
evicted: a head that has children moves to `non_leaves`, and from there to `overdue` when its last child is removed.
"""

import math
from collections import OrderedDict
from collections.abc import Mapping

from trunkline.scheduler.cache.eviction_policies import PriorityPolicy
from trunkline.scheduler.cache.radix_tree import RadixNode

NodeQueue = OrderedDict[RadixNode, None]


class _Partition:
    """The idle blocks of one tenant with a reserved share, or of all other tenants."""

    def __init__(self, category_count: int, reserved_blocks: int) -> None:
        self.reserved_blocks = reserved_blocks
        self.idle_count = 0
        self.idle_slot_count = 0
        self.by_category = [NodeQueue() for _ in range(category_count)]
        self.non_leaves, self.overdue, self.protected = NodeQueue(), NodeQueue(), NodeQueue()


class EvictionQueue:
    def __init__(self, policy: PriorityPolicy, reserved_blocks: Mapping[str, int]) -> None:
        self.policy = policy
        self.logical_clock = 0
        """The number of blocks computed so far."""
        self._shared_partition = _Partition(policy.category_count, 0)
        self._reserved_partitions = {
            tenant: _Partition(policy.category_count, block_count) for tenant, block_count in reserved_blocks.items()
        }
        self._partitions = [self._shared_partition, *self._reserved_partitions.values()]
        self._queue_by_node: dict[RadixNode, NodeQueue] = {}

    def count_reserved_for_others(self, tenant: str) -> int:
        return sum(
            min(partition.idle_count, partition.reserved_blocks)
            for owner, partition in self._reserved_partitions.items()
            if owner != tenant
        )

    def count_evictable_slots(self, tenant: str | None) -> int:
        """Count the unquantized slots that eviction can free for `tenant`. `None` includes all reserved shares."""
        reserved_slots = (
            partition.idle_slot_count
            for owner, partition in self._reserved_partitions.items()
            if tenant in (None, owner)
        )
        return self._shared_partition.idle_slot_count + sum(reserved_slots)

    def add_node(self, node: RadixNode) -> None:
        partition = self._get_partition(node)
        partition.idle_count += 1
        partition.idle_slot_count += node.unquantized_slot is not None
        node.released_at = self.logical_clock
        self._queue_by_node[node] = queue = partition.by_category[node.category]
        queue[node] = None
        self.policy.record_idle(node.category)

    def remove_node(self, node: RadixNode) -> None:
        partition = self._get_partition(node)
        partition.idle_count -= 1
        partition.idle_slot_count -= node.unquantized_slot is not None
        del self._queue_by_node.pop(node)[node]

    def requeue_if_evictable(self, node: RadixNode) -> None:
        """Requeue `node` as overdue if possible. Call this when it loses a child or a pending request."""
        queue, partition = self._queue_by_node.get(node), self._get_partition(node)
        if not node.children and (
            queue is partition.non_leaves or (queue is partition.protected and not node.pending_request_count)
        ):
            self._move_node(node, partition.overdue)

    def select_victim(self, tenant: str) -> RadixNode:
        """Return the next leaf to evict for `tenant`. Another tenant's reserved blocks are the last resort."""
        partitions = [partition for partition in self._partitions if partition.idle_count > partition.reserved_blocks]
        if not partitions:
            tenant_partition = self._reserved_partitions.get(tenant)
            partitions = (
                [tenant_partition]
                if tenant_partition and tenant_partition.idle_count
                else [partition for partition in self._partitions if partition.idle_count]
            )
        while True:
            node, partition = self._find_lowest_priority(partitions)
            if node.children:
                self._move_node(node, partition.non_leaves)
            elif (
                node.pending_request_count
                and self.policy.protects_pending_blocks
                and self._queue_by_node[node] is not partition.protected
            ):
                self._move_node(node, partition.protected)
            else:
                return node

    def check_invariants(self, idle_nodes: set[RadixNode]) -> None:
        assert self._queue_by_node.keys() == idle_nodes and all(
            node in queue for node, queue in self._queue_by_node.items()
        )
        for partition in self._partitions:
            members = [
                node
                for queue in (*partition.by_category, partition.non_leaves, partition.overdue, partition.protected)
                for node in queue
            ]
            assert (partition.idle_count, partition.idle_slot_count) == (
                len(members),
                sum(n.unquantized_slot is not None for n in members),
            )
            assert all(node.children for node in partition.non_leaves)

    def _find_lowest_priority(self, partitions: list[_Partition]) -> tuple[RadixNode, _Partition]:
        lowest_priority, candidate = math.inf, None
        for partition in partitions:
            if partition.overdue:
                return next(iter(partition.overdue)), partition
            for category, queue in enumerate(partition.by_category):
                if queue:
                    head = next(iter(queue))
                    if (
                        priority := self.policy.get_priority(category, self.logical_clock - head.released_at)
                    ) < lowest_priority or (
                        priority == lowest_priority and candidate and head.released_at < candidate[0].released_at
                    ):
                        lowest_priority, candidate = priority, (head, partition)
        return candidate or next(
            (next(iter(partition.protected)), partition) for partition in partitions if partition.protected
        )

    def _get_partition(self, node: RadixNode) -> _Partition:
        return self._reserved_partitions.get(node.namespace.tenant, self._shared_partition)

    def _move_node(self, node: RadixNode, queue: NodeQueue) -> None:
        del self._queue_by_node[node][node]
        self._queue_by_node[node] = queue
        queue[node] = None
