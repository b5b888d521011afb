"""The online softmax of one query vector, updated one segment of keys at a time."""

import numpy as np

from trunkline.kernels.cpu.simd import (
    approximate_exp2,
    as_pointer,
    exp2,
    fma,
    keep_first_lanes,
    load_f32,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store_bf16,
    store_f32,
)
from trunkline.kernels.cpu.target import LANES, inline_jit
from trunkline.kernels.kv_layout import BLOCK_SIZE

SEGMENT_KEYS = 8 * BLOCK_SIZE
# The value is finite, so that subtracting it from a masked score yields -inf rather than NaN.
MIN_SCORE = -1e30
# A state holds a vector of partial row sums, a vector of weighted value offsets, and four scalars.
STATE_BYTES = 3 * 64
_ROW_SUM, _OFFSETS, _SCALARS = 0, 64, 128
_ROW_MAX, _QUERY_SUM, _KEY_START, _KEY_LIMIT = range(4)
# A segment's scales are fp32 `[4, SEGMENT_KEYS]`: key scales, key lows, value scales and value lows.
KEY_SCALES, VALUE_SCALES, _LOWS = 0, 8 * SEGMENT_KEYS, 4 * SEGMENT_KEYS


@inline_jit
def initialize_state(state: int, query_sum: float, key_start: int, key_count: int) -> None:
    store_f32(state + _ROW_SUM, 0.0)
    store_f32(state + _OFFSETS, 0.0)
    as_pointer(state + _SCALARS, np.float32)[_ROW_MAX] = MIN_SCORE
    as_pointer(state + _SCALARS, np.float32)[_QUERY_SUM] = query_sum
    as_pointer(state + _SCALARS, np.int32)[_KEY_START] = key_start
    as_pointer(state + _SCALARS, np.int32)[_KEY_LIMIT] = key_count


@inline_jit
def get_key_limit(state: int) -> int:
    return as_pointer(state + _SCALARS, np.int32)[_KEY_LIMIT]


@inline_jit
def update_row_max(
    state: int,
    scores: int,
    start: int,
    key_count: int,
    visible_count: int,
    key_bits: int,
    scales: int,
    mean_scores: int,
) -> float:
    """Dequantize and mask `scores` in place, and update the row maximum. Return the accumulator's rescale factor.

    For quantized keys, `mean_scores` holds the query's dot product with each block's key mean.
    """
    scalars = as_pointer(state + _SCALARS, np.float32)
    lane_max, query_sum = splat(scalars[_ROW_MAX]), scalars[_QUERY_SUM]
    unmasked_end = max(0, visible_count) // LANES * LANES
    skipped_count = as_pointer(state + _SCALARS, np.int32)[_KEY_START] - start
    scores_are_final = key_bits > 8 and skipped_count <= 0
    if scores_are_final:
        for byte_offset in range(0, 4 * unmasked_end, 4 * LANES):
            lane_max = maximum(load_f32(scores + byte_offset), lane_max)
    for key in range(unmasked_end if scores_are_final else 0, key_count, LANES):
        x = load_f32(scores + 4 * key)
        if key_bits <= 8:
            x = fma(x, load_f32(scales + KEY_SCALES + 4 * key), as_pointer(mean_scores, np.float32)[key // BLOCK_SIZE])
        if key_bits == 4:
            x = fma(load_f32(scales + KEY_SCALES + _LOWS + 4 * key), query_sum, x)
        if key >= unmasked_end:
            x = keep_first_lanes(x, visible_count - key, -np.inf)
        if key < skipped_count:
            x = keep_first_lanes(-np.inf, skipped_count - key, x)
        store_f32(scores + 4 * key, x)
        lane_max = maximum(x, lane_max)
    row_max = reduce_max(lane_max)
    rescale_factor = exp2(splat(scalars[_ROW_MAX] - row_max))
    scalars[_ROW_MAX] = row_max
    store_f32(state + _ROW_SUM, load_f32(state + _ROW_SUM) * rescale_factor)
    store_f32(state + _OFFSETS, load_f32(state + _OFFSETS) * rescale_factor)
    return rescale_factor


@inline_jit
def compute_weights(state: int, scores: int, key_count: int, value_bits: int, scales: int, in_bf16: int) -> None:
    """Replace `scores` with the multipliers of the value codes: the softmax numerators times any value scales."""
    row_max = splat(as_pointer(state + _SCALARS, np.float32)[_ROW_MAX])
    row_sum, offsets = load_f32(state + _ROW_SUM), load_f32(state + _OFFSETS)
    for key in range(0, key_count, LANES):
        x = load_f32(scores + 4 * key) - row_max
        weight = approximate_exp2(x) if in_bf16 else exp2(x)
        row_sum += weight
        if value_bits <= 8:
            if value_bits == 4:
                offsets = fma(weight, load_f32(scales + VALUE_SCALES + _LOWS + 4 * key), offsets)
            weight *= load_f32(scales + VALUE_SCALES + 4 * key)
        if in_bf16:
            store_bf16(scores + 2 * key, weight)
        else:
            store_f32(scores + 4 * key, weight)
    store_f32(state + _ROW_SUM, row_sum)
    store_f32(state + _OFFSETS, offsets)


@inline_jit
def write_output(state: int, accumulator: int, head_dim: int, out: int) -> float:
    """Write the weighted mean of the values to `out`, and return the base-2 log-sum-exp of the scores."""
    row_sum, offset = reduce_sum(load_f32(state + _ROW_SUM)), reduce_sum(load_f32(state + _OFFSETS))
    inverse = 0.0 if row_sum == 0 else 1 / row_sum
    for byte_offset in range(0, 4 * head_dim, 4 * LANES):
        store_f32(out + byte_offset, (load_f32(accumulator + byte_offset) + offset) * inverse)
    return as_pointer(state + _SCALARS, np.float32)[_ROW_MAX] + np.log2(row_sum)
