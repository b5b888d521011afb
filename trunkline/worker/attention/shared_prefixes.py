"""Finds the prefixes whose blocks several chunks of a step should read once, in shared work items.

A block ID determines all preceding blocks, so the chunks' block tables form the active part of the radix tree. Two
chunks share exactly the leading blocks on which their block tables agree.
"""

from array import array
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple


class SharedPrefix(NamedTuple):
    members: list[int]
    first_block: int
    end_block: int


@dataclass(frozen=True)
class SharingCosts:
    """The cost model of prefix sharing. The unit of cost is the time to read one block."""

    tile_rows: int
    item_cost: float
    entry_cost: float
    min_saving: float


def _find_common_prefix_end(block_tables: list[array], ends: list[int], members: list[int], start: int) -> int:
    first, end = block_tables[members[0]], min(ends[member] for member in members)
    for member in members:
        block_table = block_tables[member]
        if block_table[end - 1] != first[end - 1]:
            end = bisect_left(range(end), True, lo=start, key=lambda index, t=block_table: t[index] != first[index])  # type: ignore[misc]
    return end


def _group_by_block(block_tables: list[array], ends: list[int], members: list[int], depth: int) -> list[list[int]]:
    by_block: dict[int, list[int]] = {}
    for member in members:
        by_block.setdefault(block_tables[member][depth] if depth < ends[member] else ~member, []).append(member)
    return list(by_block.values())


def find_shared_prefixes(
    block_tables: list[array],
    ends: list[int],
    row_counts: list[int],
    first_block: int,
    max_entries: int,
    costs: SharingCosts,
) -> list[SharedPrefix]:
    """Select shared prefixes among blocks `first_block` to `ends[i]` of each chunk `i`. Parents precede children.

    If reading a node's blocks once saves less than merging the extra partial results costs, each child subtree reads
    them in its own work item.
    """

    def count_tiles(members: list[int]) -> int:
        return 1 if len(members) == 1 else -(-sum(row_counts[member] for member in members) // costs.tile_rows)

    # A chunk that fills a whole tile gains nothing from sharing: its key reads are already minimal.
    candidates = [member for member, count in enumerate(row_counts) if count < costs.tile_rows]
    stack = [
        (branch, first_block, first_block) for branch in _group_by_block(block_tables, ends, candidates, first_block)
    ]
    prefixes, saving = [], 0.0
    while stack:
        members, start, depth = stack.pop()
        if len(members) == 1:
            continue
        end = _find_common_prefix_end(block_tables, ends, members, depth)
        branches = _group_by_block(block_tables, ends, members, end)
        entry_count, shared_tile_count = sum(row_counts[member] for member in members), count_tiles(members)
        overhead = shared_tile_count * costs.item_cost + entry_count * costs.entry_cost
        if (
            entry_count <= max_entries
            and (sum(map(count_tiles, branches)) - shared_tile_count) * (end - start) > overhead
        ):
            prefixes.append(SharedPrefix(members, start, end))
            saving += (len(members) - shared_tile_count) * (end - start) - overhead
            max_entries -= entry_count
            start = end
        stack += [(branch, start, end) for branch in branches if len(branch) > 1]
    return prefixes if saving > costs.min_saving else []


def restrict_to_windows(prefixes: list[SharedPrefix], first_blocks: list[int]) -> list[SharedPrefix]:
    """Remove the members whose sliding window starts after a prefix's end.

    Members are sorted by window start, because the first member's block table must hold all blocks that are read.
    """
    members_in_window = (
        [member for member in prefix.members if first_blocks[member] < prefix.end_block] for prefix in prefixes
    )
    sorted_members = (sorted(members, key=first_blocks.__getitem__) for members in members_in_window)
    return [
        prefix._replace(members=members) for prefix, members in zip(prefixes, sorted_members, strict=True) if members
    ]
