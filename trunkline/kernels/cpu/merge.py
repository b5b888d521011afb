"""Merges each row's partial attention outputs by their log-sum-exp, and inverts the values' Hadamard rotation."""

import math

import numpy as np
from torch import Tensor

from trunkline.kernels.cpu.program import Instruction, make_instruction
from trunkline.kernels.cpu.rows import ROWS_PER_TASK, apply_hadamard, store_partial
from trunkline.kernels.cpu.simd import as_pointer, exp2, fma, load_f32, read_words, splat, store_f32
from trunkline.kernels.cpu.softmax import MIN_SCORE
from trunkline.kernels.cpu.target import LANES
from trunkline.kernels.ops import AttentionMetadata


def _merge_kernel(arguments: int, task: int, merged: int) -> None:
    (row_starts, row_entries, partial_outputs, partial_lse, rotated, sinks, out, out_stride, out_item_size, row_count,
     num_heads, head_dim) = read_words(arguments, 12)  # fmt: skip
    starts, entries = as_pointer(row_starts, np.int32), as_pointer(row_entries, np.int32)
    lse = as_pointer(partial_lse, np.float32)
    for row in range(task * ROWS_PER_TASK, min(row_count, (task + 1) * ROWS_PER_TASK)):
        for head in range(num_heads):
            max_lse = sink = as_pointer(sinks, np.float32)[head] if sinks else np.float32(MIN_SCORE)
            for index in range(starts[row], starts[row + 1]):
                max_lse = max(max_lse, lse[entries[index] * num_heads + head])
            for cursor in range(merged, merged + 4 * head_dim, 4 * LANES):
                store_f32(cursor, 0.0)
            weight_sum = exp2(splat(sink - max_lse))
            for index in range(starts[row], starts[row + 1]):
                partial = entries[index] * num_heads + head
                weight = exp2(splat(lse[partial] - max_lse))
                weight_sum += weight
                for offset in range(0, 4 * head_dim, 4 * LANES):
                    x = load_f32(partial_outputs + 4 * head_dim * partial + offset)
                    store_f32(merged + offset, fma(x, weight, load_f32(merged + offset)))
            if rotated:
                apply_hadamard(merged, head_dim)
            inverse = 1.0 / weight_sum
            for channel in range(0, head_dim, LANES):
                target = out + row * out_stride + (head * head_dim + channel) * out_item_size
                store_partial(target, out_item_size, load_f32(merged + 4 * channel) * inverse, LANES, 0)


def make_merge_instruction(
    metadata: AttentionMetadata, rotated: bool, sinks: Tensor | None, out: Tensor
) -> Instruction:
    return make_instruction(
        _merge_kernel, math.ceil(len(out) / ROWS_PER_TASK),
        metadata.row_starts, metadata.row_entries, metadata.partial_outputs, metadata.partial_lse, rotated, sinks,
        out, out.stride(0) * out.itemsize, out.itemsize, *out.shape,
    )  # fmt: skip
