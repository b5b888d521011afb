"""Checks and times the kernels for quantized weights, in every published format."""

import copy
import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from bench.common.report import Row
from bench.gpu_suite.ceilings import measure_peaks
from bench.gpu_suite.correctness import run_check
from testing.weight_formats import WEIGHT_FORMATS
from trunkline.config.engine_options import EngineOptions
from trunkline.kernels.ops import SILU, Activation, Linear, Ops
from trunkline.kernels.quantization.weight_format import WeightFormat
from trunkline.kernels.triton.quantized import configs
from trunkline.models.config import MoeSpec
from trunkline.worker.autotune.kernel_checks import check_experts, make_random_tensor, make_scaled_weight
from trunkline.worker.autotune.quantized_checks import check_quantized_embedding, check_quantized_linear
from trunkline.worker.autotune.timing import CACHE_FLUSH_BYTES, measure_ops
from trunkline.worker.backend_selection import select_ops

_REPEAT_COUNT = 200


def _list_formats(small: bool) -> dict[str, WeightFormat]:
    return {"Q4_K": WEIGHT_FORMATS["Q4_K"]} if small else WEIGHT_FORMATS


def _select_checked_ops(device: torch.device, dtype: str) -> Ops:
    """The CPU's kernels round activations to 8 bits, which these checks do not allow, so the reference stands in."""
    kernels = "triton" if device.type == "cuda" else "reference"
    return select_ops(EngineOptions(device=str(device), dtype=dtype, kernels=kernels), None)


def _select_candidates(ops: Any, key: configs.QuantizedKey) -> Iterator[str]:
    """Select each of the tuner's candidates in turn, and yield its name. A CPU has only one way."""
    if ops.device.type != "cuda":
        yield "default"
        return
    for candidate in configs.list_quantized_configs(ops.gpu, key):
        ops.quantized.configs[key] = candidate
        is_kernel = isinstance(candidate, configs.MatmulConfig)
        yield " ".join(map(str, vars(candidate).values())) if is_kernel else str(candidate)
    del ops.quantized.configs[key]


def _check_repeatability(ops: Ops, layer: Linear, outputs: int, inputs: int) -> float:
    """Launch products back to back on alternating inputs, so that a stale partial sum changes a result."""
    x = make_random_tensor(ops, ops.precision.linear_inputs, 2, 8, inputs)
    out = x.new_empty(_REPEAT_COUNT, 8, outputs, dtype=ops.precision.activations)
    measure_ops(ops, lambda index: ops.run_linear(x[index % 2], layer, out[index]), _REPEAT_COUNT)
    assert torch.equal(out[2:], out[:-2]) and not torch.equal(out[0], out[1]), "repeated products differ"
    return 0.0


def check_formats(device: torch.device, *, small: bool) -> Iterator[Row]:
    """The shape has too few tiles for a GPU, so that the products of few rows are split."""
    outputs, inputs = (32, 256) if small else (1040, 2816)
    for dtype, (name, weight_format) in itertools.product(("bfloat16", "float16"), _list_formats(small).items()):
        ops = _select_checked_ops(device, dtype)
        weight, label = make_scaled_weight(ops, weight_format, outputs, inputs), f"{dtype} {name}"
        yield run_check(f"{label} embedding", partial(check_quantized_embedding, ops, weight))
        repeat_products = partial(_check_repeatability, ops, ops.pack_weight(weight), outputs, inputs)
        yield run_check(f"{label} repeated", repeat_products)
        for max_rows in (8, 64, 256) if dtype == "bfloat16" else ():
            gated = max_rows == 64
            check = partial(check_quantized_linear, ops, weight, max_rows - 3, bias=True)
            key = configs.QuantizedKey(weight_format, outputs, inputs, True, gated, max_rows)
            for candidate in _select_candidates(ops, key):
                activation = SILU if gated else None
                yield run_check(f"{label}, {max_rows - 3} rows: {candidate}", partial(check, activation=activation))
        check = partial(check_quantized_linear, ops, weight, 5, bias=False, activation=None)
        yield run_check(f"{label}, 5 rows", check)
    ops = _select_checked_ops(device, "bfloat16")
    mixtures = {
        "MXFP4": (2880, MoeSpec(32, 4, 2880, has_bias=True), Activation(1.702, 0, 7, 1)),
        "block FP8": (2048, MoeSpec(128, 8, 768), SILU),
    }
    for (name, arguments), row_count in itertools.product(mixtures.items(), (3,) if small else (3, 300, 1100)):
        shape = (64, MoeSpec(4, 2, 32), SILU) if small else arguments
        check = partial(check_experts, ops, row_count, *shape, formats=(WEIGHT_FORMATS[name],) * 2)
        yield run_check(f"{name} experts, {row_count} rows", check)


def _copy_past_cache(layer: Linear, small: bool) -> list[Linear]:
    count = 1 if small else math.ceil(CACHE_FLUSH_BYTES / layer.weight.nbytes)
    return [copy.deepcopy(layer) for _ in range(count)]


def _time_product(ops: Ops, layers: list[Linear], row_count: int, outputs: int, inputs: int) -> float:
    x = make_random_tensor(ops, ops.precision.linear_inputs, row_count, inputs)
    out = x.new_empty(row_count, outputs, dtype=ops.precision.activations)
    return measure_ops(ops, lambda index: ops.run_linear(x, layers[index], out), len(layers)).seconds


def sweep_formats(device: torch.device, *, small: bool) -> Iterator[Row]:
    """Time every candidate on the down projection of Llama-3.1-8B, beside the same product in 16 bits."""
    ops, shape = select_ops(EngineOptions(device=str(device)), None), (32, 256) if small else (4096, 14_336)
    peak_bytes = math.nan if small else measure_peaks(ops).bytes
    row_counts = {1: 8} if small else {1: 8, 32: 32, 256: 256, 4096: 2048}
    layers = _copy_past_cache(ops.pack_weight(make_random_tensor(ops, ops.precision.weights, *shape)), small)
    baselines = {row_count: _time_product(ops, layers, row_count, *shape) for row_count in row_counts}
    for name, weight_format in _list_formats(small).items():
        layers = _copy_past_cache(ops.pack_weight(make_scaled_weight(ops, weight_format, *shape)), small)
        weight_bytes = shape[0] * weight_format.count_row_bytes(shape[1])
        for row_count, max_rows in row_counts.items():
            key = configs.QuantizedKey(weight_format, *shape, False, False, max_rows)
            for candidate in _select_candidates(ops, key):
                seconds = _time_product(ops, layers, row_count, *shape)
                yield {
                    "format": name.ljust(10),
                    "rows": row_count,
                    "candidate": candidate.ljust(34),
                    "us": seconds * 1e6,
                    "of_bandwidth": None if small else weight_bytes / seconds / peak_bytes,
                    "vs_16_bit": baselines[row_count] / seconds,
                }
