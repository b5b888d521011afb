"""Paged attention. A task computes one work item, for either one or all of its KV heads.

Keys are processed in segments of `SEGMENT_KEYS`, which stay in the CPU caches while every query tile reads them. Each
key and value is therefore read from memory once per item, in its stored format. A page is one KV head of one block.
"""

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.cpu import softmax
from trunkline.kernels.cpu.encodings import Encoding
from trunkline.kernels.cpu.program import Argument, Instruction, make_instruction
from trunkline.kernels.cpu.rows import LOG2_E, store_partial
from trunkline.kernels.cpu.simd import (
    as_pointer,
    call_native,
    float_from_bits,
    keep_first_lanes,
    load_f16,
    load_f32,
    prefetch,
    read_words,
    reduce_sum,
    round_to_bf16,
    splat,
    store_f32,
)
from trunkline.kernels.cpu.softmax import KEY_SCALES, SEGMENT_KEYS, STATE_BYTES, VALUE_SCALES
from trunkline.kernels.cpu.target import LANES, PANEL_WIDTH, TILE_ROWS, inline_jit
from trunkline.kernels.cpu.tiles import TileKind, get_tile_address
from trunkline.kernels.cpu.write_kv import KV_TENSOR_WORDS, get_kv_tensor_words
from trunkline.kernels.kv_cache import LayerCache
from trunkline.kernels.kv_layout import BLOCK_SIZE
from trunkline.kernels.ops import ITEM_FIELDS, AttentionMetadata, KernelLaunchGroup

MAX_QUERY_VECTORS = 192
_ITEMS_PER_THREAD = 8
# The stride is not a power of two, so that a tile's score rows do not all map to the same cache sets.
_SCORE_ROW_BYTES = 4 * SEGMENT_KEYS + 64
_ENCODINGS = {
    torch.float32: Encoding.F32,
    torch.float16: Encoding.F16,
    torch.bfloat16: Encoding.BF16,
    torch.int8: Encoding.INT8,
}


