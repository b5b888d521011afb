"""Kernels that dequantize rows of a matrix, and that quantize activations to FP8."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.kernels.ops import Linear
from trunkline.kernels.triton.launch import Launch, begin_kernel
from trunkline.kernels.triton.quantized.decode import load_row_scales, load_weights
from trunkline.kernels.triton.quantized.layout import get_layout

_ROWS, _DEPTH = 16, 256
_FP8_MAX = tl.constexpr(448.0)


@triton.jit(do_not_specialize=["first_row", "row_count"], do_not_specialize_on_alignment=["row_indices"])
def _dequantize_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    row_indices: tl.tensor,
    out: tl.tensor,
    first_row: int,
    row_count: int,
    LAYOUT: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin_kernel(PDL)
    rows, start = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * DEPTH
    sources = tl.minimum(rows, row_count - 1)
    sources = first_row + sources if row_indices is None else tl.load(row_indices + sources)
    code_rows = codes + sources.to(tl.int64) * LAYOUT.row_length
    scale_rows = scales + sources
    weights = load_weights(code_rows, scale_rows, None, start, LAYOUT, STRIDE, DEPTH, tl.float32, False)
    weights *= load_row_scales(scale_rows, LAYOUT, STRIDE, tl.float32)
    inputs = start + tl.arange(0, DEPTH)[None, :]
    mask = (rows < row_count) & (inputs < LAYOUT.inputs)
    tl.store(out + rows.to(tl.int64) * LAYOUT.inputs + inputs, weights, mask=mask)


def make_dequantize_launch(layer: Linear, rows: Tensor | int, out: Tensor) -> Launch:
    """`rows` holds indices, or is the first of a range."""
    assert layer.format
    (row_count, inputs), (row_indices, first_row) = out.shape, (None, rows) if isinstance(rows, int) else (rows, 0)
    return Launch(
        _dequantize_kernel,
        (triton.cdiv(row_count, _ROWS), triton.cdiv(inputs, _DEPTH)),
        (layer.weight, layer.scales[0], row_indices, out, first_row, row_count),
        {"LAYOUT": get_layout(layer.format, inputs), "STRIDE": len(layer.weight), "ROWS": _ROWS, "DEPTH": _DEPTH},
    )


@triton.jit
def _quantize_rows_kernel(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr
) -> None:
    begin_kernel(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    values = tl.load(x + row * WIDTH + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / _FP8_MAX
    tl.store(scales + row, scale)
    tl.store(codes + row * WIDTH + columns, (values * (1 / scale)).to(tl.float8e4nv), mask=columns < WIDTH)


def make_quantize_rows_launch(x: Tensor, codes: Tensor, scales: Tensor) -> Launch:
    padded = triton.next_power_of_2(x.shape[1])
    constants = {"WIDTH": x.shape[1], "PADDED": padded}
    return Launch(_quantize_rows_kernel, (len(x),), (x, codes, scales), constants, min(16, max(1, padded // 1024)))
