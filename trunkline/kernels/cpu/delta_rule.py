"""The gated delta rule. A task processes all rows of one chunk for one head.

A strip (`PANEL_WIDTH` columns) of the state stays in the L1 cache meanwhile, so the row-by-row recurrence costs no more
arithmetic than a chunkwise form would.
"""

import math
from typing import Any

import numpy as np
from torch import Tensor

from trunkline.kernels.cpu.elementwise import sigmoid
from trunkline.kernels.cpu.program import Instruction, make_instruction
from trunkline.kernels.cpu.simd import (
    CACHE_LINE,
    as_pointer,
    float_from_bits,
    fma,
    load_f32,
    prefetch,
    read_words,
    reduce_sum,
    splat,
    store_f32,
)
from trunkline.kernels.cpu.target import LANES, PANEL_WIDTH, inline_jit
from trunkline.kernels.ops import L2_EPS, DeltaRuleParams, RecurrentMetadata

_ROWS_PER_PASS = 256
# One head's slices of consecutive rows are too far apart for the hardware prefetcher.
_PREFETCH_ROWS = 4


@inline_jit
def _prefetch_floats(address: int, count: int) -> None:
    for cursor in range(address, address + 4 * count, CACHE_LINE):
        prefetch(cursor)


@inline_jit
def _load_conv_input(
    x: int, x_stride: int, conv_state: int, conv_dim: int, state_row_count: int, row: int, is_first_chunk: bool
) -> float:
    """Load row `row` of the chunk. A negative `row` indexes the preceding rows, which `conv_state` holds."""
    if row >= 0:
        return load_f32(x + row * x_stride)
    return splat(0.0) if is_first_chunk else load_f32(conv_state + 4 * conv_dim * (state_row_count + row))


