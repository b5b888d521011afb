"""Separates GGUF's quantized blocks into codes and scales, without changing a value."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from trunkline.kernels.quantization.quantized_weight import QuantizedWeight
from trunkline.models.loader.gguf.tensor_types import TensorType

Bytes = NDArray[np.uint8]
_Fields = tuple[NDArray[np.generic] | None, ...]
"""The tensors of a `QuantizedWeight` in order, with a row for each block."""


def _unpack_bits(packed: Bytes, bits: int, stride: int) -> Bytes:
    """Unpack fields of `bits` bits, lowest first, where one byte holds the values that are `stride` apart."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = packed.reshape(len(packed), -1, 1, stride) >> shifts
    fields &= (1 << bits) - 1
    return fields.reshape(len(packed), -1)


def _read_float16(blocks: Bytes, offset: int) -> NDArray[np.float16]:
    return blocks[:, offset : offset + 2].copy().view(np.float16)


def _unpack_q5_0(blocks: Bytes) -> _Fields:
    high_bits = np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little")
    return _unpack_bits(blocks[:, 6:], 4, 16) | high_bits << 4, _read_float16(blocks, 0)


def _unpack_k_scales(blocks: Bytes) -> _Fields:
    """Unpack the eight 6-bit scales and minima of a Q4_K or Q5_K block, and their two factors.

    Bytes 4 to 11 hold the first four of each. Their top two bits extend the nibbles of bytes 12 to 15, the last four.
    """
    scales, minima, nibbles = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    return (
        np.hstack([scales & 63, scales >> 6 << 4 | nibbles & 15]).view(np.int8),
        np.hstack([minima & 63, minima >> 6 << 4 | nibbles >> 4]),
        _read_float16(blocks, 0),
        _read_float16(blocks, 2),
    )


def _unpack_q5_k(blocks: Bytes) -> _Fields:
    codes = _unpack_bits(blocks[:, 48:], 4, 32) | _unpack_bits(blocks[:, 16:48], 1, 32) << 4
    return codes, *_unpack_k_scales(blocks)


def _unpack_q6_k(blocks: Bytes) -> _Fields:
    codes = _unpack_bits(blocks[:, :128], 4, 64) | _unpack_bits(blocks[:, 128:192], 2, 32) << 4
    return codes, blocks[:, 192:208].copy().view(np.int8), None, _read_float16(blocks, 208)


_UNPACKERS: dict[str, Callable[[Bytes], _Fields]] = {
    # Flipping the sign bit converts a two's complement value to `value + 128`.
    "Q8_0": lambda blocks: (blocks[:, 2:] ^ 128, _read_float16(blocks, 0)),
    "Q4_0": lambda blocks: (_unpack_bits(blocks[:, 2:], 4, 16), _read_float16(blocks, 0)),
    "Q5_0": _unpack_q5_0,
    "Q4_K": lambda blocks: (_unpack_bits(blocks[:, 16:], 4, 32), *_unpack_k_scales(blocks)),
    "Q5_K": _unpack_q5_k,
    "Q6_K": _unpack_q6_k,
    "MXFP4": lambda blocks: (_unpack_bits(blocks[:, 1:], 4, 16), blocks[:, :1].copy()),
}


def unpack_rows(rows: Bytes, tensor_type: TensorType) -> QuantizedWeight:
    """Unpack `rows`, which is `[out_features, row_bytes]` and has a type with a native format."""
    assert tensor_type.format is not None
    fields = _UNPACKERS[tensor_type.name](rows.reshape(-1, tensor_type.block_bytes))
    codes, scales, *optional = (
        None if field is None else torch.from_numpy(field).view(len(rows), -1) for field in fields
    )
    assert codes is not None and scales is not None
    return QuantizedWeight(tensor_type.format, codes, scales, *optional)


def dequantize_rows(rows: Bytes, tensor_type: TensorType) -> torch.Tensor:
    """Return the values of `rows`, which is `[out_features, row_bytes]` and has any quantized type, in fp32."""
    import gguf

    return torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[tensor_type.name]))


def quantize_to_q8_0(values: torch.Tensor) -> Bytes:
    import gguf

    return gguf.quantize(values.numpy(), gguf.GGMLQuantizationType.Q8_0)
