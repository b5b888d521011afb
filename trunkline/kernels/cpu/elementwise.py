"""Activation functions, and the elementwise kernel used for gating, scaling, addition and soft-capping."""

import math

import numpy as np
from torch import Tensor

from trunkline.kernels.cpu.program import Argument, Instruction, make_instruction
from trunkline.kernels.cpu.rows import LOG2_E, load_partial, store_partial
from trunkline.kernels.cpu.simd import as_pointer, exp2, float_from_bits, maximum, read_words, splat
from trunkline.kernels.cpu.target import LANES, inline_jit
from trunkline.kernels.ops import GELU, Activation, ElementwiseFunction

_SIGMOID_MIN_INPUT = -40.0
_GELU_SLOPE, _GELU_CUBIC = GELU.slope, GELU.cubic
_IDENTITY, _SIGMOID, _SILU, _GELU, _TANH = map(int, ElementwiseFunction)


@inline_jit
def sigmoid(x: float) -> float:
    # Clamping the input keeps the exponential finite and the result out of the slow subnormal range.
    return 1.0 / (1.0 + exp2(maximum(_SIGMOID_MIN_INPUT, x) * -LOG2_E))


@inline_jit
def apply_gated_activation(gate: float, up: float, activation: int) -> float:
    """Apply the `Activation` whose words, from `get_activation_words`, are at address `activation`."""
    slope, cubic, limit, offset = read_words(activation, 4)
    if limit:
        lowest = 0.0 - splat(float_from_bits(limit))
        gate, up = 0.0 - maximum(lowest, 0.0 - gate), maximum(lowest, 0.0 - maximum(lowest, 0.0 - up))
    return (
        gate
        * sigmoid(gate * (gate * gate * float_from_bits(cubic) + float_from_bits(slope)))
        * (up + float_from_bits(offset))
    )


def get_activation_words(activation: Activation) -> tuple[float, ...]:
    return tuple(map(float, activation._replace(limit=0 if activation.limit == math.inf else activation.limit)))


@inline_jit
def _load_operand(words: int, row: int, column: int, count: int, scratch: int) -> float:
    address, stride, is_per_column = read_words(words, 3)
    if is_per_column:
        return load_partial(address + row * stride + 4 * column, count, 0.0, scratch)
    return splat(as_pointer(address + row * stride, np.float32)[0] if address else np.float32(0))


def _elementwise_kernel(arguments: int, row: int, scratch: int) -> None:
    function, out, out_stride, out_item_size, width = read_words(arguments, 5)
    for column in range(0, width, LANES):
        remaining = width - column
        x = _load_operand(arguments + 40, row, column, remaining, scratch)
        if function == _SIGMOID:
            x = sigmoid(x)
        elif function == _SILU:
            x *= sigmoid(x)
        elif function == _GELU:
            x *= sigmoid(x * (x * x * _GELU_CUBIC + _GELU_SLOPE))
        elif function == _TANH:
            x = sigmoid(x + x) * 2.0 - 1.0
        x = x * _load_operand(arguments + 64, row, column, remaining, scratch) + _load_operand(
            arguments + 88, row, column, remaining, scratch
        )
        store_partial(out + row * out_stride + column * out_item_size, out_item_size, x, remaining, scratch)


def make_elementwise_instruction(
    function: ElementwiseFunction, x: Tensor, factor: Tensor, addend: Tensor | None, out: Tensor
) -> Instruction:
    def get_operand_words(operand: Tensor | None) -> tuple[Argument, ...]:
        return (
            (None, 0, 0)
            if operand is None
            else (operand, 4 * operand.stride(0) * (len(operand) > 1), operand.shape[1] > 1)
        )

    out_words = (out, out.stride(0) * out.itemsize, out.itemsize, out.shape[1])
    return make_instruction(
        _elementwise_kernel,
        len(out),
        int(function),
        *out_words,
        *get_operand_words(x),
        *get_operand_words(factor),
        *get_operand_words(addend),
    )
