"""Grouped matrix products for a mixture of experts. A program is one tile of one expert's rows, by one of its columns.

Only chosen experts are read. The grid covers the most tiles that any choice can need, and each program finds its
expert in a table on the device, so nothing waits for the host and a CUDA graph can hold it.
"""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.kernels.ops import Activation, Linear
from trunkline.kernels.triton.launch import Launch, begin_kernel
from trunkline.kernels.triton.rows import apply_gated_activation, get_activation_constants

_COLUMNS, _DEPTH = 64, 64
# With more pairs than this for each expert, the wider tile is faster.
_SMALL_TILE_MAX_PAIRS = 16


@triton.jit
def find_expert_tile(order: tl.tensor, sizes: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Return this program's expert, its pairs and their mask. A program without a tile gets `EXPERTS` or more."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    all_sizes = tl.load(sizes + experts, mask=experts < EXPERTS, other=0)
    tiles = tl.cdiv(all_sizes, ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(is_earlier.to(tl.int32))
    ranks = (tl.program_id(1) - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    valid = ranks < tl.load(sizes + expert, mask=expert < EXPERTS, other=0)
    pairs = tl.load(order + tl.sum(tl.where(is_earlier, all_sizes, 0)) + ranks, mask=valid, other=0)
    return expert, pairs.to(tl.int64), valid


def count_expert_tiles(pair_count: int, expert_count: int, tile_rows: int) -> int:
    """Return the most tiles that any choice of experts can need."""
    return min(pair_count, pair_count // tile_rows + expert_count)


@triton.jit(do_not_specialize=["top_k"], do_not_specialize_on_alignment=["order"])
def _grouped_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    sizes: tl.tensor,
    top_k: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin_kernel(PDL)
    expert, pairs, valid = find_expert_tile(order, sizes, EXPERTS, ROWS)
    if expert < EXPERTS:
        columns, depths = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
        # A gated matrix holds the gate's rows, then the up rows.
        rows = expert.to(tl.int64) * (OUTPUTS if SLOPE is None else 2 * OUTPUTS) + columns % OUTPUTS
        accumulator, up_accumulator = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            depth_mask = depths < INPUTS - start
            a = tl.load(
                x + (pairs // top_k)[:, None] * INPUTS + start + depths[None, :], mask=depth_mask[None, :], other=0
            )
            b = weight + rows[None, :] * INPUTS + start + depths[:, None]
            accumulator = tl.dot(a, tl.load(b, mask=depth_mask[:, None], other=0), accumulator, input_precision="ieee")
            if SLOPE is not None:
                up_accumulator = tl.dot(
                    a,
                    tl.load(b + OUTPUTS * INPUTS, mask=depth_mask[:, None], other=0),
                    up_accumulator,
                    input_precision="ieee",
                )
        if bias is not None:
            accumulator += tl.load(bias + rows).to(tl.float32)[None, :]
        if SLOPE is not None:
            if bias is not None:
                up_accumulator += tl.load(bias + rows + OUTPUTS).to(tl.float32)[None, :]
            accumulator = apply_gated_activation(accumulator, up_accumulator, SLOPE, CUBIC, LIMIT, OFFSET)
        tl.store(
            out + pairs[:, None] * OUTPUTS + columns[None, :],
            accumulator,
            mask=valid[:, None] & (columns < OUTPUTS)[None, :],
        )


def make_grouped_matmul_launch(
    x: Tensor, layer: Linear, order: Tensor, sizes: Tensor, out: Tensor, activation: Activation | None
) -> Launch:
    """`out` has a row for each pair. `x` has one for each pair too, or for each row of the step."""
    (pairs, outputs), expert_count = out.shape, len(sizes)
    rows = 16 if pairs <= _SMALL_TILE_MAX_PAIRS * expert_count else 64
    shapes = {"INPUTS": x.shape[1], "OUTPUTS": outputs, "EXPERTS": expert_count}
    return Launch(
        _grouped_kernel,
        (triton.cdiv(outputs, _COLUMNS), count_expert_tiles(pairs, expert_count, rows)),
        (x, layer.weight, layer.bias, out, order, sizes, pairs // len(x)),
        {**shapes, "ROWS": rows, "COLUMNS": _COLUMNS, "DEPTH": _DEPTH, **get_activation_constants(activation)},
        warps=4,
        stages=4,
        max_registers=255,
    )
