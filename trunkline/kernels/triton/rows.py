"""Fused row kernels: residual add with RMS norm, and the gated activation. Each reads and writes a row once."""

import math

import triton
import triton.language as tl
from torch import Tensor

from trunkline.kernels.ops import Activation
from trunkline.kernels.triton.launch import Launch, begin_kernel

_GATE_COLUMNS = 1024


@triton.jit
def _add_norm_kernel(
    residual: tl.tensor,
    hidden_states: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    offsets, valid = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    weights = tl.load(weight + columns, mask=valid)
    begin_kernel(PDL)
    x = tl.load(residual + offsets, mask=valid, other=0).to(tl.float32)
    if hidden_states is not None:
        x += tl.load(hidden_states + offsets, mask=valid, other=0).to(tl.float32)
        tl.store(residual + offsets, x, mask=valid)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weights
    tl.store(out + offsets, normed, mask=valid)


def make_add_norm_launch(
    residual: Tensor, hidden_states: Tensor | None, weight: Tensor, eps: float, out: Tensor
) -> Launch:
    row_count, width = residual.shape
    padded = triton.next_power_of_2(width)
    constants = {"WIDTH": width, "PADDED": padded}
    return Launch(
        _add_norm_kernel,
        (row_count,),
        (residual, hidden_states, weight, out, eps),
        constants,
        min(16, max(1, padded // 512)),
    )


@triton.jit
def apply_gated_activation(
    gate: tl.tensor, up: tl.tensor, SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr
) -> tl.tensor:
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    return gate * tl.sigmoid(gate * (gate * gate * CUBIC + SLOPE)) * (up + OFFSET)


def get_activation_constants(activation: Activation | None) -> dict[str, float | None]:
    values = [float(value) if value < math.inf else None for value in activation] if activation else [None] * 4
    return dict(zip(("SLOPE", "CUBIC", "LIMIT", "OFFSET"), values, strict=True))


@triton.jit
def _gate_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin_kernel(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    valid, source = columns < WIDTH, gate_up + 2 * WIDTH * row + columns
    gate, up = tl.load(source, mask=valid).to(tl.float32), tl.load(source + WIDTH, mask=valid).to(tl.float32)
    tl.store(out + WIDTH * row + columns, apply_gated_activation(gate, up, SLOPE, CUBIC, LIMIT, OFFSET), mask=valid)


def make_activation_launch(gate_up: Tensor, out: Tensor, activation: Activation) -> Launch:
    row_count, width = out.shape
    constants = {"WIDTH": width, "COLUMNS": _GATE_COLUMNS, **get_activation_constants(activation)}
    return Launch(_gate_kernel, (row_count, triton.cdiv(width, _GATE_COLUMNS)), (gate_up, out), constants, warps=4)
