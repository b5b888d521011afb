"""Expert routing: choosing each row's experts, ordering the pairs by expert, and summing their outputs.

A pair is a row and one of its experts. Nothing here uses atomics, so the order of the pairs is deterministic.
"""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.kernels.ops import MoeLayer
from trunkline.kernels.triton.launch import Launch, begin_kernel

_SCAN_PAIRS = 2048
_COMBINE_COLUMNS = 512


@triton.jit
def _select_experts_kernel(
    all_scores: tl.tensor,
    scales: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin_kernel(PDL)
    row = tl.program_id(0)
    experts, ranks = tl.arange(0, triton.next_power_of_2(EXPERTS)), tl.arange(0, triton.next_power_of_2(TOP_K))
    scores = tl.load(all_scores + row * EXPERTS + experts, mask=experts < EXPERTS, other=float("-inf")).to(tl.float32)
    exponentials = tl.exp(scores - tl.max(scores))
    # A row with NaN scores must still choose distinct, existing experts. Its weights carry the NaN.
    remaining = tl.where(experts < EXPERTS, tl.where(exponentials >= 0, exponentials, 0.0), -1.0)
    top_k_ids, top_k_weights = tl.zeros_like(ranks), tl.zeros(ranks.shape, tl.float32)
    for rank in range(TOP_K):
        weight, expert = tl.max(remaining, 0, return_indices=True)
        top_k_ids, top_k_weights = (
            tl.where(ranks == rank, expert, top_k_ids),
            tl.where(ranks == rank, weight, top_k_weights),
        )
        remaining = tl.where(experts == expert, -1.0, remaining)
    row_sum = tl.sum(exponentials)
    top_k_weights /= tl.where(row_sum == row_sum, tl.sum(top_k_weights), row_sum) if RENORMALIZE else row_sum
    if scales is not None:
        top_k_weights *= tl.load(scales + top_k_ids)
    tl.store(choices + row * TOP_K + ranks, top_k_ids, mask=ranks < TOP_K)
    tl.store(weights + row * TOP_K + ranks, top_k_weights, mask=ranks < TOP_K)


@triton.jit(do_not_specialize=["pair_count"], do_not_specialize_on_alignment=["order"])
def _group_pairs_kernel(
    choices: tl.tensor, order: tl.tensor, sizes: tl.tensor, pair_count: int, PAIRS: tl.constexpr, PDL: tl.constexpr
) -> None:
    """A program is one expert. It counts the pairs of the experts before it, then lists its own after those."""
    begin_kernel(PDL)
    expert, offsets, first = tl.program_id(0), tl.arange(0, PAIRS), 0
    for start in range(0, pair_count, PAIRS):
        pairs = start + offsets
        first += tl.sum((tl.load(choices + pairs, mask=pairs < pair_count, other=expert) < expert).to(tl.int32))
    end = first
    for start in range(0, pair_count, PAIRS):
        pairs = start + offsets
        is_selected = (tl.load(choices + pairs, mask=pairs < pair_count, other=-1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(is_selected, 0) - 1, pairs, mask=is_selected == 1)
        end += tl.sum(is_selected)
    tl.store(sizes + expert, end - first)


@triton.jit
def _combine_kernel(
    outputs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin_kernel(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    accumulator = tl.zeros([COLUMNS], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        accumulator += tl.load(weights + pair) * tl.load(outputs + pair * WIDTH + columns, mask=columns < WIDTH).to(
            tl.float32
        )
    tl.store(out + row * WIDTH + columns, accumulator, mask=columns < WIDTH)


def make_select_launch(scores: Tensor, layer: MoeLayer, choices: Tensor, weights: Tensor) -> Launch:
    constants = {"EXPERTS": scores.shape[1], "TOP_K": layer.top_k, "RENORMALIZE": layer.renormalize}
    return Launch(
        _select_experts_kernel, (len(scores),), (scores, layer.expert_scales, choices, weights), constants, warps=1
    )


def make_group_launch(choices: Tensor, order: Tensor, sizes: Tensor) -> Launch:
    """`order` gets the pairs sorted by expert, and `sizes` the number of each expert's pairs."""
    return Launch(_group_pairs_kernel, (len(sizes),), (choices, order, sizes, len(choices)), {"PAIRS": _SCAN_PAIRS})


def make_combine_launch(outputs: Tensor, weights: Tensor, out: Tensor) -> Launch:
    row_count, width = out.shape
    constants = {"WIDTH": width, "TOP_K": weights.shape[1], "COLUMNS": _COMBINE_COLUMNS}
    grid = (row_count, triton.cdiv(width, _COMBINE_COLUMNS))
    return Launch(_combine_kernel, grid, (outputs, weights, out), constants, warps=2)
