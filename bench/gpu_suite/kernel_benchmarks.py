"""Microbenchmarks of every kernel but attention, each beside the same op in plain PyTorch."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from bench.common.report import Row
from bench.gpu_suite.attention_sweep import LLAMA_8B, SMOL_135M
from bench.gpu_suite.ceilings import HardwarePeaks, measure_peaks
from bench.gpu_suite.tuning import load_tuned_ops
from trunkline.kernels.ops import Ops, SamplingMetadata
from trunkline.kernels.reference.ops import apply_rope
from trunkline.worker.autotune.attention_case import FORMATS, AttentionCase, HeadConfig, PrefixTree
from trunkline.worker.autotune.timing import CACHE_FLUSH_BYTES, measure_callable, measure_ops, repeat_calls

# (heads, hidden, inner, vocabulary, row counts)
_SHAPES = {
    "cuda": (LLAMA_8B, 4096, 14336, 128_256, (1, 64, 4096)),
    "cpu": (SMOL_135M, 576, 1536, 49_152, (1, 16, 256)),
    "small": (HeadConfig(1, 4, 32), 64, 96, 500, (3,)),
}
_CALL_COUNT = 16


class _KernelBenchmarks:
    def __init__(self, ops: Ops, peaks: HardwarePeaks) -> None:
        self.ops, self.peaks = ops, peaks

    def make_random_tensor(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.ops.device).to(dtype)

    def measure_kernel(
        self,
        kernel: str,
        row_count: int,
        run_kernel: Callable[[int], object],
        run_baseline: Callable[[int], object],
        bytes_moved: int,
        flops: int = 0,
        call_count: int = _CALL_COUNT,
    ) -> Row:
        timing = measure_ops(self.ops, run_kernel, call_count)
        return {
            "kernel": kernel.ljust(18),
            "rows": row_count,
            "us": timing.seconds * 1e6,
            "spread": timing.spread,
            "of_bandwidth": bytes_moved / timing.seconds / self.peaks.bytes,
            "of_flops": flops / timing.seconds / self.peaks.flops if flops else None,
            "vs_pytorch": measure_callable(repeat_calls(run_baseline, call_count), self.ops.device, call_count).seconds
            / timing.seconds,
        }

    def measure_linear(self, row_count: int, inputs: int, outputs: int, gated: bool) -> Row:
        ops, precision = self.ops, self.ops.precision
        weight = self.make_random_tensor(precision.weights, outputs * (1 + gated), inputs)
        weights = [weight.clone() for _ in range(min(256, math.ceil(CACHE_FLUSH_BYTES / weight.nbytes)))]
        layers = [ops.pack_weight(copy, gated=gated) for copy in weights]
        x = self.make_random_tensor(precision.linear_inputs, row_count, inputs)
        out, cast_input = (
            self.make_random_tensor(precision.linear_inputs if gated else precision.activations, row_count, outputs),
            x.to(weight.dtype),
        )

        def run_baseline(index: int) -> Tensor:
            y = functional.linear(cast_input, weights[index])
            return functional.silu(y[:, :outputs]) * y[:, outputs:] if gated else y

        op = ops.run_gated_linear if gated else ops.run_linear
        bytes_moved, flops = weight.nbytes + x.nbytes + out.nbytes, 2 * row_count * weight.numel()
        return self.measure_kernel(
            op.__name__,
            row_count,
            lambda index: op(x, layers[index], out),
            run_baseline,
            bytes_moved,
            flops,
            len(weights),
        )

    def measure_add_norm(self, row_count: int, width: int) -> Row:
        residual, hidden_states = (
            self.make_random_tensor(self.ops.precision.activations, row_count, width) for _ in range(2)
        )
        weight, out = (
            self.make_random_tensor(torch.float32, width),
            self.make_random_tensor(self.ops.precision.linear_inputs, row_count, width),
        )
        cast_input = weight.to(residual.dtype)
        return self.measure_kernel(
            "add_norm",
            row_count,
            lambda _: self.ops.fused_add_rms_norm(residual, hidden_states, weight, 1e-5, out),
            lambda _: functional.rms_norm(residual.add_(hidden_states), (width,), cast_input, 1e-5),
            3 * residual.nbytes + out.nbytes,
        )

    def measure_write_kv(self, row_count: int, heads: HeadConfig, name: str) -> Row:
        case = AttentionCase(self.ops, heads, FORMATS[name], PrefixTree(((1, row_count),), row_counts=(row_count,)))
        qkv = self.make_random_tensor(
            self.ops.precision.activations,
            row_count,
            heads.num_kv_heads * (heads.num_queries_per_kv + 2),
            heads.head_dim,
        )
        rope, slot_mapping = self.make_random_tensor(torch.float32, row_count, heads.head_dim), case.slot_mapping
        plain_cache, positions = qkv[:, -2 * heads.num_kv_heads :].clone(), slot_mapping.positions.long()

        def run_baseline(_: int) -> None:
            """RoPE and a scatter, with no quantization."""
            rotated = apply_rope(qkv[:, : -heads.num_kv_heads], rope[positions]).to(qkv.dtype)
            plain_cache[positions] = torch.cat(
                [rotated[:, -heads.num_kv_heads :], qkv[:, -heads.num_kv_heads :]], dim=1
            )

        write = partial(self.ops.write_kv, qkv, rope, None, slot_mapping, case.cache.layers[0], case.queries)
        return self.measure_kernel(
            f"write_kv {name}",
            row_count,
            lambda _: write(),
            run_baseline,
            qkv.nbytes + case.queries.nbytes + case.distinct_bytes,
        )

    def measure_sample(self, row_count: int, vocab_size: int, name: str, settings: tuple[float, ...]) -> Row:
        original, device = 3 * self.make_random_tensor(torch.float32, row_count, vocab_size), self.ops.device
        logits, row_indices = original.clone(), torch.arange(row_count, dtype=torch.int32, device=device)
        sampling, out = (
            SamplingMetadata(torch.tensor([settings] * row_count, device=device), row_indices),
            row_indices.clone(),
        )

        def run_kernel(_: int) -> None:
            # Sampling may overwrite its input, so the time includes a copy.
            self.ops.gather_rows(original, row_indices, logits)
            self.ops.sample_tokens(logits, sampling, out)

        def run_baseline(_: int) -> Tensor:
            weights = original.clone().softmax(1) if settings[0] else original.clone()
            if settings[2] < 1:
                weights = weights.sort(descending=True).values
                weights *= weights.cumsum(1) - weights < settings[2]
            return (weights / torch.empty_like(weights).exponential_() if settings[0] else weights).argmax(1)

        return self.measure_kernel(
            f"sample {name}", row_count, run_kernel, run_baseline, 3 * logits.nbytes, call_count=1
        )


def sweep_row_kernels(device: torch.device, *, small: bool) -> Iterator[Row]:
    ops = load_tuned_ops(device)
    bench = _KernelBenchmarks(ops, measure_peaks(ops))
    heads, hidden_size, intermediate_size, vocab_size, row_counts = _SHAPES["small" if small else device.type]
    for row_count in row_counts:
        yield bench.measure_linear(row_count, intermediate_size, hidden_size, gated=False)
        yield bench.measure_linear(row_count, hidden_size, intermediate_size, gated=True)
        yield bench.measure_add_norm(row_count, hidden_size)
        yield from (bench.measure_write_kv(row_count, heads, name) for name in FORMATS)
    for row_count in row_counts[:2]:
        for name, settings in (
            ("greedy", (0, 0, 1, 0.0)),
            ("plain", (1, 0, 1, 0.0)),
            ("top-p", (1, 0, 0.9, 0)),
            ("top-k, p", (0.7, 20, 0.8, 0)),
        ):
            yield bench.measure_sample(row_count, vocab_size, name, settings)
