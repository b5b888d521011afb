"""Whole-engine steps on Llama-3.1-8B's shape with random weights, and transformers' on the same prompts."""

import gc
import itertools
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bench.common.report import Row
from bench.gpu_suite.profiling import profile_kernels
from testing.random_models import BASE_CONFIG, FAMILY_CONFIGS
from trunkline.config.engine_options import EngineOptions
from trunkline.engine.core import EngineCore
from trunkline.engine.factory import start_engine
from trunkline.protocol.request import Request, SamplingParams

LLAMA_3_1_8B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16_384,
    "rope_theta": 500_000.0,
    "eos_token_id": None,
}
_TIMED_STEPS = 40
# Qwen3's defaults.
_SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
_ids = itertools.count()


@contextmanager
def make_config_directory(config: dict[str, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "config.json").write_text(json.dumps(config))
        yield directory


def make_prompts(
    prompt_count: int, prefix_length: int, suffix_length: int, vocab_size: int, prefix_count: int = 1
) -> list[list[int]]:
    rng = random.Random(next(_ids))
    prefixes = [rng.choices(range(vocab_size), k=prefix_length) for _ in range(prefix_count)]
    return [
        prefixes[index % prefix_count] + rng.choices(range(vocab_size), k=suffix_length)
        for index in range(prompt_count)
    ]


def submit_request(core: EngineCore, prompt: list[int], max_tokens: int, **sampling: Any) -> int:
    params = replace(SamplingParams(max_tokens, temperature=0, ignore_eos=True), **sampling)
    core.add_request(Request(sequence_id := next(_ids), prompt, core.info.resolve_params(prompt, params, "prompt")))
    return sequence_id


def start_decoding(core: EngineCore, prompts: list[list[int]], **sampling: Any) -> list[int]:
    """Step until every prompt has produced three tokens, and return the sequence ids."""
    ids = [submit_request(core, prompt, core.info.max_model_len, **sampling) for prompt in prompts]
    tokens = Counter[int]()
    while min(tokens[sequence_id] for sequence_id in ids) < 3:
        tokens.update(event.sequence_id for event in core.step())
    return ids


def cancel_all_requests(core: EngineCore) -> None:
    for sequence_id in [*core.scheduler.running, *core.scheduler.waiting]:
        core.cancel_sequence(sequence_id)
    while core.has_work:
        core.step()


def _profile_on_gpu(core: EngineCore, run: Callable[[], object], repeats: int) -> dict[str, float]:
    return profile_kernels(run, repeats) if core.runner.cache.device.type == "cuda" else {}


def time_decoding(core: EngineCore, prompts: list[list[int]], **sampling: Any) -> Row:
    start_decoding(core, prompts, **sampling)
    start = time.perf_counter()
    token_count = sum(len(core.step()) for _ in range(_TIMED_STEPS))
    seconds = time.perf_counter() - start
    assert token_count == _TIMED_STEPS * len(prompts), "not every sequence was decoding"
    row = {"ms": seconds / _TIMED_STEPS * 1e3, "kernels_us": _profile_on_gpu(core, core.step, 4)}
    cancel_all_requests(core)
    return row


def time_first_tokens(core: EngineCore, prompts: list[list[int]]) -> Row:
    """The first prompt warms up, the last is profiled, and the rest give the median time to the first token."""

    def time_prompt() -> float:
        start, sequence_id = time.perf_counter(), submit_request(core, prompts.pop(), 1)
        while all(output.sequence_id != sequence_id for output in core.step()):
            pass
        return (time.perf_counter() - start) * 1e3

    milliseconds = [time_prompt() for _ in prompts[1:]]
    return {"ms": statistics.median(milliseconds[1:]), "kernels_us": _profile_on_gpu(core, time_prompt, 1)}


def get_workload(small: bool) -> tuple[dict[str, Any], int, int, int]:
    """Return the config, the batch size, the shared prefix's length and each sequence's own length."""
    return (BASE_CONFIG | {"model_type": "llama"}, 4, 256, 16) if small else (LLAMA_3_1_8B, 64, 8192, 500)


def start_random_engine(
    device: torch.device, *, small: bool, config: dict[str, Any] | None = None, **options: Any
) -> EngineCore:
    options.setdefault("speculative_method", "none")
    with make_config_directory(config or get_workload(small)[0]) as directory:
        return start_engine(EngineOptions(directory, load_format="dummy", device=str(device), **options))


def _time_cases(core: EngineCore, small: bool, *, with_variants: bool) -> Iterator[tuple[str, Row]]:
    (_, batch_size, prefix_length, suffix_length), vocab_size = get_workload(small), core.info.vocab_size
    yield "batch 1, top-k and top-p", time_decoding(core, make_prompts(1, 0, suffix_length, vocab_size), **_SAMPLED)
    yield (
        f"{batch_size} on one prefix of {prefix_length}",
        time_decoding(core, make_prompts(batch_size, prefix_length, suffix_length, vocab_size)),
    )
    yield f"cold prefill of {prefix_length}", time_first_tokens(core, make_prompts(5, 0, prefix_length, vocab_size))
    if with_variants:
        yield "batch 1, greedy", time_decoding(core, make_prompts(1, 0, suffix_length, vocab_size))
        shared = make_prompts(batch_size, prefix_length, suffix_length, vocab_size)
        yield f"{batch_size} on one prefix, top-k and top-p", time_decoding(core, shared, **_SAMPLED)
        turns = make_prompts(6, prefix_length, 3 * suffix_length // 5, vocab_size)
        yield (
            f"agent's turn: {3 * suffix_length // 5} new tokens after {prefix_length}",
            time_first_tokens(core, turns),
        )


def measure_steps(device: torch.device, *, small: bool) -> Iterator[Row]:
    """A decoding case gives the time of a step, and the others the time to the first token."""
    for index, (kv, share) in enumerate((("auto", True), ("q8", True), ("q4", True), ("auto", False))):
        options: dict[str, Any] = {
            "kv_cache_type": kv,
            "shared_attention": share,
            "max_num_seqs": get_workload(small)[1],
        }
        core = start_random_engine(device, small=small, **options)
        label = core.runner.cache.layout.name + ("" if share else ", unshared reads")
        for case, row in _time_cases(core, small, with_variants=not index):
            yield {"kv": label.ljust(26), "case": case.ljust(44), **row}
        del core
        gc.collect()


def _make_config(
    layer_count: int, vocab_size: int, hidden_size: int, mlp_size: int, heads: tuple[int, int, int], **overrides: Any
) -> dict[str, Any]:
    names = (
        "num_hidden_layers vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
    )
    return dict(zip(names.split(), (layer_count, vocab_size, hidden_size, mlp_size, *heads), strict=True)) | overrides


# Layers as wide as a published model's, but fewer of them, so that each starts quickly.
_PUBLISHED_CONFIGS = {
    "mistral": _make_config(8, 32_000, 4096, 14_336, (32, 8, 128), sliding_window=4096),
    "gemma3": _make_config(12, 262_208, 3840, 15_360, (16, 8, 256), sliding_window=1024),
    "gemma4_moe": _make_config(
        6, 262_144, 2816, 2112, (16, 8, 256), sliding_window=1024, global_head_dim=512, num_global_key_value_heads=2,
        attention_k_eq_v=True, hidden_size_per_layer_input=0, enable_moe_block=True, num_experts=128, top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "gpt_oss": _make_config(6, 201_088, 2880, 2880, (64, 8, 64), num_local_experts=32, num_experts_per_tok=4),
    "qwen3_moe": _make_config(8, 151_936, 2048, 6144, (32, 4, 128), num_experts=128, moe_intermediate_size=768),
    "qwen3_5_moe": _make_config(8, 248_320, 2048, 512, (16, 2, 256), num_experts=256, moe_intermediate_size=512),
}  # fmt: skip


def measure_families(device: torch.device, *, small: bool) -> Iterator[Row]:
    _, batch_size, prefix_length, _ = get_workload(small)
    for name, sizes in _PUBLISHED_CONFIGS.items():
        model_type, tiny_config = FAMILY_CONFIGS[name]
        config = (BASE_CONFIG | tiny_config if small else sizes) | {"model_type": model_type}
        options = {"max_model_len": 2 * prefix_length, "max_num_seqs": batch_size, "kernel_tuning_seconds": 0}
        core = start_random_engine(device, small=small, config=config, **options)
        for case, row in _time_cases(core, small, with_variants=False):
            yield {"family": name.ljust(12), "layers": config["num_hidden_layers"], "case": case.ljust(28), **row}
        del core
        gc.collect()


def measure_transformers(device: torch.device, *, small: bool) -> Iterator[Row]:
    """Its continuous batching, which also stores a shared prefix once."""
    from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    config, batch_size, prefix_length, suffix_length = get_workload(small)
    vocab_size = config["vocab_size"]
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16).eval()
    batching = ContinuousBatchingConfig(num_blocks=16 if small else 768, max_batch_tokens=256 if small else 2048)

    def token_times(prompts: list[list[int]], tokens: int) -> list[list[float]]:
        generation = GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
        results = model.generate_batch(
            prompts, generation, batching, record_timestamps=True, progress_bar=False, max_new_tokens=tokens
        )
        return [[result.lifespan[0], *result.timestamps] for result in results.values()]

    def peer_step_ms(prompts: list[list[int]]) -> float:
        gaps = (b - a for times in token_times(prompts, _TIMED_STEPS) for a, b in itertools.pairwise(times[1:]))
        return statistics.median(gaps) * 1e3

    row: Row = {
        "engine": "transformers",
        "batch_1_step_ms": peer_step_ms(make_prompts(1, 0, suffix_length, vocab_size)),
    }
    [(start, first_token)] = token_times(make_prompts(1, 0, prefix_length, vocab_size), 1)
    yield row | {"cold_prefill_tokens_per_s": prefix_length / (first_token - start)}
    yield {
        "engine": "transformers",
        "shared_prefix_step_ms": peer_step_ms(make_prompts(batch_size, prefix_length, suffix_length, vocab_size)),
    }
