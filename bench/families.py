"""Compares batched throughput with transformers on mid-sized random models of the newer families.

python -m bench.families [--families gemma3,qwen3_5]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bench.common.report import RESULTS_DIRECTORY, Report, Row
from bench.gpu_suite.engine_benchmarks import make_prompts
from testing.random_models import BASE_CONFIG, FAMILY_CONFIGS
from trunkline import Engine, SamplingParams
from trunkline.worker.backend_selection import select_device

_BATCH_SIZE, _RESPONSE_TOKENS, _POOL_BYTES = 16, 64, 1 << 30
# The prefix and suffix length of each prompt. There are four prefixes, none of them cached.
_WORKLOADS = {"distinct": (0, 256), "documents": (512, 32)}
_MID_SIZED_CONFIG = {
    "vocab_size": 32_000, "vocab_size_per_layer_input": 32_000, "hidden_size": 768, "intermediate_size": 2048,
    "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64, "global_head_dim": 128, "sliding_window": 128,
    "num_experts": 32, "num_local_experts": 32, "num_experts_per_tok": 4, "top_k_experts": 4,
    "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256,
    "linear_num_key_heads": 6, "linear_num_value_heads": 12, "linear_key_head_dim": 64, "linear_value_head_dim": 64,
}  # fmt: skip


def _make_mid_sized_model(name: str) -> Any:
    model_type, tiny_config = FAMILY_CONFIGS[name]
    settings: dict[str, Any] = {
        key: _MID_SIZED_CONFIG.get(key, value) for key, value in (BASE_CONFIG | tiny_config).items()
    } | {"num_hidden_layers": 12}
    if layer_types := settings.get("layer_types"):
        settings["layer_types"] = ([layer_types[0]] * 3 + ["full_attention"]) * 3
    if name == "gpt_oss":
        settings["intermediate_size"] = _MID_SIZED_CONFIG["moe_intermediate_size"]
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings), dtype=torch.bfloat16).eval()


def _measure_throughputs(
    generators: list[Callable[[list[list[int]], int], object]], workload: str, round_count: int
) -> list[float]:
    """Return each generator's median tokens per second. Runs are interleaved, so that drift affects all equally."""
    rates: list[list[float]] = [[] for _ in generators]
    for generate in generators:
        generate(make_prompts(2, 0, 40, _MID_SIZED_CONFIG["vocab_size"]), 2)
    for _ in range(round_count):
        prompts = make_prompts(_BATCH_SIZE, *_WORKLOADS[workload], _MID_SIZED_CONFIG["vocab_size"], 4)
        for generate, samples in zip(generators, rates, strict=True):
            start = time.perf_counter()
            generate(prompts, _RESPONSE_TOKENS)
            samples.append(_BATCH_SIZE * _RESPONSE_TOKENS / (time.perf_counter() - start))
    return [*map(statistics.median, rates)]


def _compare_throughput(name: str, peer_dtype: str, round_count: int) -> Iterator[Row]:
    model = _make_mid_sized_model(name)
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        engine = Engine(
            directory, device="cpu", max_model_len=1024, kv_cache_size=_POOL_BYTES, speculative_method="none"
        )
    # A long-running server has already faulted its pages in. The allocator under transformers also reuses its pages.
    engine.core.runner.cache.prefault_pages(_POOL_BYTES)

    def run_trunkline(prompts: list[list[int]], tokens: int) -> None:
        engine.generate(prompts, SamplingParams(tokens, temperature=0, ignore_eos=True))

    def run_transformers(prompts: list[list[int]], tokens: int) -> None:
        ids = torch.tensor(prompts)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False, pad_token_id=0)

    # With fp32, transformers is about half as fast on a CPU that has bf16 instructions, and faster on other CPUs.
    model.to(getattr(torch, peer_dtype))
    for workload in _WORKLOADS:
        trunkline_rate, transformers_rate = _measure_throughputs(
            [run_trunkline, run_transformers], workload, round_count
        )
        million_parameters = model.num_parameters() // 10**6
        yield {
            "family": name.ljust(12),
            "million_parameters": million_parameters,
            "workload": workload.ljust(10),
            "trunkline": trunkline_rate,
            "transformers": transformers_rate,
            "lead": trunkline_rate / transformers_rate,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", default=",".join(FAMILY_CONFIGS))
    parser.add_argument("--peer-dtype", default="bfloat16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "families.json")
    args = parser.parse_args()
    rows = (row for name in args.families.split(",") for row in _compare_throughput(name, args.peer_dtype, args.rounds))
    report = Report(args.output, select_device("cpu"))
    report.data |= {"peer_dtype": args.peer_dtype, "rounds": args.rounds}
    report.write_section("output_tokens_per_s", rows)


if __name__ == "__main__":
    main()
