"""The host and disk tiers, and the server over HTTP, on Llama-3.1-8B's shape with random weights."""

import asyncio
import gc
import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch

from bench.common.report import Row
from bench.gpu_suite.engine_benchmarks import (
    get_workload,
    make_config_directory,
    make_prompts,
    start_random_engine,
    submit_request,
)
from trunkline.engine.core import EngineCore

_SERVER_PACKAGES = ("fastapi", "uvicorn", "llguidance", "aiohttp", "typer")
_OUTPUT_TOKENS = 128


def _time_request(core: EngineCore, prompt: list[int]) -> tuple[float, Any]:
    """Return the milliseconds to the first token, and the engine's output for it."""
    start = time.perf_counter()
    submit_request(core, prompt, 1, logprobs=0)
    while not (outputs := core.step()):
        pass
    milliseconds = (time.perf_counter() - start) * 1e3
    while core.has_work:
        core.step()
    core.offload_manager.drain_queues()
    return milliseconds, outputs[0]


def measure_tiers(device: torch.device, *, small: bool) -> Iterator[Row]:
    """Send a prompt, empty the pool, and send it again. It must give what a hit in the pool gives."""
    config, _, length, _ = get_workload(small)
    pool_bytes = 2 * length * (1024 if small else 131_072)
    with tempfile.TemporaryDirectory() as directory:
        for tier, options in (("host", {"host_cache_size": 8 * pool_bytes}), ("disk", {"cache_dir": directory})):
            core = start_random_engine(device, small=small, kv_cache_size=pool_bytes, **options)
            # The last token has a block to itself, so both hits compute the same single row.
            *others, prompt = make_prompts(3, 0, length + 1, config["vocab_size"])
            _time_request(core, others.pop())
            cold_ms, _ = _time_request(core, prompt)
            pool_ms, expected = _time_request(core, prompt)
            core.reset()
            # This overwrites the blocks that held the prompt.
            _time_request(core, others.pop())
            restored_ms, restored = _time_request(core, prompt)
            # A tier is skipped where recomputing is faster, as it is for a tiny model.
            is_restored = (restored.cache_report.tier, restored.cache_report.cached_tokens) == (tier, length)
            is_equal = restored.token == expected.token and abs(restored.logprobs[1] - expected.logprobs[1]) < 1e-3
            yield {
                "tier": tier,
                "tokens": restored.cache_report.cached_tokens,
                "cold_ms": cold_ms,
                "pool_hit_ms": pool_ms,
                "restored_ms": restored_ms,
                "failure": "" if is_equal and (is_restored or small) else f"got {restored}, expected {expected}",
            }
            del core
            gc.collect()


async def _stream_completions(url: str, model: str, prompts: list[list[int]], token_count: int) -> list[list[float]]:
    """Return, for each prompt, the time of its request and then of each streamed chunk."""
    import aiohttp

    async def stream_completion(session: aiohttp.ClientSession, prompt: list[int]) -> list[float]:
        body = {"model": model, "prompt": prompt, "max_tokens": token_count, "ignore_eos": True, "stream": True}
        times = [time.perf_counter()]
        async with session.post(f"{url}/v1/completions", json=body | {"top_k": 20, "top_p": 0.8}) as response:
            response.raise_for_status()
            return times + [time.perf_counter() async for line in response.content if line.startswith(b"data: {")]

    async with aiohttp.ClientSession() as session:
        return await asyncio.gather(*(stream_completion(session, prompt) for prompt in prompts))


def measure_server(device: torch.device, *, small: bool) -> Iterator[Row]:
    if missing := [
        name for name in _SERVER_PACKAGES if sys.modules.get(name, True) is None or not importlib.util.find_spec(name)
    ]:
        yield {"skipped": f"{', '.join(missing)} not installed"}
        return
    from bench.race import run_server

    config, batch, prefix_length, suffix_length = get_workload(small)
    with make_config_directory(config) as directory:
        command = f"{sys.executable} -m trunkline serve {{model}} --port {{port}} --load-format dummy --device {device}"
        command += " --speculative-method none"
        with run_server(command, directory) as (target, model, _):
            for count in (1, batch):
                warm_up, *prompts = make_prompts(count + 1, prefix_length, suffix_length, config["vocab_size"])
                asyncio.run(_stream_completions(target.url, model, [warm_up], 2))
                streams = asyncio.run(_stream_completions(target.url, model, prompts, _OUTPUT_TOKENS))
                seconds = max(times[-1] for times in streams) - min(times[0] for times in streams)
                gaps = [b - a for times in streams for a, b in pairwise(times[1:])]
                yield {
                    "streams": count,
                    "first_token_ms": statistics.median(times[1] - times[0] for times in streams) * 1e3,
                    "chunk_gap_ms": statistics.median(gaps) * 1e3 if gaps else None,
                    "output_tokens_per_s": count * _OUTPUT_TOKENS / seconds,
                }
