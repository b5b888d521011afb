"""Measures the memory bandwidth and matrix throughput that kernels are compared with."""

import math
from dataclasses import dataclass

import torch

from trunkline.kernels.ops import Ops
from trunkline.worker.autotune.timing import measure_callable, measure_ops


@dataclass(frozen=True)
class HardwarePeaks:
    """The best that PyTorch or our own linear layer reaches, per second."""

    bytes: float
    flops: float


def _time_fastest_matmul(ops: Ops, rows: int, size: tuple[int, int], dtype: torch.dtype) -> float:
    weight = torch.empty(size, dtype=ops.precision.weights, device=ops.device).normal_()
    x = torch.randn(rows, size[1], device=ops.device).to(dtype)
    out, layer = x.new_empty(rows, size[0], dtype=ops.precision.activations), ops.pack_weight(weight)
    trunkline_seconds = measure_ops(ops, lambda _: ops.run_linear(x, layer, out), 1).seconds
    if rows == 1:
        floats = weight.view(torch.float32)
        return min(trunkline_seconds, measure_callable(floats.sum, ops.device).seconds)
    weight = weight.to(dtype)
    return min(trunkline_seconds, measure_callable(lambda: x @ weight.T, ops.device).seconds)


def measure_peaks(ops: Ops) -> HardwarePeaks:
    on_gpu, precision = ops.device.type == "cuda", ops.precision
    streamed_shape, matrix_size = ((1 << 18, 4096), 8192) if on_gpu else ((1 << 17, 1024), 768)
    read_seconds = _time_fastest_matmul(ops, 1, streamed_shape, precision.linear_inputs)
    matmul_seconds = _time_fastest_matmul(ops, matrix_size, (matrix_size, matrix_size), precision.linear_inputs)
    read_bytes = math.prod(streamed_shape) * precision.weights.itemsize
    return HardwarePeaks(read_bytes / read_seconds, 2 * matrix_size**3 / matmul_seconds)