@inline_jit
def _get_page(page_lookup: tuple[int, int, int], key: int) -> int:
    block_table, num_kv_heads, head = page_lookup
    return as_pointer(block_table, np.int32)[key // BLOCK_SIZE] * num_kv_heads + head


@inline_jit
def _get_next_page(page_lookup: tuple[int, int, int], key: int, key_count: int) -> int:
    """Return the page at the same offset in the next segment or, past `key_count`, in the next head's first segment."""
    return (
        _get_page(page_lookup, key + SEGMENT_KEYS)
        if key + SEGMENT_KEYS < key_count
        else _get_page(page_lookup, key % SEGMENT_KEYS) + 1
    )


@inline_jit
def _load_scales(kv_tensor: int, page_lookup: tuple[int, int, int], start: int, key_count: int, out: int) -> None:
    """Write a segment's scales to `out` as fp32 `[scale, low][SEGMENT_KEYS]`, with zeros past `key_count`."""
    _, scales, bits = read_words(kv_tensor, KV_TENSOR_WORDS)
    scales_per_token = 8 // bits
    for key in range(start, min(key_count, start + SEGMENT_KEYS) if scales_per_token else 0, LANES):
        page, next_page = _get_page(page_lookup, key), _get_next_page(page_lookup, key, key_count)
        for scale_index in range(scales_per_token):
            x = load_f16(scales + 2 * ((page * scales_per_token + scale_index) * BLOCK_SIZE + key % BLOCK_SIZE))
            store_f32(out + 4 * (scale_index * SEGMENT_KEYS + key - start), keep_first_lanes(x, key_count - key, 0.0))
            prefetch(scales + 2 * (next_page * scales_per_token + scale_index) * BLOCK_SIZE)


@inline_jit
def _load_query(source: int, head_dim: int, scale: float, in_bf16: int, out: int) -> float:
    """Write the scaled query to `out`. Return the sum of its channels, after rounding to bf16 if `in_bf16`."""
    accumulator, item_size = splat(0.0), 2 if in_bf16 else 4
    for channel in range(0, head_dim, LANES):
        x = load_f32(source + 4 * channel) * scale
        accumulator += round_to_bf16(x) if in_bf16 else x
        store_partial(out + item_size * channel, item_size, x, LANES, 0)
    return reduce_sum(accumulator)


@inline_jit
def _attend_head(arguments: int, item_address: int, head: int, scratch: int) -> None:
    (key_codes, _, key_bits, value_codes, _, value_bits, key_tile, value_tile, in_bf16, queries, block_table,
     entry_rows, entry_key_counts, partial_outputs, partial_lse, scale, num_queries_per_kv, num_kv_heads, head_dim,
     entry_key_starts, key_means, key_mean_tile, key_mean_stride) = read_words(arguments, 23)  # fmt: skip
    item = as_pointer(item_address, np.int32)
    page_lookup = (block_table + 4 * item[0], num_kv_heads, head)
    key_count, first_entry, vector_count = item[1], item[2], item[3] * num_queries_per_kv
    row_bytes = 4 * head_dim
    scores = scratch
    scales = scores + _SCORE_ROW_BYTES * TILE_ROWS
    value_pages = scales + 4 * SEGMENT_KEYS * 4
    states = value_pages + 16 * SEGMENT_KEYS // BLOCK_SIZE
    mean_scores = states + STATE_BYTES * vector_count
    accumulator = mean_scores + 4 * PANEL_WIDTH * vector_count
    q = accumulator + row_bytes * vector_count
    q_stride = row_bytes // 2 if in_bf16 else row_bytes
    # The block mean dominates a key's magnitude, so its dot product uses the unrounded query.
    q_f32 = q + q_stride * vector_count if in_bf16 else q

    for index in range(vector_count):
        entry = first_entry + index // num_queries_per_kv
        kv_index = as_pointer(entry_rows, np.int32)[entry] * num_kv_heads + head
        source = kv_index * num_queries_per_kv + index % num_queries_per_kv
        query_sum = _load_query(
            queries + row_bytes * source, head_dim, float_from_bits(scale), in_bf16, q + index * q_stride
        )
        if key_means and in_bf16:
            _load_query(queries + row_bytes * source, head_dim, float_from_bits(scale), 0, q_f32 + index * row_bytes)
        key_start = as_pointer(entry_key_starts, np.int32)[entry] if entry_key_starts else 0
        softmax.initialize_state(
            states + STATE_BYTES * index, query_sum, key_start, as_pointer(entry_key_counts, np.int32)[entry]
        )
    for cursor in range(accumulator, q, 4 * LANES):
        store_f32(cursor, 0.0)

    key_page_bytes, value_page_bytes = BLOCK_SIZE * head_dim * key_bits // 8, BLOCK_SIZE * head_dim * value_bits // 8
    key_item_size, value_stride = max(1, key_bits // 8), head_dim * value_bits // 8
    key_stride = BLOCK_SIZE * key_item_size
    value_prefetch_stride = PANEL_WIDTH * value_stride * key_stride // key_page_bytes
    key_prefetch_stride = PANEL_WIDTH * key_bits // 8
    tile_count = (vector_count + TILE_ROWS - 1) // TILE_ROWS
    for start in range(0, key_count, SEGMENT_KEYS):
        segment_end = min(key_count, start + SEGMENT_KEYS)
        _load_scales(arguments, page_lookup, start, key_count, scales + KEY_SCALES)
        _load_scales(arguments + 8 * KV_TENSOR_WORDS, page_lookup, start, key_count, scales + VALUE_SCALES)

        for tile in range(tile_count):
            first, last = vector_count * tile // tile_count, vector_count * (tile + 1) // tile_count
            end = start
            for index in range(first, last):
                end = max(end, min(segment_end, softmax.get_key_limit(states + STATE_BYTES * index)))
            if end == start:
                continue
            mean_column = start // BLOCK_SIZE % PANEL_WIDTH
            if key_means and not mean_column:
                b = key_means + head * head_dim * key_mean_stride + 2 * (item[4] + start // BLOCK_SIZE)
                a, c = q_f32 + first * row_bytes, mean_scores + 4 * PANEL_WIDTH * first
                call_native(key_mean_tile, (last - first, a, row_bytes, b, key_mean_stride, head_dim,
                                            c, 4 * PANEL_WIDTH, b, 0, 0))  # fmt: skip
            for key in range(start, end, PANEL_WIDTH):
                page, block, column = _get_page(page_lookup, key), (key - start) // BLOCK_SIZE, key % BLOCK_SIZE
                # Each tile prefetches part of the next segment: its values here, and its keys during the value product.
                next_page = _get_next_page(page_lookup, key, key_count) if block % tile_count == tile else page
                addresses = as_pointer(value_pages + 16 * block, np.int64)
                addresses[0] = value_codes + page * value_page_bytes
                addresses[1] = key_codes + next_page * key_page_bytes
                prefetch_address = addresses[0] if tile_count == 1 else value_codes + next_page * value_page_bytes
                prefetch_address += column * value_stride
                b, c = key_codes + page * key_page_bytes + column * key_item_size, scores + 4 * (key - start)
                a = q + first * q_stride
                call_native(key_tile, (last - first, a, q_stride, b, key_stride, head_dim, c, _SCORE_ROW_BYTES,
                                       prefetch_address, value_prefetch_stride, 0))  # fmt: skip
            # Two separate passes let the CPU overlap the long dependency chains of different rows.
            for index in range(first, last):
                state, row = states + STATE_BYTES * index, scores + _SCORE_ROW_BYTES * (index - first)
                visible_count = min(end, softmax.get_key_limit(state)) - start
                row_mean_scores = mean_scores + 4 * (PANEL_WIDTH * index + mean_column)
                rescale_factor = softmax.update_row_max(
                    state, row, start, end - start, visible_count, key_bits, scales, row_mean_scores
                )
                for cursor in range(accumulator + index * row_bytes, accumulator + (index + 1) * row_bytes, 4 * LANES):
                    store_f32(cursor, load_f32(cursor) * rescale_factor)
            for index in range(first, last):
                state, row = states + STATE_BYTES * index, scores + _SCORE_ROW_BYTES * (index - first)
                softmax.compute_weights(state, row, end - start, value_bits, scales, in_bf16)
            for column in range(0, head_dim, PANEL_WIDTH):
                b, c = column * value_bits // 8, accumulator + first * row_bytes + 4 * column
                prefetch_address = column * BLOCK_SIZE * key_bits // 8
                call_native(value_tile, (last - first, scores, _SCORE_ROW_BYTES, b, value_stride, end - start, c,
                                         row_bytes, prefetch_address, key_prefetch_stride, value_pages))  # fmt: skip

    for index in range(vector_count):
        kv_index = (first_entry + index // num_queries_per_kv) * num_kv_heads + head
        target = kv_index * num_queries_per_kv + index % num_queries_per_kv
        lse = softmax.write_output(
            states + STATE_BYTES * index,
            accumulator + index * row_bytes,
            head_dim,
            partial_outputs + target * row_bytes,
        )
        as_pointer(partial_lse, np.float32)[target] = lse


def _attention_kernel(arguments: int, task: int, scratch: int) -> None:
    item_range, items, tasks_per_item, heads_per_task = read_words(arguments, 4)
    item = as_pointer(item_range, np.int32)[0] + task // tasks_per_item
    first_head = task % tasks_per_item * heads_per_task
    for head in range(first_head, first_head + heads_per_task):
        _attend_head(arguments + 8 * 4, items + 4 * ITEM_FIELDS * item, head, scratch)


def make_attention_instruction(
    queries: Tensor,
    cache: LayerCache,
    metadata: AttentionMetadata,
    launch_group: KernelLaunchGroup,
    scale: float,
    thread_count: int,
) -> Instruction:
    assert launch_group.tile_size <= MAX_QUERY_VECTORS
    pool = cache.get_pool(launch_group.unquantized)
    keys, values = pool.keys, pool.values
    num_kv_heads = keys.codes.shape[1]
    in_bf16, key_means = cache.float_dtype == torch.bfloat16, cache.get_block_key_means(launch_group.unquantized)
    key_mean_words: tuple[Argument, ...] = ()
    if key_means is not None:
        key_mean_words = (key_means, get_tile_address(TileKind(Encoding.F16, in_bf16=False)), 2 * key_means.stride(2))
    # Given enough items per thread, one task runs all of an item's heads, so that it can prefetch the next head.
    tasks_per_item = 1 if launch_group.expected_item_count >= _ITEMS_PER_THREAD * thread_count else num_kv_heads
    return make_instruction(
        _attention_kernel, tasks_per_item,
        launch_group.item_range, metadata.items, tasks_per_item, num_kv_heads // tasks_per_item,
        *get_kv_tensor_words(keys), *get_kv_tensor_words(values),
        get_tile_address(TileKind(_ENCODINGS.get(keys.codes.dtype, Encoding.NIBBLE_DEPTHS), in_bf16)),
        get_tile_address(TileKind(_ENCODINGS.get(values.codes.dtype, Encoding.NIBBLE_COLUMNS), in_bf16, paged=True)),
        in_bf16, queries, metadata.block_table, metadata.entry_rows, metadata.entry_key_counts,
        metadata.partial_outputs, metadata.partial_lse, scale * LOG2_E, queries.shape[1] // num_kv_heads,
        num_kv_heads, queries.shape[2], metadata.entry_key_starts, *key_mean_words,
        task_multiplier=launch_group.item_range[1:],
    )  # fmt: skip
