"""Runs products with quantized matrices, each in the way that is selected for its shape and row count."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from trunkline.kernels.ops import Activation, Linear
from trunkline.kernels.triton.configs import Gpu
from trunkline.kernels.triton.launch import Launch
from trunkline.kernels.triton.quantized import configs
from trunkline.kernels.triton.quantized.configs import LibraryMatmul, MatmulConfig, QuantizedConfig, QuantizedKey
from trunkline.kernels.triton.quantized.conversion import make_dequantize_launch, make_quantize_rows_launch
from trunkline.kernels.triton.quantized.matmul import MatmulWorkspace, make_quantized_matmul_launch

# Slices of a matrix or of the activations have a multiple of this many rows, which keeps them aligned.
_SLICE_MULTIPLE = 128


class QuantizedRunner:
    """The tuner fills `configs`. An absent key means the default configuration."""

    def __init__(self, device: torch.device, gpu: Gpu, submit_launch: Callable[[Launch], None]) -> None:
        self.configs: dict[QuantizedKey, QuantizedConfig] = {}
        self._device, self._gpu, self._submit_launch = device, gpu, submit_launch

    @cached_property
    def _workspace(self) -> MatmulWorkspace:
        """It is allocated by the warm-up's first product, before any graph is captured."""
        return MatmulWorkspace(
            torch.empty(configs.WORKSPACE_BYTES // 4, dtype=torch.float32, device=self._device),
            torch.zeros(configs.MAX_SPLIT_TILES, dtype=torch.int32, device=self._device),
            torch.arange(32, dtype=torch.int32, device=self._device),
        )

    def get_config(self, layer: Linear, inputs: int, row_count: int, *, gated: bool) -> QuantizedConfig:
        assert layer.format
        expert_count = len(layer.weight) if layer.weight.dim() == 3 else 0
        limits = configs.EXPERT_ROW_LIMITS if expert_count else configs.ROW_LIMITS
        max_rows = limits[bisect_left(limits[:-1], row_count / max(1, expert_count))]
        shape = (layer.weight.shape[-2], inputs, layer.bias is not None, gated)
        key = QuantizedKey(layer.format, *shape, max_rows, expert_count)
        if key not in self.configs:
            self.configs[key] = configs.list_quantized_configs(self._gpu, key)[0]
        return self.configs[key]

    def run_kernel(
        self,
        x: Tensor,
        layer: Linear,
        out: Tensor,
        activation: Activation | None,
        config: MatmulConfig,
        routing: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self._submit_launch(make_quantized_matmul_launch(x, layer, out, activation, config, self._workspace, routing))

    def run_library_matmul(self, x: Tensor, layer: Linear, out: Tensor, method: LibraryMatmul) -> None:
        (self._run_fp8_matmul if method == LibraryMatmul.FP8 else self._run_dequantized_matmul)(x, layer, out)

    def _run_dequantized_matmul(self, x: Tensor, layer: Linear, out: Tensor) -> None:
        inputs, buffer = x.shape[1], self._workspace.partial_sums.view(x.dtype)
        slice_size = _get_slice_size(out.shape[1], len(buffer) // inputs)
        for start in range(0, out.shape[1], slice_size):
            columns = out[:, start : start + slice_size]
            weight = buffer[: columns.shape[1] * inputs].view(-1, inputs)
            self._submit_launch(make_dequantize_launch(layer, start, weight))
            if layer.bias is None:
                torch.mm(x, weight.T, out=columns)
            else:
                torch.addmm(layer.bias[start : start + slice_size], x, weight.T, out=columns)

    def _run_fp8_matmul(self, x: Tensor, layer: Linear, out: Tensor) -> None:
        inputs, buffer = x.shape[1], self._workspace.partial_sums
        slice_size = _get_slice_size(len(x), buffer.nbytes // (inputs + 4))
        (words,) = layer.scales
        assert words is not None
        for rows, target in zip(x.split(slice_size), out.split(slice_size), strict=True):
            scales = buffer[: len(rows), None]
            codes = buffer[slice_size:].view(torch.float8_e4m3fn)[: rows.numel()].view(-1, inputs)
            self._submit_launch(make_quantize_rows_launch(rows, codes, scales))
            operands = (codes, layer.weight.view(codes.dtype).T, scales, words.view(torch.float32), layer.bias)
            if target.is_contiguous():
                torch._scaled_mm(*operands, out_dtype=out.dtype, use_fast_accum=True, out=target)
            else:
                target.copy_(torch._scaled_mm(*operands, out_dtype=out.dtype, use_fast_accum=True))


def _get_slice_size(row_count: int, capacity: int) -> int:
    """Return the size of the fewest slices that are about equal and have at most `capacity` rows."""
    unit_count = -(-row_count // _SLICE_MULTIPLE)
    slice_count = -(-unit_count // (capacity // _SLICE_MULTIPLE))
    return -(-unit_count // slice_count) * _SLICE_MULTIPLE
