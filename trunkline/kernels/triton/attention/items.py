"""What the attention kernels share: decoding a work item, finding its pages, and storing its result.

A query vector is one query head of one entry. These functions take index tensors from their caller and use only
Triton's builtins, so that the Gluon kernel can compile them with explicit layouts.
"""

import triton
import triton.language as tl

from trunkline.kernels import kv_layout, ops

PAGE_SIZE = tl.constexpr(kv_layout.BLOCK_SIZE)
ITEM_FIELDS = tl.constexpr(ops.ITEM_FIELDS)
# Finite, so that a query that sees no key gets weights of zero instead of NaN.
MIN_SCORE = tl.constexpr(-1e30)


@triton.jit
def count_waves(item_range: tl.tensor, num_kv_heads: int) -> tl.tensor:
    """Return how many tasks this program runs. A task is one item and one KV head."""
    task_count, program_count = tl.load(item_range + 1) * num_kv_heads, tl.num_programs(0)
    full_waves = task_count // program_count
    rank = tl.where(full_waves % 2 == 0, tl.program_id(0), program_count - 1 - tl.program_id(0))
    return full_waves + (rank < task_count % program_count).to(tl.int32)


@triton.jit
def find_task(items: tl.tensor, item_range: tl.tensor, wave: int, num_kv_heads: int) -> tl.tensor:
    """Return this program's item and KV head in `wave`.

    Items are sorted longest first, and every other wave runs backward, which evens out the programs' totals.
    """
    rank = tl.where(wave % 2 == 0, tl.program_id(0), tl.num_programs(0) - 1 - tl.program_id(0))
    task = wave * tl.num_programs(0) + rank
    return items + ITEM_FIELDS * (tl.load(item_range) + task // num_kv_heads), task % num_kv_heads


@triton.jit
def load_entries(
    item: tl.tensor, entry_rows: tl.tensor, vectors: tl.tensor, kv_head: int, num_queries_per_kv: int
) -> tl.tensor:
    """Return the entry, row and query head of each of `vectors`, and whether `item` has that vector."""
    entries = tl.load(item + 2) + vectors // num_queries_per_kv
    valid = vectors // num_queries_per_kv < tl.load(item + 3)
    return (
        entries,
        tl.load(entry_rows + entries, mask=valid, other=0),
        kv_head * num_queries_per_kv + vectors % num_queries_per_kv,
        valid,
    )


@triton.jit
def load_page(block_table: tl.tensor, key: int, key_count: int, num_kv_heads: int, kv_head: int) -> tl.tensor:
    """Return the page that holds `key`, or the item's last page if `key >= key_count`."""
    return tl.load(block_table + tl.maximum(tl.minimum(key, key_count - 1), 0) // PAGE_SIZE) * num_kv_heads + kv_head


@triton.jit
def load_pages(
    block_table: tl.tensor, start: int, key_count: int, num_kv_heads: int, kv_head: int, KEYS: tl.constexpr
) -> tl.tensor:
    """Return the pages of the `KEYS` keys from `start`, as a tuple of scalars."""
    pages: tl.tuple = ()
    for block in tl.static_range(KEYS // PAGE_SIZE):
        pages += (load_page(block_table, start + block * PAGE_SIZE, key_count, num_kv_heads, kv_head),)
    return pages


@triton.jit
def expand_pages(pages: tl.tensor) -> tl.tensor:
    """Return the page of each key, in 64 bits."""
    blocks = tl.arange(0, len(pages) * PAGE_SIZE) // PAGE_SIZE
    expanded = tl.zeros_like(blocks)
    for block in tl.static_range(len(pages)):
        expanded = tl.where(blocks == block, pages[block], expanded)
    return expanded.to(tl.int64)


@triton.jit
def store_result(
    accumulator: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    valid: tl.tensor,
    channels: tl.tensor,
    head_count: int,
    row_starts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
) -> None:
    """Write a row with a single entry straight to `out`, if `out` is given, and any other as an fp32 partial."""
    HEAD_DIM: tl.constexpr = accumulator.shape[1]
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    if out is not None:
        is_final = valid & (tl.load(row_starts + rows + 1) - tl.load(row_starts + rows) == 1)
        valid = valid & ~is_final
        if sinks is not None:
            row_sum += tl.where(is_final, tl.exp2(tl.load(sinks + heads) - row_max), 0.0)
    accumulator *= (1 / row_sum)[:, None]
    if out is not None:
        offsets = (rows * head_count + heads).to(tl.int64)[:, None] * HEAD_DIM + channels[None, :]
        tl.store(out + offsets, accumulator, mask=is_final[:, None])
    targets = entries * head_count + heads
    tl.store(partial_lse + targets, row_max + tl.log2(row_sum), mask=valid)
    tl.store(partials + targets.to(tl.int64)[:, None] * HEAD_DIM + channels[None, :], accumulator, mask=valid[:, None])
