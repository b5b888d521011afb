"""Linear layers for a few rows, with the bias and the gated activation fused. A program streams `COLUMNS` weight rows.

Such a product is bound by reading its weights once. Unlike cuBLAS, this kernel starts fetching them into the L2 cache
while its predecessors still run, so that memory stays busy during the small kernels between two products.
"""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.kernels.ops import Activation, Linear
from trunkline.kernels.triton.configs import LinearConfig
from trunkline.kernels.triton.launch import Launch, release_successor, wait_for_predecessor
from trunkline.kernels.triton.rows import apply_gated_activation, get_activation_constants


@triton.jit
def prefetch_rows(rows: tl.tensor, LENGTH: tl.constexpr, THREADS: tl.constexpr) -> None:
    """Request the first `LENGTH` 16-bit elements at each pointer of `rows` into the L2 cache, and do not wait."""
    PIECES: tl.constexpr = max(1, THREADS // rows.shape[0])
    PIECE: tl.constexpr = LENGTH // PIECES // 8 * 8
    pointers = rows[:, None] + tl.arange(0, PIECES)[None, :] * PIECE
    sizes = tl.full(pointers.shape, 2 * PIECE, tl.int32)
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2;", "=r,l,r", [pointers, sizes], tl.int32, False, 1
    )


@triton.jit
def _accumulate_product(accumulator: tl.tensor, weight_pointers: tl.tensor, mask: tl.tensor, x: tl.tensor) -> tl.tensor:
    weights = tl.load(weight_pointers, mask=mask, other=0, eviction_policy="evict_first")
    # A single row needs no tensor cores, and so no shared memory.
    if x.shape[0] == 1:
        accumulator += weights.to(tl.float32) * x.to(tl.float32)
    else:
        accumulator = tl.dot(weights, tl.trans(x), accumulator, input_precision="ieee")
    return accumulator


@triton.jit
def _apply_epilogue(accumulator: tl.tensor, bias: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    if ROWS == 1:
        accumulator = tl.sum(accumulator, 1, keep_dims=True)
    if bias is not None:
        accumulator += tl.load(bias + columns).to(tl.float32)[:, None]
    return accumulator


@triton.jit(do_not_specialize=["row_count", "out_stride"])
def _linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row_count: int,
    out_stride: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCH: tl.constexpr,
    THREADS: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_successor(PDL)
    rows, depths = tl.arange(0, ROWS), tl.arange(0, DEPTH)[None, :]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    weight_rows = weight + (columns % OUTPUTS).to(tl.int64) * INPUTS
    # A gated matrix holds the gate's rows, then the up rows.
    UP_OFFSET: tl.constexpr = OUTPUTS * INPUTS
    if PDL and PREFETCH:
        prefetch_rows(weight_rows, PREFETCH, THREADS)
        if SLOPE is not None:
            prefetch_rows(weight_rows + UP_OFFSET, PREFETCH, THREADS)
    wait_for_predecessor(PDL)

    accumulator = tl.zeros([COLUMNS, DEPTH if ROWS == 1 else ROWS], tl.float32)
    up_accumulator = tl.zeros_like(accumulator)
    for start in range(0, INPUTS, DEPTH):
        mask = depths < (INPUTS - start if INPUTS % DEPTH else DEPTH)
        inputs = tl.load(x + rows[:, None] * INPUTS + start + depths, mask=mask & (rows < row_count)[:, None], other=0)
        accumulator = _accumulate_product(accumulator, weight_rows[:, None] + start + depths, mask, inputs)
        if SLOPE is not None:
            up_accumulator = _accumulate_product(
                up_accumulator, weight_rows[:, None] + UP_OFFSET + start + depths, mask, inputs
            )
    accumulator = _apply_epilogue(accumulator, bias, columns % OUTPUTS, ROWS)
    if SLOPE is not None:
        accumulator = apply_gated_activation(
            accumulator,
            _apply_epilogue(up_accumulator, bias, columns % OUTPUTS + OUTPUTS, ROWS),
            SLOPE,
            CUBIC,
            LIMIT,
            OFFSET,
        )
    mask = (columns < OUTPUTS)[:, None] & (rows < row_count)[None, :]
    tl.store(out + rows[None, :] * out_stride + columns[:, None], accumulator, mask=mask)


def make_linear_launch(
    x: Tensor, layer: Linear, out: Tensor, activation: Activation | None, config: LinearConfig
) -> Launch:
    (row_count, outputs), inputs = out.shape, x.shape[1]
    # The prefetch instruction needs 16-byte alignment, and at least that much for each thread.
    prefetch = min(inputs, config.prefetch_bytes // layer.weight.shape[0] // 2) // 128 * 128 if inputs % 8 == 0 else 0
    constants = {"INPUTS": inputs, "OUTPUTS": outputs, "ROWS": config.rows, "COLUMNS": config.columns}
    constants |= {"DEPTH": config.depth, "PREFETCH": prefetch, "THREADS": min(32 * config.warps, 16 * config.columns)}
    return Launch(
        _linear_kernel,
        (triton.cdiv(outputs, config.columns),),
        (x, layer.weight, layer.bias, out, row_count, out.stride(0)),
        constants | get_activation_constants(activation),
        config.warps,
        config.stages,
    )
