"""Times a step that verifies a draft on Llama-3.1-8B's shape, and checks speculation on small random models."""

import gc
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from bench.common.report import Row
from bench.gpu_suite.correctness import RERUN_TOLERANCES, run_check
from bench.gpu_suite.engine_benchmarks import get_workload, make_prompts, start_random_engine
from testing.mtp_reference import save_model_with_head
from testing.random_models import get_logprobs, make_random_prompt, save_family
from testing.speculation import FixedCostModel, count_draft_tokens, fix_step_costs, generate_with_predictions
from trunkline import Engine
from trunkline.engine.core import EngineCore
from trunkline.protocol.cache_control import CacheControl
from trunkline.protocol.request import Request, SamplingParams

_VERIFIED_TOKENS = 8
# At this temperature the seed decides almost every token, so rounding does not make two runs diverge.
_SEEDED: dict[str, Any] = {"temperature": 100, "seed": 0, "ignore_eos": True}
_request_ids = count()


def _time_steps(
    core: EngineCore, prompt: list[int], token_count: int, prediction: list[int]
) -> tuple[list[int], dict[int, list[float]]]:
    """Return the tokens, and the milliseconds between outputs by the number of tokens that a step returned."""
    params = core.info.resolve_params(prompt, SamplingParams(token_count, **_SEEDED), "prompt")
    cache_control = CacheControl(store_tokens=len(prompt))
    core.add_request(Request(next(_request_ids), prompt, params, cache=cache_control, prediction=prediction))
    tokens, intervals, previous_time = list[int](), dict[int, list[float]](), time.perf_counter()
    while core.has_work:
        if outputs := core.step():
            now = time.perf_counter()
            intervals.setdefault(len(outputs), []).append((now - previous_time) * 1e3)
            tokens += [output.token or 0 for output in outputs]
            previous_time = now
    return tokens, intervals


def measure_verification(device: torch.device, *, small: bool) -> Iterator[Row]:
    """Both times are medians from one output to the next, so they include scheduling, drafting and committing."""
    _, _, long_length, short_length = get_workload(small)
    token_count = 64 if small else 320
    core = start_random_engine(device, small=small, speculative_method="suffix", max_num_seqs=8)
    assert core.speculator
    measured_cost_model = core.speculator.cost_model
    for length in (short_length, long_length):
        [prompt] = make_prompts(1, 0, length, core.info.vocab_size)
        core.speculator.cost_model = FixedCostModel(0)
        tokens, plain = _time_steps(core, prompt, token_count, [])
        core.speculator.cost_model = FixedCostModel(_VERIFIED_TOKENS - 1)
        _, verifying = _time_steps(core, prompt, token_count, tokens)
        core.speculator.cost_model = measured_cost_model
        _, adaptive = _time_steps(core, prompt, token_count, tokens)
        plain_ms, verify_ms = statistics.median(plain[1]), statistics.median(verifying[_VERIFIED_TOKENS])
        yield {
            "context": length,
            "plain_ms": plain_ms,
            f"verify_{_VERIFIED_TOKENS}_ms": verify_ms,
            "ratio": verify_ms / plain_ms,
            "default_budget_tokens_per_step": token_count / sum(map(len, adaptive.values())),
        }
    del core
    gc.collect()


def _check_family(family: str, kv_cache_type: str, method: str, device: torch.device) -> float:
    options: dict[str, Any] = {"device": str(device), "kv_cache_type": kv_cache_type, "kv_cache_size": "64MiB"}
    options |= {"kv_self_check": False, "kernel_tuning_seconds": 0, "max_num_seqs": 32, "max_num_batched_tokens": 256}
    params = SamplingParams(70, logprobs=0, **_SEEDED)
    prompts = [make_random_prompt(100, seed=99) + make_random_prompt(5 + seed, seed) for seed in range(3)]
    with tempfile.TemporaryDirectory() as directory:
        (save_model_with_head if method == "mtp" else save_family)(Path(directory), family)
        engine = fix_step_costs(Engine(directory, speculative_method=method, graphs=True, overlap=True, **options))
    speculator, engine.core.speculator = engine.core.speculator, None
    expected = engine.generate(prompts, params, cache_salt="plain")
    engine.core.speculator = speculator
    results = generate_with_predictions(engine, expected, params)
    assert min(count_draft_tokens(engine)) > 20, f"{count_draft_tokens(engine)} tokens were accepted and rejected"
    errors = [get_logprobs(result) - get_logprobs(plain) for result, plain in zip(results, expected, strict=True)]
    error = float(torch.cat(errors).abs().median())
    assert error < RERUN_TOLERANCES[kv_cache_type], f"median logprob error {error:.3f}"
    return error


def check_drafts(device: torch.device, *, small: bool) -> Iterator[Row]:
    cases = (("qwen3_5", "auto", "mtp"), ("gemma3", "auto", "suffix"), ("smollm3", "q4", "suffix"))
    for family, kv_cache_type, method in cases[:1] if small else cases:
        yield run_check(
            f"{family}, {kv_cache_type} KV: {method} drafts against plain decoding",
            partial(_check_family, family, kv_cache_type, method, device),
        )
