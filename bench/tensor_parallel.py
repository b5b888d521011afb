"""Measures each tensor-parallel rank's share of the weights, and the host work that the ranks add to a step.

python -m bench.tensor_parallel [--sizes 2,4,8]

The step runs no model, as in the GPU suite's `host` stage. Times are CPU time, so they hold with more ranks than cores.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from bench.common.report import RESULTS_DIRECTORY, Report, Row
from bench.gpu_suite.engine_benchmarks import (
    LLAMA_3_1_8B,
    cancel_all_requests,
    make_config_directory,
    make_prompts,
    start_decoding,
)
from bench.gpu_suite.host_overhead import _VOCAB_SIZE, _StubOps
from trunkline.config.engine_options import EngineOptions
from trunkline.engine import factory
from trunkline.engine.core import EngineCore
from trunkline.models.config_parser import parse_config
from trunkline.models.sharding import list_tensor_parallel_sizes, shard_config
from trunkline.worker.memory_plan import list_rank_specs

LLAMA_3_1_70B = LLAMA_3_1_8B | {
    **{"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "max_position_embeddings": 131_072,
}
_QWEN3_30B_A3B = {
    **{"model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048, "num_hidden_layers": 48},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
_SMOLLM2_135M = {
    **{"model_type": "llama", "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536},
    **{"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}
_MODELS: dict[str, dict[str, Any]] = {
    "SmolLM2-135M": _SMOLLM2_135M,
    "Llama-3.1-70B": LLAMA_3_1_70B,
    "Qwen3-30B-A3B": _QWEN3_30B_A3B,
    "gpt-oss-120b": {"model_type": "gpt_oss"},
    "Gemma 4 E2B": {"model_type": "gemma4_text"},
}
_SEQUENCE_COUNT, _CONTEXT_LENGTH, _STEP_COUNT = 64, 8192, 256
_DEVICE_STEP_SECONDS = 0.003
_build_worker = factory._build_worker


def _compute_weight_shares() -> Iterator[Row]:
    """Give the largest rank's bytes as a multiple of the whole model's bytes divided by the size."""
    for name, settings in _MODELS.items():
        for quantization in (None, "int4"):
            config, shares = parse_config(settings, quantization), {}
            whole_bytes = list_rank_specs(config)[0].count_weight_bytes(2)
            for size in list_tensor_parallel_sizes(config, 8)[1:]:
                rank_bytes = max(spec.count_weight_bytes(2) for spec in list_rank_specs(shard_config(config, 0, size)))
                shares[size] = rank_bytes * size / whole_bytes
            columns = {f"size_{size}": shares.get(size) for size in (2, 3, 4, 8)}
            yield {"model": name.ljust(14), "weights": quantization or "16-bit", **columns}


def build_stub_worker(*arguments: Any) -> factory.Worker:
    with patch.object(factory, "select_ops", lambda *_: _StubOps(torch.device("cpu"), torch.float32)):
        return _build_worker(*arguments)


def _start_stub_engine(size: int) -> EngineCore:
    layer = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 16, "head_dim": 32}
    with (
        make_config_directory(LLAMA_3_1_8B | layer | {"vocab_size": _VOCAB_SIZE}) as directory,
        patch.object(factory, "_build_worker", build_stub_worker),
    ):
        options = EngineOptions(directory, load_format="dummy", device="cpu", tensor_parallel_size=size)
        options.graphs, options.overlap, options.speculative_method = True, True, "none"
        options.max_num_seqs, options.max_num_batched_tokens = _SEQUENCE_COUNT, 8192
        # Each token has 2 KiB of KV, which the ranks divide.
        options.kv_cache_size = _SEQUENCE_COUNT * (_CONTEXT_LENGTH + 1024) * 2048 // size
        return factory.start_engine(options)


def _time_step(core: EngineCore) -> float:
    start = time.thread_time()
    core.step()
    milliseconds = (time.thread_time() - start) * 1e3
    # As beside a GPU, rank 0 spins until the step completes, and the followers go back to sleep.
    while time.thread_time() < start + _DEVICE_STEP_SECONDS:
        pass
    return milliseconds


def _measure_host_work(sizes: list[int]) -> Iterator[Row]:
    """Alternate the steps of one rank and of a group, so that both are timed under the same conditions."""
    baseline = _start_stub_engine(1)
    for size in sizes:
        cores = (baseline, _start_stub_engine(size))
        for prefix_length in (0, _CONTEXT_LENGTH - 512):
            prompts = make_prompts(_SEQUENCE_COUNT, prefix_length, _CONTEXT_LENGTH - prefix_length, _VOCAB_SIZE, 4)
            for core in cores:
                start_decoding(core, prompts)
            samples = [[*map(_time_step, cores)] for _ in range(_STEP_COUNT)]
            for core in cores:
                cancel_all_requests(core)
            baseline_ms, group_ms = map(statistics.median, zip(*samples, strict=True))
            yield {
                "size": size,
                "traffic": "4 prefixes" if prefix_length else "distinct  ",
                "one_rank_ms": baseline_ms,
                "rank_0_ms": group_ms,
                "extra_ms": group_ms - baseline_ms,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", default="2,4,8", help="the sizes whose host work is measured")
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "tensor-parallel.json")
    args = parser.parse_args()
    torch.set_num_threads(1)
    report = Report(args.output, torch.device("cpu"))
    report.write_section("weight_shares", _compute_weight_shares())
    report.write_section("host_work", _measure_host_work([*map(int, args.sizes.split(","))]))


if __name__ == "__main__":
    # A follower imports `build_stub_worker` by the name of its module, which must therefore not be `__main__`.
    from bench import tensor_parallel

    tensor_parallel.main()