def _causal_conv_kernel(arguments: int, task: int, scratch: int) -> None:
    (chunk_table, projected, stride, states, state_stride, conv_output, num_key_heads, num_value_heads, head_dim,
     conv_weight, conv_kernel_size, scale) = read_words(arguments, 12)  # fmt: skip
    num_heads = 2 * num_key_heads + num_value_heads
    chunk = as_pointer(chunk_table + 16 * (task // num_heads), np.int32)
    head = task % num_heads
    conv_dim = num_heads * head_dim
    first_row, row_count, is_first_chunk = chunk[0], chunk[1], chunk[3] == 0
    x = projected + first_row * stride + 4 * head * head_dim
    out = conv_output + 4 * (first_row * conv_dim + head * head_dim)
    conv_state = states + chunk[2] * state_stride + 4 * (num_value_heads * head_dim + head) * head_dim
    for row in range(row_count):
        sum_of_squares, target = splat(0.0), out + 4 * row * conv_dim
        if row + _PREFETCH_ROWS < row_count:
            _prefetch_floats(x + (row + _PREFETCH_ROWS) * stride, head_dim)
            _prefetch_floats(target + 4 * _PREFETCH_ROWS * conv_dim, head_dim)
        for offset in range(0, 4 * head_dim, 4 * LANES):
            accumulator = splat(0.0)
            for tap in range(conv_kernel_size):
                conv_input = _load_conv_input(
                    x + offset,
                    stride,
                    conv_state + offset,
                    conv_dim,
                    conv_kernel_size - 1,
                    row - conv_kernel_size + 1 + tap,
                    is_first_chunk,
                )
                accumulator = fma(
                    conv_input, load_f32(conv_weight + 4 * (tap * conv_dim + head * head_dim) + offset), accumulator
                )
            accumulator *= sigmoid(accumulator)
            sum_of_squares = fma(accumulator, accumulator, sum_of_squares)
            store_f32(target + offset, accumulator)
        if head < 2 * num_key_heads:
            factor = (float_from_bits(scale) if head < num_key_heads else 1.0) / math.sqrt(
                reduce_sum(sum_of_squares) + L2_EPS
            )
            for cursor in range(target, target + 4 * head_dim, 4 * LANES):
                store_f32(cursor, load_f32(cursor) * factor)
    for state_row in range(conv_kernel_size - 1):
        for offset in range(0, 4 * head_dim, 4 * LANES):
            conv_input = _load_conv_input(
                x + offset,
                stride,
                conv_state + offset,
                conv_dim,
                conv_kernel_size - 1,
                row_count - conv_kernel_size + 1 + state_row,
                is_first_chunk,
            )
            store_f32(conv_state + 4 * conv_dim * state_row + offset, conv_input)


@inline_jit
def _update_and_read_strip(strip: int, head_dim: int, update: Any, q: int, k: int) -> tuple[float, float, float, float]:
    """Apply the previous row's `update`, if any, to `strip`. Return the updated strip's products with `k` and `q`."""
    previous_k, decay, delta, delta_2 = update
    queries = as_pointer(q, np.float32)
    keys = as_pointer(k, np.float32)
    previous_keys = as_pointer(previous_k, np.float32)
    k_dot, k_dot_2, q_dot, q_dot_2 = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for channel in range(head_dim):
        cursor = strip + 4 * PANEL_WIDTH * channel
        left, right = load_f32(cursor), load_f32(cursor + 4 * LANES)
        if previous_k:
            left = fma(delta, previous_keys[channel], left * decay)
            right = fma(delta_2, previous_keys[channel], right * decay)
            store_f32(cursor, left)
            store_f32(cursor + 4 * LANES, right)
        k_dot, k_dot_2 = fma(left, keys[channel], k_dot), fma(right, keys[channel], k_dot_2)
        q_dot, q_dot_2 = fma(left, queries[channel], q_dot), fma(right, queries[channel], q_dot_2)
    return k_dot, k_dot_2, q_dot, q_dot_2


@inline_jit
def _advance_strip(
    strip: int, head_dim: int, row_count: int, inputs: Any, gates: int, out: int, out_stride: int
) -> None:
    """Advance `PANEL_WIDTH` columns of the state by `row_count` rows.

    Each row's output is derived from products with the state before that row's update, so a row takes one pass.
    """
    q, k, v, stride = inputs
    update = (np.int64(0), splat(0.0), splat(0.0), splat(0.0))
    for row in range(row_count):
        offset, target, gate = row * stride, out + row * out_stride, as_pointer(gates + 12 * row, np.float32)
        _prefetch_floats(v + offset + _PREFETCH_ROWS * stride, PANEL_WIDTH)
        k_dot, k_dot_2, q_dot, q_dot_2 = _update_and_read_strip(strip, head_dim, update, q + offset, k + offset)
        decay, beta, qk_dot = splat(gate[0]), gate[1], gate[2]
        delta = (load_f32(v + offset) - k_dot * decay) * beta
        delta_2 = (load_f32(v + offset + 4 * LANES) - k_dot_2 * decay) * beta
        store_f32(target, fma(delta, qk_dot, q_dot * decay))
        store_f32(target + 4 * LANES, fma(delta_2, qk_dot, q_dot_2 * decay))
        update = (k + offset, decay, delta, delta_2)
    _update_and_read_strip(strip, head_dim, update, q, k)


@inline_jit
def _compute_gates(
    gate_inputs: int, num_heads: int, decay_params: int, q: int, k: int, head_dim: int, out: int
) -> None:
    """Write three floats to `out`: the row's decay, its beta, and the dot product of `q` and `k`."""
    gates = as_pointer(out, np.float32)
    logits = as_pointer(gate_inputs, np.float32)
    params = as_pointer(decay_params, np.float32)
    dt = logits[num_heads] + params[num_heads]
    exponent = params[0] * (max(dt, np.float32(0)) + math.log1p(math.exp(-abs(dt))))
    qk_dot = splat(0.0)
    for offset in range(0, 4 * head_dim, 4 * LANES):
        qk_dot = fma(load_f32(q + offset), load_f32(k + offset), qk_dot)
    # A smaller decay would fill the state with subnormals, which are slow.
    gates[0] = 0.0 if exponent < -40 else math.exp(exponent)
    gates[1], gates[2] = 1 / (1 + math.exp(-logits[0])), reduce_sum(qk_dot)


def _recurrent_kernel(arguments: int, task: int, scratch: int) -> None:
    (chunk_table, projected, stride, states, state_stride, conv_output, num_key_heads, num_value_heads, head_dim,
     decay_params, out) = read_words(arguments, 11)  # fmt: skip
    chunk, head = as_pointer(chunk_table + 16 * (task // num_value_heads), np.int32), task % num_value_heads
    conv_dim, key_head = (2 * num_key_heads + num_value_heads) * head_dim, head // (num_value_heads // num_key_heads)
    state, row_bytes = states + chunk[2] * state_stride + 4 * head * head_dim * head_dim, 4 * conv_dim
    for cursor in range(state, state + (4 * head_dim * head_dim if chunk[3] == 0 else 0), 4 * LANES):
        store_f32(cursor, 0.0)
    for start in range(chunk[0], chunk[0] + chunk[1], _ROWS_PER_PASS):
        row_count = min(_ROWS_PER_PASS, chunk[0] + chunk[1] - start)
        q = conv_output + start * row_bytes + 4 * key_head * head_dim
        k = q + 4 * num_key_heads * head_dim
        v = conv_output + start * row_bytes + 4 * (2 * num_key_heads + head) * head_dim
        for row in range(row_count):
            gate_inputs = projected + (start + row) * stride + 4 * (conv_dim + num_value_heads * head_dim + head)
            offset = row * row_bytes
            if row + _PREFETCH_ROWS < row_count:
                _prefetch_floats(gate_inputs + _PREFETCH_ROWS * stride, num_value_heads + 1)
                _prefetch_floats(q + offset + _PREFETCH_ROWS * row_bytes, head_dim)
                _prefetch_floats(k + offset + _PREFETCH_ROWS * row_bytes, head_dim)
            _compute_gates(
                gate_inputs,
                num_value_heads,
                decay_params + 4 * head,
                q + offset,
                k + offset,
                head_dim,
                scratch + 12 * row,
            )
        for column in range(0, head_dim, PANEL_WIDTH):
            inputs = (q, k, v + 4 * column, row_bytes)
            target = out + 4 * ((start * num_value_heads + head) * head_dim + column)
            _advance_strip(
                state + 4 * column * head_dim,
                head_dim,
                row_count,
                inputs,
                scratch,
                target,
                4 * num_value_heads * head_dim,
            )


def make_delta_rule_instructions(
    projected: Tensor,
    params: DeltaRuleParams,
    metadata: RecurrentMetadata,
    states: Tensor,
    conv_output: Tensor,
    out: Tensor,
) -> list[Instruction]:
    """Return the convolution and the recurrence.

    Each head's state is stored in strips: `[head_dim / PANEL_WIDTH, head_dim, PANEL_WIDTH]`.
    """
    common_arguments = (
        metadata.chunk_table,
        projected,
        4 * projected.stride(0),
        states,
        4 * states.stride(0),
        conv_output,
        params.num_key_heads,
        params.num_value_heads,
        params.head_dim,
    )
    num_heads = 2 * params.num_key_heads + params.num_value_heads
    return [
        make_instruction(
            _causal_conv_kernel,
            num_heads,
            *common_arguments,
            params.conv_weight,
            len(params.conv_weight),
            params.query_scale,
            task_multiplier=metadata.chunk_count,
        ),
        make_instruction(
            _recurrent_kernel,
            params.num_value_heads,
            *common_arguments,
            params.decay_params,
            out,
            task_multiplier=metadata.chunk_count,
        ),
    ]
