"""Builds the listings of the cache's contents: the dashboard's view of the radix tree, and the leases."""

import heapq
from collections import deque
from collections.abc import Iterable

from trunkline.kernels.kv_layout import BLOCK_SIZE
from trunkline.protocol.cache_control import Scope
from trunkline.protocol.cache_views import LeaseInfo, PrefixTreeSegment, PrefixTreeView
from trunkline.scheduler.cache.kv_cache_manager import KVCacheManager
from trunkline.scheduler.cache.lease_table import LeaseTable
from trunkline.scheduler.cache.radix_tree import RadixNode

# The traversal delays the next step, so it is bounded regardless of the tree's size.
_MAX_SEGMENTS, _MAX_BLOCKS, _MAX_BRANCHES = 300, 8192, 24


def _select_most_used(nodes: Iterable[RadixNode]) -> list[RadixNode]:
    return heapq.nlargest(_MAX_BRANCHES, nodes, key=lambda node: (node.hit_count, node.released_at))


def build_prefix_tree_view(cache_manager: KVCacheManager, lease_table: LeaseTable, scope: Scope) -> PrefixTreeView:
    """Traverse the prefixes in `scope` breadth first, starting with the most used branches."""

    def get_state(node: RadixNode) -> tuple[int, bool, bool]:
        return node.hit_count, node.block_hash in lease_table, cache_manager.pool.ref_counts[node.block] > 0

    queue: deque[tuple[int | None, RadixNode]] = deque(
        (None, node) for node in _select_most_used(cache_manager.tree.list_first_nodes(scope))
    )
    segments: list[PrefixTreeSegment] = []
    block_count = 0
    while queue and len(segments) < _MAX_SEGMENTS and block_count < _MAX_BLOCKS:
        parent_index, node = queue.popleft()
        state, token_count, block_count = get_state(node), node.token_count, block_count + 1
        while len(node.children) == 1 and get_state(child := next(iter(node.children.values()))) == state:
            node, token_count, block_count = child, token_count + child.token_count, block_count + 1
        queue += ((len(segments), child) for child in _select_most_used(node.children.values()))
        hit_count, is_leased, is_active = state
        segments.append(
            PrefixTreeSegment(
                parent_index=parent_index,
                token_count=token_count,
                hit_count=hit_count,
                is_leased=is_leased,
                is_active=is_active,
            )
        )
    return PrefixTreeView(
        segments=segments,
        included_blocks=block_count,
        total_blocks=scope.sum_amounts(cache_manager.block_counts_by_owner),
    )


def build_lease_listing(lease_table: LeaseTable, scope: Scope) -> list[LeaseInfo]:
    """Describe each active lease in `scope`."""
    return [
        LeaseInfo(
            lease_id=lease.id,
            tenant=lease.namespace.tenant,
            token_count=lease.block_count * BLOCK_SIZE,
            ttl_seconds=lease.ttl_seconds,
            expires_at=lease.expires_at,
            renews_on_hit=not lease.holder,
        )
        for lease in lease_table.list_leases(scope)
    ]
