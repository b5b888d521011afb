"""The tensor-parallel stage: collectives inside captured graphs, on one GPU and on two if there are two."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from bench.common.report import Row
from bench.gpu_suite.correctness import _FAMILY_TOLERANCES, _compare_with_transformers, run_check
from testing.random_models import make_greedy_params, make_random_prompt, save_family
from trunkline import Engine
from trunkline.offload.manager import ThroughputEstimator
from trunkline.worker.parallel.rank_group import RankGroup

# Between them they have every layer type that a collective follows.
_FAMILIES = ("mistral", "qwen3_5_moe", "gemma4_moe")


def _start_engine(model_directory: str, device: torch.device, size: int) -> Engine:
    options: dict[str, Any] = {"dtype": "bfloat16", "kv_cache_size": "16MiB", "host_cache_size": "64MiB"}
    options |= {"max_num_seqs": 8, "max_num_batched_tokens": 128, "kernel_tuning_seconds": 0}
    options |= {"device": str(device), "graphs": True, "overlap": True}
    if size > 1:
        return Engine(model_directory, tensor_parallel_size=size, **options)
    # A single rank normally has no backend. With one, it issues the same collectives as a larger group.
    (group := RankGroup()).connect(device)
    with patch("trunkline.engine.factory.RankGroup", lambda: group):
        return Engine(model_directory, **options)


def _check_group(family: str, device: torch.device, size: int) -> float:
    with tempfile.TemporaryDirectory() as model_directory:
        model = save_family(model_directory, family)
        engine = _start_engine(model_directory, device, size)
    runner = engine.core.runner
    assert runner.decoder.collectives.is_enabled
    assert runner._graph_runner, "a replayed graph differed from eager execution"
    assert device.type != "cuda" or runner._graph_runner._replays, "no graph was captured"
    prompts = [make_random_prompt(200, seed=99) + make_random_prompt(3 + seed, seed) for seed in range(6)]
    results = engine.generate(prompts, make_greedy_params(12))
    # This empties the pool, so the prompts are restored from the host tier, however fast recomputing them would be.
    engine.core.reset()
    with patch.object(ThroughputEstimator, "record_sample"):
        results += engine.generate(prompts, make_greedy_params(12))
    assert any(result.cache.tier == "host" for result in results), "no prefix was restored"
    return _compare_with_transformers(model, results, _FAMILY_TOLERANCES[family])


def check_ranks(device: torch.device, *, small: bool) -> Iterator[Row]:
    """Without a GPU the collectives run on gloo, and nothing is captured."""
    has_second_device = torch.cuda.device_count() > device.index + 1 if device.type == "cuda" else not small
    for size in (1, 2) if has_second_device else (1,):
        for family in _FAMILIES[:1] if small else _FAMILIES:
            name = f"{family} at size {size}: graphs and host tier against transformers"
            yield run_check(name, partial(_check_group, family, device, size))
