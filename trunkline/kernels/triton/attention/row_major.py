"""The attention loop for every KV format. Scores are `[query vectors, keys]`."""

import triton
import triton.language as tl

from trunkline.kernels.triton.attention.items import MIN_SCORE, PAGE_SIZE, expand_pages, load_pages
from trunkline.kernels.triton.attention.quantized import (
    CODE_UNIT,
    MEAN_BLOCKS,
    WEIGHT_SCALE,
    decode_scales,
    load_scales,
)


@triton.jit
def _transpose_groups(x: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Transpose each group of `ROWS * COLUMNS` channels, which is how `_load_codes` reorders them."""
    groups = tl.reshape(x, (x.shape[0], x.shape[1] // (ROWS * COLUMNS), ROWS, COLUMNS))
    return tl.reshape(tl.permute(groups, (0, 1, 3, 2)), (x.shape[0], x.shape[1]))


@triton.jit
def _load_codes(
    codes: tl.tensor, pages: tl.tensor, present: tl.tensor, HEAD_DIM: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Return `[keys, HEAD_DIM]` floats. Quantized codes come unsigned, in `CODE_UNIT`s, with channels reordered."""
    KEYS: tl.constexpr = pages.shape[0]
    WIDTH: tl.constexpr = HEAD_DIM * BITS // 32 if BITS <= 8 else HEAD_DIM
    page_offsets = (tl.arange(0, KEYS) % PAGE_SIZE * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
    if BITS <= 8:
        words = tl.load(codes.to(tl.pointer_type(tl.uint32)) + pages[:, None] * (PAGE_SIZE * WIDTH) + page_offsets)
        if BITS == 8:
            pairs = tl.join(words & 0xFF00FF, words >> 8 & 0xFF00FF) ^ 0x800080
        else:
            pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12)) & 0xF000F
        halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
        x = tl.reshape(halves, (KEYS, HEAD_DIM)).to(tl.float16, bitcast=True)
    elif present is None:
        x = tl.load(codes + pages[:, None] * (PAGE_SIZE * WIDTH) + page_offsets)
    else:
        x = tl.load(codes + pages[:, None] * (PAGE_SIZE * WIDTH) + page_offsets, mask=present[:, None], other=0)
    return x


