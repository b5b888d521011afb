"""Products with a quantized matrix or a stack of experts, with the bias and the gated activation fused.

The weights are the left operand, so they are decoded in registers and a tile may have as few as 8 rows. If a matrix has
too few tiles to fill the GPU, several programs share a tile's inputs. The last one to finish adds their partial sums in
a fixed order, so the result does not depend on timing.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trunkline.kernels.ops import Activation, Linear
from trunkline.kernels.triton.experts import count_expert_tiles, find_expert_tile
from trunkline.kernels.triton.launch import Launch, release_successor, wait_for_predecessor
from trunkline.kernels.triton.linear import prefetch_rows
from trunkline.kernels.triton.quantized.configs import MatmulConfig
from trunkline.kernels.triton.quantized.decode import load_row_scales, load_weights
from trunkline.kernels.triton.quantized.layout import get_layout
from trunkline.kernels.triton.rows import apply_gated_activation, get_activation_constants


class MatmulWorkspace(NamedTuple):
    partial_sums: Tensor
    arrival_counts: Tensor
    """int32, one for each tile. They are zero between launches."""
    identity_table: Tensor


@triton.jit
def _add_partial_sums(
    accumulator: tl.tensor, partial_sums: tl.tensor, arrival_counts: tl.tensor, SPLITS: tl.constexpr
) -> tl.tensor:
    """Return the tile's total, and whether this program was the last. Only then is the total defined."""
    COLUMNS: tl.constexpr = accumulator.shape[0]
    ROWS: tl.constexpr = accumulator.shape[1]
    tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    offsets = tl.arange(0, COLUMNS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
    pointers = partial_sums + tile * (SPLITS * COLUMNS * ROWS) + offsets
    tl.store(pointers + tl.program_id(2) * (COLUMNS * ROWS), accumulator)
    # One thread executes the atomic, whose release must follow the stores of all threads.
    tl.debug_barrier()
    is_last = tl.atomic_add(arrival_counts + tile, 1, sem="acq_rel", scope="gpu") == SPLITS - 1
    total = tl.zeros_like(accumulator)
    if is_last:
        tl.store(arrival_counts + tile, 0)
        for split in tl.static_range(SPLITS):
            total += tl.load(pointers + split * (COLUMNS * ROWS), cache_modifier=".cg")
    return total, is_last


@triton.jit(do_not_specialize=["row_count", "out_stride", "top_k"], do_not_specialize_on_alignment=["out", "order"])
def _quantized_matmul_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    arrival_counts: tl.tensor,
    identity_table: tl.tensor,
    order: tl.tensor,
    sizes: tl.tensor,
    row_count: int,
    out_stride: int,
    top_k: int,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ASSEMBLY: tl.constexpr,
    PREFETCH: tl.constexpr,
    THREADS: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_successor(PDL)
    INPUTS: tl.constexpr = LAYOUT.inputs
    STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    SPLIT_STEPS: tl.constexpr = (STEPS + SPLITS - 1) // SPLITS
    # A gated matrix holds the gate's rows, then the up rows. So does a tile.
    PARTS: tl.constexpr = 1 if SLOPE is None else 2
    WIDTH: tl.constexpr = COLUMNS // PARTS
    STRIDE: tl.constexpr = PARTS * OUTPUTS
    matrix_rows = tl.program_id(0) * WIDTH + tl.arange(0, COLUMNS) % WIDTH
    if OUTPUTS % WIDTH:
        matrix_rows %= OUTPUTS
    matrix_rows += tl.arange(0, COLUMNS) // WIDTH * OUTPUTS
    first_step = tl.program_id(2) * SPLIT_STEPS if SPLITS > 1 else 0
    if PDL and PREFETCH:
        ROW_WORDS: tl.constexpr = LAYOUT.row_length // 2 if LAYOUT.bits == 8 else LAYOUT.row_length
        first_word = tl.minimum(first_step * (DEPTH // 2 if LAYOUT.bits == 8 else DEPTH // 4), ROW_WORDS - PREFETCH)
        word_rows = codes.to(tl.pointer_type(tl.int16)) + matrix_rows.to(tl.int64) * ROW_WORDS
        prefetch_rows(word_rows + first_word, PREFETCH, THREADS)
    wait_for_predecessor(PDL)

    if EXPERTS:
        expert, rows, is_valid = find_expert_tile(order, sizes, EXPERTS, ROWS)
        if expert >= EXPERTS:
            return
        x_rows = rows // top_k
    else:
        expert, rows = tl.zeros([], tl.int32), (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        x_rows, is_valid = rows, rows < row_count
    first_row = expert.to(tl.int64) * STRIDE
    code_rows = codes + ((first_row + matrix_rows) * LAYOUT.row_length)[:, None]
    scale_rows = scales + first_row * LAYOUT.scale_word_count + matrix_rows[:, None]
    depths = tl.arange(0, DEPTH)[:, None]
    x_pointers = x + x_rows[None, :] * INPUTS + depths

    accumulator = tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in range(tl.minimum(SPLIT_STEPS, STEPS - first_step) if STEPS % SPLITS else SPLIT_STEPS):
        start = (first_step + step) * DEPTH
        mask = is_valid[None, :] & (depths < INPUTS - start) if INPUTS % DEPTH else is_valid[None, :]
        inputs = tl.load(x_pointers + start, mask=mask, other=0)
        weights = load_weights(
            code_rows, scale_rows, identity_table, start, LAYOUT, STRIDE, DEPTH, inputs.dtype, ASSEMBLY
        )
        accumulator = tl.dot(weights, inputs, accumulator, input_precision="ieee")
    accumulator *= load_row_scales(scale_rows, LAYOUT, STRIDE, x.dtype.element_ty)
    if SPLITS > 1:
        accumulator, is_last = _add_partial_sums(accumulator, partial_sums, arrival_counts, SPLITS)
        if not is_last:
            return

    if bias is not None:
        accumulator += tl.load(bias + first_row + matrix_rows).to(tl.float32)[:, None]
    if SLOPE is not None:
        gate, up = tl.split(tl.permute(tl.reshape(accumulator, (2, WIDTH, ROWS)), (1, 2, 0)))
        accumulator = apply_gated_activation(gate, up, SLOPE, CUBIC, LIMIT, OFFSET)
    columns = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[:, None]
    tl.store(out + rows[None, :] * out_stride + columns, accumulator, mask=(columns < OUTPUTS) & is_valid[None, :])


def make_quantized_matmul_launch(
    x: Tensor,
    layer: Linear,
    out: Tensor,
    activation: Activation | None,
    config: MatmulConfig,
    workspace: MatmulWorkspace,
    routing: tuple[Tensor, Tensor] | None = None,
) -> Launch:
    """For experts, `routing` holds the `order` and `sizes` of `make_grouped_matmul_launch`."""
    assert layer.format
    layout, (row_count, outputs) = get_layout(layer.format, x.shape[1]), out.shape
    expert_count = len(layer.weight) if routing else 0
    row_tiles = (
        count_expert_tiles(row_count, expert_count, config.rows) if routing else triton.cdiv(row_count, config.rows)
    )
    # In 16-bit words for each matrix row and split. Each thread needs a multiple of 16 bytes.
    prefetch_bytes = min(layer.weight.nbytes, config.prefetch_bytes) // (layer.weight.shape[-2] * config.splits)
    constants = {"LAYOUT": layout, "OUTPUTS": outputs, "EXPERTS": expert_count, "ROWS": config.rows}
    constants |= {"COLUMNS": config.columns, "DEPTH": config.depth, "SPLITS": config.splits}
    constants |= {"PREFETCH": prefetch_bytes // 128 * 64, "THREADS": min(32 * config.warps, 8 * config.columns)}
    constants |= {"ASSEMBLY": config.assembly and not triton.knobs.runtime.interpret}
    tensors = (x, layer.weight, layer.scales[0], layer.bias, out, *workspace, *(routing or (None, None)))
    return Launch(
        _quantized_matmul_kernel,
        (triton.cdiv(layer.weight.shape[-2], config.columns), row_tiles, config.splits),
        (*tensors, row_count, out.stride(0), row_count // len(x)),
        constants | get_activation_constants(activation),
        config.warps,
        config.stages,
    )
