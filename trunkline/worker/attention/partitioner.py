"""Partitions key ranges into attention work items. An item is one tile of rows and one split of a range's keys."""

from dataclasses import dataclass

import numpy as np

from trunkline.kernels.attention_profile import AttentionProfile

UNBOUNDED_SPAN = 1 << 30
# The candidate wave counts of a launch. Zero means that no tile is split.
_WAVE_COUNTS = np.arange(5)[:, None]


@dataclass(frozen=True)
class KeyRanges:
    """In range `r`, the next `row_counts[r]` of `rows` attend to up to `spans[r]` keys, starting at `first_keys[r]`."""

    offsets: np.ndarray
    """The offset of each range's first block in the step's block table."""
    first_keys: np.ndarray
    spans: np.ndarray
    """`UNBOUNDED_SPAN` for a range that grows with its sequence."""
    row_counts: np.ndarray
    rows: np.ndarray
    is_unquantized: np.ndarray


@dataclass(frozen=True)
class Partition:
    """The part of the attention metadata that does not change as its sequences grow."""

    items: np.ndarray
    launch_groups: np.ndarray
    """The first item and the item count of each tile size, followed by those of the unquantized pool."""
    entry_rows: np.ndarray
    entry_is_unquantized: np.ndarray
    entry_first_keys: np.ndarray
    entry_spans: np.ndarray


def expand_counts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each child's parent index and its rank among its siblings, where parent `i` has `counts[i]` children."""
    parents = np.repeat(np.arange(len(counts)), counts)
    return parents, np.arange(len(parents)) - get_start_offsets(counts)[parents]


def get_start_offsets(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts


@dataclass(frozen=True)
class SplitKVPartitioner:
    profile: AttentionProfile
    block_size: int
    num_queries_per_kv: int
    num_kv_heads: int
    max_entries: int

    @property
    def tile_rows(self) -> np.ndarray:
        return np.array(self.profile.tile_sizes) // self.num_queries_per_kv

    def partition_ranges(
        self, ranges: KeyRanges, key_ends: np.ndarray, window_starts: np.ndarray | None = None
    ) -> Partition:
        """Partition `ranges` into work items.

        Row `i` attends to the main pool's keys before `key_ends[i]`, starting at `window_starts[i]` if that is given.
        """
        tile_rows = self.tile_rows
        max_rows = np.where(ranges.is_unquantized, tile_rows[0], tile_rows[-1])
        range_index, rank = expand_counts(-(-ranges.row_counts // max_rows))
        row_offset = rank * max_rows[range_index]
        first_row = get_start_offsets(ranges.row_counts)[range_index] + row_offset
        row_counts = np.minimum(max_rows[range_index], ranges.row_counts[range_index] - row_offset)
        is_unquantized = ranges.is_unquantized[range_index]
        launch_group = np.where(is_unquantized, len(tile_rows), np.searchsorted(tile_rows, row_counts))
        offsets = ranges.offsets[range_index]
        first_keys = ranges.first_keys[range_index]
        spans = ranges.spans[range_index]
        if window_starts is not None:
            tile_window_starts = np.minimum.reduceat(window_starts[ranges.rows], first_row)
            skipped_blocks = (tile_window_starts - first_keys).clip(min=0) // self.block_size
            skipped_blocks[is_unquantized] = 0
            offsets += skipped_blocks
            first_keys, spans = first_keys + skipped_blocks * self.block_size, spans - skipped_blocks * self.block_size
        key_counts = np.minimum(spans, key_ends[ranges.rows[first_row + row_counts - 1]] - first_keys)
        key_counts = np.where(is_unquantized, self.block_size, np.maximum(key_counts, 1))

        costs = key_counts * (1 + row_counts * self.num_queries_per_kv / self.profile.vectors_per_read)
        block_counts = -(-key_counts // self.block_size)
        split_blocks = -(-block_counts // self._count_splits(launch_group, key_counts, row_counts, costs))
        split_counts = -(-block_counts // split_blocks)
        tile, rank = expand_counts(split_counts)
        # Items are sorted longest first within a launch group, which shortens the tail of the launch.
        order = np.lexsort((-(costs / split_counts)[tile], rank * (launch_group[tile] > 0), launch_group[tile]))
        tile, rank = tile[order], rank[order]
        split_keys = split_blocks[tile] * self.block_size
        spans = np.where(rank == split_counts[tile] - 1, spans[tile] - rank * split_keys, split_keys)

        counts = row_counts[tile]
        item, member = expand_counts(counts)
        offsets = offsets[tile] + rank * split_blocks[tile]
        first_keys = first_keys[tile] + rank * split_keys
        fields = [offsets, np.zeros_like(offsets), get_start_offsets(counts), counts, first_keys // self.block_size]
        group_item_counts = np.bincount(launch_group[tile], minlength=len(tile_rows) + 1)
        return Partition(
            items=np.stack(fields, axis=1),
            launch_groups=np.stack([get_start_offsets(group_item_counts), group_item_counts], axis=1),
            entry_rows=ranges.rows[first_row[tile][item] + member],
            entry_is_unquantized=is_unquantized[tile][item],
            entry_first_keys=first_keys[item],
            entry_spans=spans[item],
        )

    def _count_splits(
        self, launch_group: np.ndarray, key_counts: np.ndarray, row_counts: np.ndarray, costs: np.ndarray
    ) -> np.ndarray:
        """Return each tile's split count, such that every launch has enough similar items to occupy the device."""
        profile, split_counts = self.profile, np.ones_like(key_counts)
        max_splits = np.maximum(1, key_counts // max(profile.min_split_keys, self.block_size))
        for index, task_count in enumerate(profile.task_counts):
            if not (in_group := launch_group == index).any():
                continue
            group_costs, parallel_items = costs[in_group], task_count / self.num_kv_heads
            ideal_splits = group_costs * (parallel_items / group_costs.sum())
            if not profile.runs_in_waves:
                split_counts[in_group] = np.ceil(ideal_splits - 0.25).clip(1, max_splits[in_group])
                continue
            # Rounding down keeps each candidate within its wave count. The shortest estimated duration is selected.
            candidates = np.floor(_WAVE_COUNTS * ideal_splits + 1e-6).clip(1, max_splits[in_group])
            counts = candidates.sum(1)
            waves = np.ceil(counts / parallel_items)
            overhead = profile.item_cost * group_costs.sum() / key_counts[in_group].sum()
            durations = (
                np.maximum((group_costs / candidates).max(1), waves * group_costs.sum() / counts) + waves * overhead
            )
            split_counts[in_group] = candidates[durations.argmin()]
        while split_counts @ row_counts > self.max_entries:
            assert split_counts.max() > 1
            split_counts = (split_counts + 1) // 2
        return split_counts
