"""Kernels and helper functions that operate on one row of activations at a time."""

import math

import numpy as np
from torch import Tensor

from trunkline.kernels.cpu.program import Instruction, make_instruction
from trunkline.kernels.cpu.simd import (
    apply_lane_hadamard,
    as_pointer,
    copy_bytes,
    float_from_bits,
    fma,
    keep_first_lanes,
    load_f32,
    read_words,
    reduce_sum,
    splat,
    store_bf16,
    store_f32,
)
from trunkline.kernels.cpu.target import LANES, inline_jit

LOG2_E = 1 / math.log(2)
ROWS_PER_TASK = 4


@inline_jit
def load_partial(address: int, count: int, fill_value: float, scratch: int) -> float:
    """Load at most `count` floats, without accessing the memory after them."""
    if count >= LANES:
        return load_f32(address)
    copy_bytes(scratch, address, 4 * count)
    return keep_first_lanes(load_f32(scratch), count, fill_value)


@inline_jit
def store_partial(address: int, item_size: int, value: float, count: int, scratch: int) -> None:
    """Store at most `count` lanes, as bf16 if `item_size` is 2 and as fp32 otherwise."""
    target = address if count >= LANES else scratch
    if item_size == 2:
        store_bf16(target, value)
    else:
        store_f32(target, value)
    if 0 < count < LANES:
        copy_bytes(address, scratch, count * item_size)


@inline_jit
def apply_hadamard(address: int, size: int) -> None:
    """Apply the orthonormal Hadamard transform in place to the `size` floats at `address`."""
    for cursor in range(address, address + 4 * size, 4 * LANES):
        store_f32(cursor, apply_lane_hadamard(load_f32(cursor) * (1 / math.sqrt(size))))
    stride = LANES
    while stride < size:
        for channel in range(0, size, LANES):
            if not channel & stride:
                low, high = address + 4 * channel, address + 4 * (channel + stride)
                a, b = load_f32(low), load_f32(high)
                store_f32(low, a + b)
                store_f32(high, a - b)
        stride *= 2


def _add_norm_kernel(arguments: int, task: int, scratch: int) -> None:
    residual, hidden_states, weight, eps, out, out_stride, out_item_size, row_count, width = read_words(arguments, 9)
    for row in range(task * ROWS_PER_TASK, min(row_count, (task + 1) * ROWS_PER_TASK)):
        start = 4 * row * width
        sum_of_squares = splat(0.0)
        for channel in range(0, width, LANES):
            offset, remaining = start + 4 * channel, width - channel
            x = load_partial(residual + offset, remaining, 0.0, scratch)
            if hidden_states:
                x += load_partial(hidden_states + offset, remaining, 0.0, scratch)
                store_partial(residual + offset, 4, x, remaining, scratch)
            sum_of_squares = fma(x, x, sum_of_squares)
        scale = 1 / math.sqrt(reduce_sum(sum_of_squares) / width + float_from_bits(eps))
        for channel in range(0, width, LANES):
            remaining = width - channel
            x = load_partial(residual + start + 4 * channel, remaining, 0.0, scratch) * scale
            x *= load_partial(weight + 4 * channel, remaining, 0.0, scratch)
            store_partial(out + row * out_stride + channel * out_item_size, out_item_size, x, remaining, scratch)


def make_add_norm_instruction(
    residual: Tensor, hidden_states: Tensor | None, weight: Tensor, eps: float, out: Tensor
) -> Instruction:
    row_count, width = residual.shape
    return make_instruction(
        _add_norm_kernel, math.ceil(row_count / ROWS_PER_TASK),
        residual, hidden_states, weight, eps, out, out.stride(0) * out.itemsize, out.itemsize, row_count, width,
    )  # fmt: skip


def _gather_kernel(arguments: int, row: int, scratch: int) -> None:
    x, x_stride, row_indices, out, out_stride, row_bytes = read_words(arguments, 6)
    copy_bytes(out + row * out_stride, x + as_pointer(row_indices, np.int32)[row] * x_stride, row_bytes)


def make_gather_instruction(x: Tensor, row_indices: Tensor, out: Tensor) -> Instruction:
    item_size = x.itemsize
    return make_instruction(
        _gather_kernel,
        len(out),
        x,
        x.stride(0) * item_size,
        row_indices,
        out,
        out.stride(0) * item_size,
        x.shape[1] * item_size,
    )
