"""The one memory layout that holds every `WeightFormat` on a GPU.

`Linear.weight` has a row of codes for each output. 8-bit codes stay in order, as `torch._scaled_mm` reads them.
Narrower codes are split into a plane of their low four bits and a plane of the rest. A plane is made of runs of
`RUN_LENGTH` 16-bit words, and part `p` of word `w` in a run belongs to input `p * RUN_LENGTH + w`. A tensor core takes
two adjacent inputs from each register, so one shift and one mask unpack both, and no value moves between threads.

`Linear.scales[0]` is int32 `[words, outputs]`. It holds each kind of scale or offset, packed along the inputs.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.kernels.ops import Linear
from trunkline.kernels.quantization.quantized_weight import QuantizedWeight
from trunkline.kernels.quantization.weight_format import SUPERBLOCK_SIZE, OffsetType, ScaleType, WeightFormat

RUN_LENGTH = 16
# The kernels index a row's only group as if it had this size.
_WHOLE_ROW = 1 << 24
# Bounds the temporary tensors of packing.
_PACKED_CODES_PER_SLICE = 1 << 24


@dataclass(frozen=True)
class Field:
    """A value for each `group_size` inputs."""

    first_word: int
    word_count: int
    group_size: int
    bits: int
    encoding: str
    """The name of a PyTorch dtype."""


@dataclass(frozen=True)
class PackedLayout:
    """A compile-time constant of the kernels. A field is `None` if the format does not have it."""

    format: str
    inputs: int
    bits: int
    is_integer: bool
    low_length: int
    """The number of elements in a row's first plane."""
    row_length: int
    scale_word_count: int
    row_scale: Field | None = None
    """It multiplies the finished sums in fp32."""
    scale: Field | None = None
    zero_point: Field | None = None
    minimum: Field | None = None
    outer_scale: Field | None = None
    outer_minimum: Field | None = None


def _count_plane_words(inputs: int, bits: int) -> int:
    return math.ceil(inputs * bits / (16 * RUN_LENGTH)) * RUN_LENGTH


def _list_fields(weight_format: WeightFormat) -> dict[str, tuple[str, int, str]]:
    """Return each field's attribute of `QuantizedWeight`, group size and encoding."""
    _, group_size, scale_type, offset_type = weight_format
    group_size, fields = group_size or _WHOLE_ROW, {}
    if scale_type == ScaleType.E4M3:
        fields["row_scale"] = ("outer_scales", _WHOLE_ROW, "float32")
    if group_size == _WHOLE_ROW and scale_type.item_size > 1:
        fields["row_scale"] = ("scales", _WHOLE_ROW, "float32")
    else:
        fields["scale"] = ("scales", group_size, "float8_e8m0fnu" if scale_type == ScaleType.E8M0 else scale_type.value)
    if scale_type == ScaleType.INT8:
        fields["outer_scale"] = ("outer_scales", SUPERBLOCK_SIZE, "float16")
    if offset_type != OffsetType.NONE:
        fields[offset_type.value] = ("offsets", group_size, "uint8")
    if offset_type == OffsetType.MINIMUM:
        fields["outer_minimum"] = ("outer_offsets", SUPERBLOCK_SIZE, "float16")
    return fields


@cache
def get_layout(weight_format: WeightFormat, inputs: int) -> PackedLayout:
    bits, fields, word_count = weight_format.code_type.bits, {}, 0
    for name, (_, group_size, encoding) in _list_fields(weight_format).items():
        field_bits = 8 * getattr(torch, encoding).itemsize
        field_word_count = math.ceil(math.ceil(inputs / group_size) * field_bits / 32)
        fields[name] = Field(word_count, field_word_count, group_size, field_bits, encoding)
        word_count += field_word_count
    low_length = inputs if bits == 8 else _count_plane_words(inputs, 4)
    row_length = low_length + _count_plane_words(inputs, bits % 4)
    return PackedLayout(
        str(weight_format),
        inputs,
        bits,
        weight_format.code_type.is_integer,
        low_length,
        row_length,
        word_count,
        **fields,
    )


def _pack_plane(values: Tensor, bits: int) -> Tensor:
    runs = functional.pad(values, (0, -values.shape[1] % (16 // bits * RUN_LENGTH)))
    runs = runs.reshape(len(values), -1, 16 // bits, RUN_LENGTH).to(torch.int16)
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=values.device)[:, None]
    return (runs << shifts).sum(2, dtype=torch.int16).flatten(1)


def _pack_codes(codes: Tensor, layout: PackedLayout, device: torch.device) -> Tensor:
    if layout.bits == 8:
        return codes.to(device, memory_format=torch.contiguous_format, copy=True)
    packed = torch.empty(*codes.shape[:-1], layout.row_length, dtype=torch.int16, device=device)
    row_count = max(1, _PACKED_CODES_PER_SLICE // layout.inputs)
    for source, target in zip(*(x.flatten(0, -2).split(row_count) for x in (codes, packed)), strict=True):
        device_codes = source.to(device)
        target[:, : layout.low_length] = _pack_plane(device_codes & 15, 4)
        if layout.bits > 4:
            target[:, layout.low_length :] = _pack_plane(device_codes >> 4, layout.bits - 4)
    return packed


def pack_quantized_weight(weight: QuantizedWeight, bias: Tensor | None, device: torch.device) -> Linear:
    layout, (*expert_shape, outputs, _) = get_layout(weight.format, weight.shape[-1]), weight.shape
    words = torch.empty(*expert_shape, layout.scale_word_count, outputs, dtype=torch.int32, device=device)
    for name, (attribute, _, encoding) in _list_fields(weight.format).items():
        values, field = getattr(weight, attribute).to(device), getattr(layout, name)
        field_bytes = (values.float() if encoding == "float32" else values).reshape(-1).contiguous().view(torch.uint8)
        field_bytes = field_bytes.view(*expert_shape, outputs, -1)
        padded = functional.pad(field_bytes, (0, -field_bytes.shape[-1] % 4))
        words.narrow(-2, field.first_word, field.word_count).copy_(padded.view(torch.int32).mT)
    return Linear(_pack_codes(weight.codes, layout, device), bias, weight.format, (words,))
