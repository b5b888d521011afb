"""The kernels for quantized weights against `QuantizedWeight.dequantize`. They run on every backend."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.kernels.ops import Activation, Ops
from trunkline.kernels.quantization.quantized_weight import QuantizedWeight
from trunkline.kernels.reference.layers import apply_gated_activation
from trunkline.worker.autotune.kernel_checks import KernelMismatchError, assert_close, make_random_tensor

# Bounds the fp32 copy of a matrix.
_REFERENCE_SLICE_ELEMENTS = 1 << 26
_GUARD_COLUMNS = 8


def _make_inputs(ops: Ops, row_count: int, inputs: int) -> Tensor:
    """Each row is FP8 values times a power of two, so that a product in FP8 is held to the same tolerance."""
    values = (make_random_tensor(ops, torch.float32, row_count, inputs) * 96).clamp(-448, 448)
    values[:, 0] = 448
    scales = 2.0 ** -(6 + torch.arange(row_count, device=ops.device)[:, None] % 2)
    return (values.to(torch.float8_e4m3fn).float() * scales).to(ops.precision.linear_inputs)


def _compute_expected(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, activation: Activation | None) -> Tensor:
    outputs, inputs = weight.shape
    size = max(1, _REFERENCE_SLICE_ELEMENTS // inputs)
    slices = (
        weight.map_rows(partial(torch.narrow, dim=0, start=start, length=min(size, outputs - start)))
        for start in range(0, outputs, size)
    )
    products = torch.cat([functional.linear(x.float(), rows.dequantize()) for rows in slices], dim=1)
    products += 0 if bias is None else bias
    return apply_gated_activation(products, activation) if activation else products


def check_quantized_linear(
    ops: Ops, weight: QuantizedWeight, row_count: int, *, bias: bool, activation: Activation | None
) -> float:
    """Without an `activation`, the product is repeated into a range of a wider buffer's columns."""
    torch.manual_seed(0)
    (outputs, inputs), precision = weight.shape, ops.precision
    bias_values = make_random_tensor(ops, precision.weights, outputs) if bias else None
    layer, x = ops.pack_weight(weight, bias_values, gated=bool(activation)), _make_inputs(ops, row_count, inputs)
    expected = _compute_expected(x, weight, bias_values, activation)
    actual = torch.full_like(expected, math.nan, dtype=precision.linear_inputs if activation else precision.activations)
    if activation:
        ops.run_gated_linear(x, layer, actual, activation)
        return assert_close(actual, expected)
    buffer = actual.new_zeros(row_count, outputs + 2 * _GUARD_COLUMNS)
    columns = buffer[:, _GUARD_COLUMNS:-_GUARD_COLUMNS]
    for out in (actual, columns):
        ops.run_linear(x, layer, out)
    error = max(assert_close(actual, expected), assert_close(columns, expected))
    columns.zero_()
    if buffer.any():
        raise KernelMismatchError("the product wrote outside its output columns")
    return error


def check_quantized_embedding(ops: Ops, weight: QuantizedWeight) -> float:
    vocab_size, width = weight.shape
    token_ids = torch.tensor([vocab_size - 1, 0, *range(1, vocab_size, vocab_size // 17 + 1), 0], device=ops.device)
    actual = make_random_tensor(ops, ops.precision.activations, len(token_ids), width)
    ops.embed_tokens(token_ids.int(), ops.pack_weight(weight), actual)
    return assert_close(actual, weight.map_rows(lambda rows: rows[token_ids]).dequantize())
