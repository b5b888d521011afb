"""A quantized matrix on its way from a checkpoint to a backend, which packs it without changing a value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline.kernels.quantization.weight_format import FP4_VALUES, CodeType, OffsetType, ScaleType, WeightFormat


@dataclass(frozen=True)
class QuantizedWeight:
    """Every tensor is `[out_features, n]`, or `[experts, out_features, n]`."""

    format: WeightFormat
    codes: Tensor
    """uint8, with one code in each byte."""
    scales: Tensor
    """One for each group, of `format.scale_type`."""
    offsets: Tensor | None = None
    """uint8, one for each group, unless `format.offset_type` is `NONE`."""
    outer_scales: Tensor | None = None
    """fp32 with `n = 1` for `ScaleType.E4M3`, and fp16 with one for each superblock for `ScaleType.INT8`."""
    outer_offsets: Tensor | None = None
    """fp16, one for each superblock, for `OffsetType.MINIMUM`."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.codes, self.scales, self.offsets, self.outer_scales, self.outer_offsets

    def map_rows(self, transform: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Apply `transform`, which may select, reorder or zero-pad rows and experts, to every tensor."""
        return combine_weights([self], lambda tensors: transform(tensors[0]))

    def dequantize(self) -> Tensor:
        """Return the fp32 matrix. This is the definition of every `WeightFormat`."""
        code_type, group_size, scale_type, offset_type = self.format
        in_features = self.shape[-1]

        def expand_groups(x: Tensor, outer: Tensor | None = None) -> Tensor:
            x = x.float()
            if outer is not None:
                x = x * outer.float().repeat_interleave(x.shape[-1] // outer.shape[-1], -1)
            return x.repeat_interleave(group_size or in_features, -1)[..., :in_features]

        if code_type == CodeType.FP8:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif code_type == CodeType.FP4:
            values = torch.tensor(FP4_VALUES, device=self.codes.device)[self.codes.int()]
        else:
            values = self.codes.float() - (offset_type == OffsetType.NONE) * 2 ** (code_type.bits - 1)
        group_scales = torch.exp2(self.scales.float() - 127) if scale_type == ScaleType.E8M0 else self.scales
        scales = expand_groups(group_scales, self.outer_scales)
        if self.offsets is None:
            return values * scales
        offsets = expand_groups(self.offsets, self.outer_offsets)
        return (values - offsets) * scales if offset_type == OffsetType.ZERO_POINT else values * scales - offsets


def combine_weights(weights: Sequence[QuantizedWeight], combine: Callable[[list[Tensor]], Tensor]) -> QuantizedWeight:
    """Combine the corresponding tensors of `weights`, which have one format, with a function such as `torch.cat`."""
    (weight_format,) = {weight.format for weight in weights}
    codes, scales, *optional = (
        [tensor for tensor in tensors if tensor is not None]
        for tensors in zip(*(weight.tensors for weight in weights), strict=True)
    )
    return QuantizedWeight(
        weight_format, combine(codes), combine(scales), *(combine(tensors) if tensors else None for tensors in optional)
    )
