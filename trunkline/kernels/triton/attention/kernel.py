"""Paged attention on tensor cores. A fixed number of programs take turns at the tasks: a work item and a KV head.

All query heads of that KV head, for all of the item's rows, form one tile, so each key and value is read once per item,
in its stored format: `2 * keys * head_dim * bits / 8` bytes, plus scales. Sums are fp32, and cache offsets 64-bit.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from trunkline.kernels.kv_cache import LayerCache
from trunkline.kernels.ops import AttentionMetadata, KernelLaunchGroup
from trunkline.kernels.triton.attention.items import count_waves, find_task, load_entries, store_result
from trunkline.kernels.triton.attention.row_major import attend_row_major
from trunkline.kernels.triton.attention.transposed import attend_transposed
from trunkline.kernels.triton.configs import AttentionConfig
from trunkline.kernels.triton.launch import Launch, release_successor, wait_for_predecessor


@triton.jit(do_not_specialize=["num_kv_heads", "num_queries_per_kv", "is_first", "mean_rows"])
def _attention_kernel(
    queries: tl.tensor,
    item_range: tl.tensor,
    items: tl.tensor,
    block_tables: tl.tensor,
    entry_rows: tl.tensor,
    entry_key_counts: tl.tensor,
    entry_key_starts: tl.tensor,
    row_starts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    scale: float,
    num_kv_heads: int,
    num_queries_per_kv: int,
    is_first: int,
    key_codes: tl.tensor,
    value_codes: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    key_means: tl.tensor,
    mean_rows: int,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALWAYS_MASK: tl.constexpr,
    PREFETCH_PAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    head_count, channels = num_kv_heads * num_queries_per_kv, tl.arange(0, HEAD_DIM)
    wave_count = count_waves(item_range, num_kv_heads)
    # A layer's launches are independent. Only the first waits for the queries, and the rest run beside it.
    if is_first:
        wait_for_predecessor(PDL)
    release_successor(PDL)
    for wave in range(wave_count):
        item, kv_head = find_task(items, item_range, wave, num_kv_heads)
        block_table, key_count = block_tables + tl.load(item), tl.load(item + 1)
        entries, rows, heads, valid = load_entries(item, entry_rows, tl.arange(0, TILE), kv_head, num_queries_per_kv)
        key_starts = None if entry_key_starts is None else tl.load(entry_key_starts + entries, mask=valid, other=0)
        key_ends = tl.load(entry_key_counts + entries, mask=valid, other=key_count)
        offsets = (rows * head_count + heads).to(tl.int64)[:, None] * HEAD_DIM + channels[None, :]
        # A launch that does not wait must not find the previous layer's queries in the L1 cache.
        q = tl.load(queries + offsets, mask=valid[:, None], other=0, cache_modifier=".cg")
        means = None if key_means is None else key_means + (kv_head * mean_rows + tl.load(item + 4)) * HEAD_DIM
        if TRANSPOSED:
            accumulator, row_max, row_sum = attend_transposed(
                q, key_codes, key_scales, value_codes, value_scales, means, block_table, key_count, key_starts,
                key_ends, scale, num_kv_heads, kv_head, KEY_BITS, VALUE_BITS, KEYS,
            )  # fmt: skip
        else:
            accumulator, row_max, row_sum = attend_row_major(
                q, key_codes, key_scales, value_codes, value_scales, means, block_table, key_count, key_starts,
                key_ends, scale, num_kv_heads, kv_head, KEY_BITS, VALUE_BITS, KEYS, ALWAYS_MASK, PREFETCH_PAGES,
            )  # fmt: skip
        store_result(
            accumulator, row_max, row_sum, entries, rows, heads, valid, channels, head_count, row_starts, sinks, out,
            partials, partial_lse,
        )  # fmt: skip
    # The merge waits only for the last launch, so that one must not end before the others.
    if tl.program_id(0) == 0:
        wait_for_predecessor(PDL)


def make_attention_launch(
    queries: Tensor,
    cache: LayerCache,
    metadata: AttentionMetadata,
    launch_group: KernelLaunchGroup,
    scale: float,
    sinks: Tensor | None,
    out: Tensor,
    config: AttentionConfig,
    is_first: bool,
) -> Launch:
    pool, key_means = cache.get_pool(launch_group.unquantized), cache.get_block_key_means(launch_group.unquantized)
    keys, values = pool.keys, pool.values
    num_kv_heads, head_dim = keys.codes.shape[1], queries.shape[2]
    grid = (launch_group.task_count,)
    entries = (metadata.entry_rows, metadata.entry_key_counts, metadata.entry_key_starts)
    # Rotated values need the merge kernel's inverse transform, even where a row has one entry.
    direct_output = (metadata.row_starts, sinks, out) if cache.transform is None else (None, None, None)
    arguments: tuple[object, ...] = (
        *(queries, launch_group.item_range, metadata.items, metadata.block_table, *entries),
        *(*direct_output, metadata.partial_outputs, metadata.partial_lse),
        *(scale / math.log(2), num_kv_heads, queries.shape[1] // num_kv_heads, int(is_first)),
    )
    constants = {"HEAD_DIM": head_dim, "TILE": launch_group.tile_size, "KEYS": config.keys}
    if config.loop == "warp_specialized":
        from trunkline.kernels.triton.attention import warp_specialized

        descriptors = [warp_specialized.make_page_descriptor(kv_tensor.codes) for kv_tensor in (keys, values)]
        constants |= {"STAGES": config.stages, "PINGPONG": config.pingpong}
        return Launch(warp_specialized.attention_kernel, grid, (*arguments, *descriptors), constants, config.warps)
    arguments += (keys.codes, values.codes, keys.scales, values.scales, key_means)
    constants |= {
        "KEY_BITS": keys.bits,
        "VALUE_BITS": values.bits,
        "TRANSPOSED": config.loop == "transposed",
        "ALWAYS_MASK": config.always_mask,
        "PREFETCH_PAGES": config.prefetch_pages,
    }
    return Launch(
        _attention_kernel,
        grid,
        (*arguments, 0 if key_means is None else key_means.shape[1]),
        constants,
        config.warps,
        config.stages,
        config.max_registers,
    )
