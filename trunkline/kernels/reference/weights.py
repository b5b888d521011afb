"""Holds the reference backend's weights. A quantized weight stays quantized, and is decoded for each product."""

import torch
from torch import Tensor

from trunkline.kernels.ops import Linear
from trunkline.kernels.quantization.quantized_weight import QuantizedWeight


def pack_weight(
    weight: Tensor | QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype
) -> Linear:
    # The copies release the checkpoint's mapped pages.
    bias = None if bias is None else bias.to(device, dtype, copy=True)
    if isinstance(weight, Tensor):
        return Linear(weight.to(device, dtype, copy=True), bias)
    weight = weight.map_rows(lambda x: x.to(device, copy=True))
    codes = weight.codes
    if weight.format.code_type.bits == 4:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    return Linear(codes, bias, weight.format, weight.tensors[1:])


def unpack_weight(layer: Linear, dtype: torch.dtype, index: Tensor | int | slice = slice(None)) -> Tensor:
    """Return the rows, or the expert, at `index` of the layer's weight as floats. Codes are decoded to `dtype`."""
    codes = layer.weight[index]
    if layer.format is None:
        return codes
    if layer.format.code_type.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
    scales, *optional = (None if x is None else x[index] for x in layer.scales)
    assert scales is not None
    return QuantizedWeight(layer.format, codes, scales, *optional).dequantize().to(dtype)
