"""Mixture of experts: select the top-k experts, sort the rows by expert, run grouped matmuls, and sum the outputs."""

import math

import numpy as np
from torch import Tensor

from trunkline.kernels.cpu.linear import LINEAR_WORDS, get_linear_words, multiply_panels
from trunkline.kernels.cpu.program import Instruction, make_instruction
from trunkline.kernels.cpu.rows import load_partial, store_partial
from trunkline.kernels.cpu.simd import as_pointer, copy_bytes, fma, read_words, splat
from trunkline.kernels.cpu.target import LANES
from trunkline.kernels.ops import Activation, Linear, MoeLayer, MoeWorkspace

# The header of `groups` holds the number of selected experts. Each such expert then has three entries: its index, its
# first sorted row and its row count.
_HEADER_LENGTH = 4


def _topk_kernel(arguments: int, row: int, scratch: int) -> None:
    router_logits, num_experts, top_k, renormalize, expert_scales, topk_ids, topk_weights = read_words(arguments, 7)
    logits, is_selected = as_pointer(router_logits + 4 * num_experts * row, np.float32), as_pointer(scratch, np.uint8)
    ids = as_pointer(topk_ids + 4 * top_k * row, np.int32)
    weights = as_pointer(topk_weights + 4 * top_k * row, np.float32)
    for expert in range(num_experts):
        is_selected[expert] = 0
    for rank in range(top_k):
        best = -1
        for expert in range(num_experts):
            if not is_selected[expert] and (best < 0 or logits[expert] > logits[best]):
                best = expert
        ids[rank], is_selected[best] = best, 1
    denominator = 0.0
    for expert in range(num_experts):
        if is_selected[expert] or not renormalize:
            denominator += math.exp(logits[expert] - logits[ids[0]])
    for rank in range(top_k):
        scale = as_pointer(expert_scales, np.float32)[ids[rank]] if expert_scales else 1.0
        weights[rank] = math.exp(logits[ids[rank]] - logits[ids[0]]) / denominator * scale


def _sort_kernel(arguments: int, task: int, scratch: int) -> None:
    topk_ids, pair_count, num_experts, all_groups = read_words(arguments, 4)
    ids, sorted_indices = as_pointer(topk_ids, np.int32), as_pointer(topk_ids + 4 * pair_count, np.int32)
    cursors, groups = as_pointer(scratch, np.int32), as_pointer(all_groups, np.int32)
    for expert in range(num_experts):
        cursors[expert] = 0
    for pair in range(pair_count):
        cursors[ids[pair]] += 1
    groups[0] = start = 0
    for expert in range(num_experts):
        if cursors[expert]:
            offset = _HEADER_LENGTH + 3 * groups[0]
            groups[offset], groups[offset + 1], groups[offset + 2] = expert, start, cursors[expert]
            groups[0] += 1
        cursors[expert], start = start, start + cursors[expert]
    for pair in range(pair_count):
        sorted_indices[pair] = cursors[ids[pair]]
        cursors[ids[pair]] += 1


def _permute_kernel(arguments: int, row: int, scratch: int) -> None:
    x, row_bytes, sorted_indices, top_k, out = read_words(arguments, 5)
    for pair in range(row * top_k, (row + 1) * top_k):
        copy_bytes(out + as_pointer(sorted_indices, np.int32)[pair] * row_bytes, x + row * row_bytes, row_bytes)


def _grouped_matmul_kernel(arguments: int, task: int, scratch: int) -> None:
    groups, part_count, panel_count = read_words(arguments + 8 * LINEAR_WORDS, 3)
    group, part = as_pointer(groups + 4 * (_HEADER_LENGTH + 3 * (task // part_count)), np.int32), task % part_count
    base_panel = np.int64(group[0]) * panel_count
    first_panel, end_panel = panel_count * part // part_count, panel_count * (part + 1) // part_count
    multiply_panels(arguments, group[1], group[2], base_panel, first_panel, end_panel, scratch)


def _combine_kernel(arguments: int, row: int, scratch: int) -> None:
    outputs, width, sorted_indices, weights, top_k, out = read_words(arguments, 6)
    for column in range(0, width, LANES):
        accumulator = splat(0.0)
        for pair in range(row * top_k, (row + 1) * top_k):
            source = outputs + 4 * (as_pointer(sorted_indices, np.int32)[pair] * width + column)
            x = load_partial(source, width - column, 0.0, scratch)
            accumulator = fma(x, as_pointer(weights, np.float32)[pair], accumulator)
        store_partial(out + 4 * (row * width + column), 4, accumulator, width - column, scratch)


def make_moe_instructions(
    x: Tensor, router_logits: Tensor, layer: MoeLayer, workspace: MoeWorkspace, out: Tensor, thread_count: int
) -> list[Instruction]:
    (row_count, num_experts), top_k, sorted_indices = router_logits.shape, layer.top_k, workspace.topk_ids[1]

    def make_grouped_matmul(
        source: Tensor, matrices: Linear, target: Tensor, activation: Activation | None
    ) -> Instruction:
        panel_count = matrices.weight.shape[1]
        # If there are too few active experts to occupy the threads, split each expert's panels into parts.
        part_count = min(panel_count, math.ceil(4 * thread_count / min(num_experts, row_count * top_k)))
        words = get_linear_words(source, matrices, target, activation)
        return make_instruction(
            _grouped_matmul_kernel,
            part_count,
            *words,
            workspace.groups,
            part_count,
            panel_count,
            task_multiplier=workspace.groups,
        )

    return [
        make_instruction(
            _topk_kernel,
            row_count,
            router_logits,
            num_experts,
            top_k,
            layer.renormalize,
            layer.expert_scales,
            workspace.topk_ids,
            workspace.topk_weights,
        ),
        make_instruction(_sort_kernel, 1, workspace.topk_ids, row_count * top_k, num_experts, workspace.groups),
        make_instruction(
            _permute_kernel, row_count, x, x.shape[1] * x.itemsize, sorted_indices, top_k, workspace.inputs
        ),
        make_grouped_matmul(workspace.inputs, layer.gate_up, workspace.intermediate, layer.activation),
        make_grouped_matmul(workspace.intermediate, layer.down, workspace.outputs, None),
        make_instruction(
            _combine_kernel,
            row_count,
            workspace.outputs,
            out.shape[1],
            sorted_indices,
            workspace.topk_weights,
            top_k,
            out,
        ),
    ]