@triton.jit
def _expand_mean_scores(mean_scores: tl.tensor, first_block: int, KEYS: tl.constexpr) -> tl.tensor:
    """Turn one column for each block into one for each of the `KEYS` keys that start at `first_block`."""
    expanded = tl.zeros([mean_scores.shape[0], KEYS], tl.float32)
    for block in tl.static_range(KEYS // PAGE_SIZE):
        column = tl.sum(tl.where(tl.arange(0, MEAN_BLOCKS)[None, :] == first_block + block, mean_scores, 0.0), 1)
        expanded = tl.where(tl.arange(0, KEYS)[None, :] // PAGE_SIZE == block, column[:, None], expanded)
    return expanded


@triton.jit
def attend_row_major(
    q: tl.tensor,
    key_codes: tl.tensor,
    key_scales: tl.tensor,
    value_codes: tl.tensor,
    value_scales: tl.tensor,
    key_means: tl.tensor,
    block_table: tl.tensor,
    key_count: int,
    key_starts: tl.tensor,
    key_ends: tl.tensor,
    scale: float,
    num_kv_heads: int,
    kv_head: int,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    KEYS: tl.constexpr,
    ALWAYS_MASK: tl.constexpr,
    PREFETCH_PAGES: tl.constexpr,
) -> tl.tensor:
    """Return the unnormalized output, row maximum and row sum. Vector `i` sees keys `key_starts[i]:key_ends[i]`."""
    TILE: tl.constexpr = q.shape[0]
    HEAD_DIM: tl.constexpr = q.shape[1]
    q = q.to(tl.float16 if KEY_BITS <= 8 else key_codes.dtype.element_ty)
    if KEY_BITS <= 8:
        q = _transpose_groups(q, 2, 16 // KEY_BITS)
        query_sums = tl.sum(q.to(tl.float32), 1)[:, None]
    unmasked_start, unmasked_end = 0 if key_starts is None else tl.max(key_starts), tl.min(key_ends)
    row_max = tl.full([TILE], MIN_SCORE, tl.float32)
    row_sum = tl.zeros([TILE], tl.float32)
    value_offset = tl.zeros([TILE], tl.float32)
    accumulator = tl.zeros([TILE, HEAD_DIM], tl.float32)
    SEGMENT: tl.constexpr = MEAN_BLOCKS * PAGE_SIZE if KEY_BITS <= 8 else 1 << 30
    for segment_start in range(0, key_count if KEY_BITS <= 8 else 1, SEGMENT):
        if KEY_BITS <= 8:
            blocks = segment_start // PAGE_SIZE + tl.arange(0, MEAN_BLOCKS)
            means = tl.load(key_means + blocks[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :])
            mean_scores = tl.dot(q, tl.trans(_transpose_groups(means, 2, 16 // KEY_BITS)))
        # Triton's pipeliner would spend stages on the block table. Loading it one iteration ahead frees them.
        if PREFETCH_PAGES:
            next_pages = load_pages(block_table, segment_start, key_count, num_kv_heads, kv_head, KEYS)
        for start in range(segment_start, tl.minimum(key_count, segment_start + SEGMENT), KEYS):
            keys = tl.arange(0, KEYS)
            present = keys < key_count - start
            if PREFETCH_PAGES:
                pages = expand_pages(next_pages)
                next_pages = load_pages(block_table, start + KEYS, key_count, num_kv_heads, kv_head, KEYS)
            else:
                pages = expand_pages(load_pages(block_table, start, key_count, num_kv_heads, kv_head, KEYS))

            # An absent key may be NaN, which the mask below replaces.
            k = _load_codes(key_codes, pages, None, HEAD_DIM, KEY_BITS)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if KEY_BITS <= 8:
                key_scale, key_minimum = decode_scales(load_scales(key_scales, pages, KEY_BITS), None, KEY_BITS)
                scores = scores * (key_scale * (1 / CODE_UNIT))[None, :] + query_sums * key_minimum[None, :]
                scores += _expand_mean_scores(mean_scores, (start - segment_start) // PAGE_SIZE, KEYS)
            if ALWAYS_MASK or start + KEYS > unmasked_end or start < unmasked_start:
                scores = tl.where(keys[None, :] < (key_ends - start)[:, None], scores, float("-inf"))
                if key_starts is not None:
                    scores = tl.where(keys[None, :] >= (key_starts - start)[:, None], scores, float("-inf"))

            new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
            rescale_factor = tl.exp2(row_max - new_max)
            weights = tl.exp2(scores * scale - new_max[:, None])
            row_max, row_sum = new_max, row_sum * rescale_factor + tl.sum(weights, 1)
            if VALUE_BITS <= 8:
                stored = load_scales(value_scales, pages, VALUE_BITS)
                value_scale, value_minimum = decode_scales(stored, present, VALUE_BITS)
                value_offset = value_offset * rescale_factor + tl.sum(weights * value_minimum[None, :], 1)
                weights *= (value_scale * WEIGHT_SCALE)[None, :]
            v = _load_codes(value_codes, pages, present, HEAD_DIM, VALUE_BITS)
            accumulator = tl.dot(weights.to(v.dtype), v, accumulator * rescale_factor[:, None], input_precision="ieee")

    if VALUE_BITS <= 8:
        accumulator = accumulator * (1 / WEIGHT_SCALE / CODE_UNIT) + value_offset[:, None]
        accumulator = _transpose_groups(accumulator, 16 // VALUE_BITS, 2)
    return accumulator, row_max, row_sum
