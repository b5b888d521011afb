"""Quantizes a checkpoint's float matrices as they are read, for `--quantization`."""

import torch
from torch import Tensor

from trunkline.errors import StartupError
from trunkline.kernels.quantization.quantized_weight import QuantizedWeight
from trunkline.kernels.quantization.weight_format import IN_FEATURES_MULTIPLE, CodeType, WeightFormat
from trunkline.models.loader.matrix_transforms import Matrix, concatenate_rows, slice_columns
from trunkline.models.loader.tensor_source import TensorSource
from trunkline.models.loader.weight_specs import Shapes
from trunkline.models.quantization_scheme import QuantizationScheme

_FP8_MAX, _INT8_MAX, _INT4_LEVELS = 448, 127, 15
# The numbers of 4-bit steps that a group's range may span. Above `_INT4_LEVELS`, its extremes are clipped.
_INT4_RANGE_STEPS = (14.7, 15.3, 15.9)
# On a CPU, each thread's passes over this many weights stay in its cache.
_CPU_CHUNK_ELEMENTS = 1 << 18
_TINY = torch.finfo(torch.float32).tiny


def _quantize_fp8(x: Tensor, weight_format: WeightFormat) -> QuantizedWeight:
    scales = (x.abs().amax(1, keepdim=True) / _FP8_MAX).clamp_(min=_TINY)
    codes = (x / scales).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
    return QuantizedWeight(weight_format, codes.view(torch.uint8), scales)


def _quantize_int8(x: Tensor, weight_format: WeightFormat) -> QuantizedWeight:
    groups = x.unflatten(1, (-1, weight_format.group_size))
    scales = (groups.abs().amax(2, keepdim=True) / _INT8_MAX).half()
    values = (groups / scales.float().clamp_(min=_TINY)).round_().clamp_(-_INT8_MAX, _INT8_MAX)
    return QuantizedWeight(weight_format, values.add_(128).to(torch.uint8).flatten(1), scales.squeeze(2))


def _quantize_int4(x: Tensor, weight_format: WeightFormat) -> QuantizedWeight:
    """Round each group with several step sizes, fit a scale to each by least squares, and keep the best."""
    groups = x.reshape(-1, weight_format.group_size)
    low, high = groups.amin(1, keepdim=True).clamp_(max=0), groups.amax(1, keepdim=True).clamp_(min=0)
    span = (high - low).clamp_(min=1e-30)
    zero_points = (-low / span * _INT4_LEVELS).round_()
    min_values, max_values = -zero_points, _INT4_LEVELS - zero_points

    def round_groups(scales: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(min_values, max_values)

    best_scales, best_gains = span / _INT4_LEVELS, torch.zeros_like(span)
    for step_count in _INT4_RANGE_STEPS:
        values = round_groups(span / step_count)
        correlations = (groups * values).sum(1, keepdim=True)
        scales = correlations / values.square_().sum(1, keepdim=True).clamp_(min=1)
        # The squared error is the group's squared norm minus this gain.
        gains = scales * correlations
        best_scales, best_gains = torch.where(gains > best_gains, scales, best_scales), gains.maximum(best_gains)
    scales = best_scales.half()
    codes = round_groups(scales.float().clamp_(min=_TINY)).add_(zero_points).to(torch.uint8)
    return QuantizedWeight(
        weight_format, codes.view(x.shape), scales.view(len(x), -1), zero_points.to(torch.uint8).view(len(x), -1)
    )


_QUANTIZERS = {CodeType.FP8: _quantize_fp8, CodeType.INT8: _quantize_int8, CodeType.INT4: _quantize_int4}


def quantize_matrix(x: Tensor, weight_format: WeightFormat) -> QuantizedWeight:
    """Quantize `x` to one of the formats of `--quantization`."""
    quantize = _QUANTIZERS[weight_format.code_type]
    chunks = x.split(max(1, torch.get_num_threads() * _CPU_CHUNK_ELEMENTS // x.shape[1]) if x.is_cpu else len(x))
    weight = concatenate_rows((quantize(chunk.float(), weight_format) for chunk in chunks), len(x))
    assert isinstance(weight, QuantizedWeight)
    return weight


class QuantizingSource:
    """A `TensorSource` whose values do not depend on the ranges that are read, so shards match the whole matrix."""

    def __init__(self, source: TensorSource, shapes: Shapes, scheme: QuantizationScheme, device: torch.device) -> None:
        self._source, self._shapes, self._scheme, self._device = source, shapes, scheme, device

    def get_format(self, name: str) -> WeightFormat | None:
        is_aligned = name in self._shapes and self._shapes[name][-1] % IN_FEATURES_MULTIPLE == 0
        return self._source.get_format(name) or (self._scheme.get_format(name) if is_aligned else None)

    def read_tensor(self, name: str) -> Tensor:
        return self._source.read_tensor(name)

    def read_matrix(self, name: str, rows: slice, columns: slice, expert: int | None = None) -> Matrix:
        weight_format = self.get_format(name)
        if weight_format is None or self._source.get_format(name):
            return self._source.read_matrix(name, rows, columns, expert)
        read_columns = columns if weight_format.group_size else slice(0, self._shapes[name][-1])
        floats = self._source.read_matrix(name, rows, read_columns, expert)
        assert isinstance(floats, Tensor)
        weight = quantize_matrix(floats.to(self._device), weight_format)
        if not weight.scales.isfinite().all():
            raise StartupError(f"{name} cannot be quantized to {self._scheme.name}: a scale is not finite.")
        return weight if weight_format.group_size else slice_columns(weight, columns)
