"""Random quantized weights, for kernel checks and for `--load-format dummy`."""

import torch
from torch import Tensor

from trunkline.kernels.quantization.quantized_weight import QuantizedWeight
from trunkline.kernels.quantization.weight_format import (
    SUPERBLOCK_SIZE,
    CodeType,
    OffsetType,
    ScaleType,
    WeightFormat,
)


def make_random_weight(
    weight_format: WeightFormat, shape: tuple[int, ...], generator: torch.Generator, magnitude: float = 0.05
) -> QuantizedWeight:
    """Return a weight that uses every code and varied scales, with values of up to about `magnitude`."""
    code_type, _, scale_type, offset_type = weight_format
    *leading_shape, in_features = shape
    group_count, superblock_count = weight_format.count_groups(in_features), in_features // SUPERBLOCK_SIZE
    scale = magnitude / {CodeType.FP8: 448, CodeType.FP4: 6}.get(code_type, 2 ** (code_type.bits - 1))

    def draw_bytes(count: int, end: int) -> Tensor:
        size = (*leading_shape, count)
        return torch.randint(end, size, generator=generator, device=generator.device, dtype=torch.uint8)

    def draw_scales(count: int, maximum: float) -> Tensor:
        return (draw_bytes(count, 192) + 64.0) * (maximum / 256)

    codes = draw_bytes(in_features, 2**code_type.bits)
    if code_type == CodeType.FP8:
        # The codes 0x7F and 0xFF are NaN.
        codes.masked_fill_(codes & 0x7F == 0x7F, 0)
    offsets = outer_scales = outer_offsets = None
    if offset_type == OffsetType.ZERO_POINT:
        offsets = draw_bytes(group_count, 2**code_type.bits)
    if offset_type == OffsetType.MINIMUM:
        offsets, outer_offsets = draw_bytes(group_count, 64), draw_scales(superblock_count, magnitude / 64).half()
    if scale_type == ScaleType.INT8:
        scales = draw_bytes(group_count, 256 if offsets is None else 64).view(torch.int8)
        outer_scales = draw_scales(superblock_count, scale / (128 if offsets is None else 64)).half()
    elif scale_type == ScaleType.E4M3:
        scales, outer_scales = draw_scales(group_count, 448).to(torch.float8_e4m3fn), draw_scales(1, scale / 448)
    elif scale_type == ScaleType.E8M0:
        scales = (draw_scales(group_count, scale).log2().round() + 127).to(torch.uint8)
    else:
        scales = draw_scales(group_count, scale).to(getattr(torch, scale_type))
    return QuantizedWeight(weight_format, codes, scales, offsets, outer_scales, outer_offsets)
