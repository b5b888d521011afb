"""The attention loop for quantized keys and values. Scores are `[keys, query vectors]`.

The codes are the left operand of both products, so they are unpacked in registers and a tile may have only 8 query
vectors. A 16-bit word holds two or four codes. Each of those parts gets a product of its own, so that unpacking takes
one AND for two codes and never moves data between threads.
"""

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

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def _get_unpack_assembly(shift: int, mask: int, sign: int) -> str:
    """Return PTX for `word >> shift & mask ^ sign` on both halves of a register. The compiler would split them."""
    return f"{{ .reg .b32 t; shr.b32 t, $1, {shift}; lop3.b32 $0, t, {mask * 0x10001}, {sign * 0x10001}, 0x6a; }}"


@triton.jit
def _unpack_part(words: tl.tensor, PART: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Return code `PART` of each word, unsigned and in `CODE_UNIT`s. High nibbles stay multiplied by 16."""
    SHIFT: tl.constexpr = PART * BITS // 8 * 8
    MASK: tl.constexpr = (1 << BITS) - 1 << PART * BITS % 8
    SIGN: tl.constexpr = 0x80 if BITS == 8 else 0
    if _IS_INTERPRETED:
        codes = (words >> SHIFT & MASK ^ SIGN).to(tl.uint16).to(tl.float16, bitcast=True)
    else:
        codes = tl.inline_asm_elementwise(_get_unpack_assembly(SHIFT, MASK, SIGN), "=r,r", [words], tl.float16, True, 2)
    return codes


@triton.jit
def _load_words(codes: tl.tensor, pages: tl.tensor, WIDTH: tl.constexpr, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """Load a tile with its keys along `KEY_AXIS`. A separate transpose would keep Triton from pipelining the load."""
    slots = tl.expand_dims(tl.arange(0, pages.shape[0]) % PAGE_SIZE, 1 - KEY_AXIS)
    page_starts = codes.to(tl.pointer_type(tl.uint16)) + tl.expand_dims(pages, 1 - KEY_AXIS) * (PAGE_SIZE * WIDTH)
    return tl.load(page_starts + (slots * WIDTH + tl.expand_dims(tl.arange(0, WIDTH), KEY_AXIS)))


@triton.jit
def _split_channels(q: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return, for each part of a word, the channels of `q[vectors, channels]` that it meets, as `[words, vectors]`."""
    even, odd = tl.split(tl.reshape(q, (q.shape[0], q.shape[1] // 2, 2)))
    if BITS == 8:
        parts: tl.tuple = (tl.trans(even), tl.trans(odd))
    else:
        part_0, part_2 = tl.split(tl.reshape(even, (q.shape[0], q.shape[1] // 4, 2)))
        part_1, part_3 = tl.split(tl.reshape((odd * 0.0625).to(q.dtype), (q.shape[0], q.shape[1] // 4, 2)))
        parts = (tl.trans(part_0), tl.trans(part_1), tl.trans(part_2), tl.trans(part_3))
    return parts


@triton.jit
def _join_channels(parts: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Interleave the parts of the output into `[vectors, channels]`, which undoes `_split_channels`."""
    if BITS == 8:
        joined = tl.interleave(tl.trans(parts[0]), tl.trans(parts[1]))
    else:
        odd = tl.interleave(tl.trans(parts[1]), tl.trans(parts[3])) * 0.0625
        joined = tl.interleave(tl.interleave(tl.trans(parts[0]), tl.trans(parts[2])), odd)
    return joined


@triton.jit
def attend_transposed(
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
) -> tl.tensor:
    """Return what `attend_row_major` does. Every tile is masked: with so few vectors, a branch costs as much."""
    TILE: tl.constexpr = q.shape[0]
    HEAD_DIM: tl.constexpr = q.shape[1]
    KEY_PARTS: tl.constexpr = 16 // KEY_BITS
    VALUE_PARTS: tl.constexpr = 16 // VALUE_BITS
    q = q.to(tl.float16)
    query_parts, query_sums = _split_channels(q, KEY_BITS), tl.sum(q.to(tl.float32), 1)[None, :]
    row_max = tl.full([TILE], MIN_SCORE, tl.float32)
    row_sum = tl.zeros([TILE], tl.float32)
    value_offset = tl.zeros([TILE], tl.float32)
    accumulators: tl.tuple = ()
    for _ in tl.static_range(VALUE_PARTS):
        accumulators += (tl.zeros([HEAD_DIM // VALUE_PARTS, TILE], tl.float32),)
    mean_scores = tl.zeros([MEAN_BLOCKS, TILE], tl.float32)
    mean_blocks, keys = tl.arange(0, MEAN_BLOCKS)[:, None], tl.arange(0, KEYS)
    # Pages and scales are too narrow for Triton's pipeliner, so they are loaded one iteration ahead here. The scales
    # look their pages up separately, because they belong to a later pipeline stage than the codes' copies.
    next_pages = load_pages(block_table, 0, key_count, num_kv_heads, kv_head, KEYS)
    next_key_scales = load_scales(key_scales, expand_pages(next_pages), KEY_BITS)
    next_value_scales = load_scales(value_scales, expand_pages(next_pages), VALUE_BITS)
    for start in range(0, key_count, KEYS):
        first_block = start // PAGE_SIZE % MEAN_BLOCKS
        if first_block == 0:
            means = tl.load(key_means + (start // PAGE_SIZE + mean_blocks) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :])
            mean_scores = tl.dot(means, tl.trans(q))
        pages = expand_pages(next_pages)
        next_pages = load_pages(block_table, start + KEYS, key_count, num_kv_heads, kv_head, KEYS)
        key_scale, key_minimum = decode_scales(next_key_scales, None, KEY_BITS)
        value_scale, value_minimum = decode_scales(next_value_scales, keys < key_count - start, VALUE_BITS)
        scale_pages = expand_pages(load_pages(block_table, start + KEYS, key_count, num_kv_heads, kv_head, KEYS))
        next_key_scales = load_scales(key_scales, scale_pages, KEY_BITS)
        next_value_scales = load_scales(value_scales, scale_pages, VALUE_BITS)

        k = _load_words(key_codes, pages, HEAD_DIM // KEY_PARTS, 0)
        scores = tl.zeros([KEYS, TILE], tl.float32)
        for part in tl.static_range(KEY_PARTS):
            scores = tl.dot(_unpack_part(k, part, KEY_BITS), query_parts[part], scores)
        shifts = tl.zeros([KEYS, TILE], tl.float32)
        for block in tl.static_range(KEYS // PAGE_SIZE):
            shift = tl.sum(tl.where(mean_blocks == first_block + block, mean_scores, 0.0), 0)
            shifts = tl.where(keys[:, None] // PAGE_SIZE == block, shift[None, :], shifts)
        scores = scores * (key_scale * (1 / CODE_UNIT))[:, None] + (query_sums * key_minimum[:, None] + shifts)
        scores = tl.where(keys[:, None] < (key_ends - start)[None, :], scores, float("-inf"))
        if key_starts is not None:
            scores = tl.where(keys[:, None] >= (key_starts - start)[None, :], scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 0) * scale)
        rescale_factor = tl.exp2(row_max - new_max)
        weights = tl.exp2(scores * scale - new_max[None, :])
        row_max, row_sum = new_max, row_sum * rescale_factor + tl.sum(weights, 0)
        value_offset = value_offset * rescale_factor + tl.sum(weights * value_minimum[:, None], 0)
        weights = (weights * (value_scale * WEIGHT_SCALE)[:, None]).to(tl.float16)
        v = _load_words(value_codes, pages, HEAD_DIM // VALUE_PARTS, 1)
        updated: tl.tuple = ()
        for part in tl.static_range(VALUE_PARTS):
            rescaled = accumulators[part] * rescale_factor[None, :]
            updated += (tl.dot(_unpack_part(v, part, VALUE_BITS), weights, rescaled),)
        accumulators = updated

    accumulator = _join_channels(accumulators, VALUE_BITS) * (1 / WEIGHT_SCALE / CODE_UNIT) + value_offset[:, None]
    return accumulator, row_max, row_sum
