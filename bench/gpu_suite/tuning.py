"""The self-test and tuner on Llama-3.1-8B's shape. Later stages start from the results that these store."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from bench.common.report import Row
from bench.gpu_suite.engine_benchmarks import LLAMA_3_1_8B, start_random_engine
from trunkline.config.engine_options import EngineOptions
from trunkline.models.config_parser import parse_config
from trunkline.system.resource_limits import count_usable_cores
from trunkline.worker.backend_selection import select_ops
from trunkline.worker.layout_selection import select_kv_layout

KV_CACHE_TYPES = ("auto", "q8", "q4")
# Each process holds a CUDA context and the tensors of one check.
_MAX_COMPILE_PROCESSES = 12


def _describe_model(device: torch.device, kv_cache_type: str) -> tuple[Any, Any, Any]:
    """Return the ops, the model's config and its KV layout."""
    options, model = EngineOptions(device=str(device), kv_cache_type=kv_cache_type), parse_config(LLAMA_3_1_8B)
    ops = select_ops(options, None)
    return ops, model, select_kv_layout(options, model, device.type, "bfloat16")


def load_tuned_ops(device: torch.device) -> Any:
    """Return ops that are configured for Llama-3.1-8B in every KV format. Without stored results, tune them now."""
    ops = select_ops(EngineOptions(device=str(device)), None)
    for kv_cache_type in KV_CACHE_TYPES if device.type == "cuda" else ():
        _tune_format(ops, device, kv_cache_type)
    return ops


def _tune_format(ops: Any, device: torch.device, kv_cache_type: str) -> list[Any]:
    from trunkline.worker.autotune.tuner import tune_kernels

    return tune_kernels(ops, *_describe_model(device, kv_cache_type)[1:])


def _compile_shard(device: torch.device, shard_count: int, shard: int) -> int:
    from trunkline.worker.autotune.tuner import compile_in_parallel, list_variants

    ops, variants = _describe_model(device, "auto")[0], dict[str, Any]()
    for kv_cache_type in KV_CACHE_TYPES:
        variants |= list_variants(ops, *_describe_model(device, kv_cache_type)[1:])
    pending = [(variant, candidate) for variant in variants.values() for candidate in variant.candidates]
    compile_in_parallel(ops, pending[shard::shard_count])
    return len(pending[shard::shard_count])


def compile_candidates(device: torch.device, *, small: bool) -> Iterator[Row]:
    """Fill Triton's disk cache from several processes. Within one, the compiler's Python part holds the GIL."""
    if device.type == "cuda":
        start, shard_count = time.monotonic(), min(count_usable_cores(), _MAX_COMPILE_PROCESSES)
        with ProcessPoolExecutor(shard_count, multiprocessing.get_context("spawn")) as processes:
            count = sum(processes.map(partial(_compile_shard, device, shard_count), range(shard_count)))
        yield {"candidates": count, "processes": shard_count, "seconds": time.monotonic() - start}


def tune_formats(device: torch.device, *, small: bool) -> Iterator[Row]:
    """Yield every trial. Stored results are not tried again, so set XDG_CACHE_HOME to an empty directory for all."""
    for kv_cache_type in KV_CACHE_TYPES if device.type == "cuda" else ():
        ops = _describe_model(device, kv_cache_type)[0]
        for trial in _tune_format(ops, device, kv_cache_type):
            yield {"variant": trial.variant, "candidate": trial.candidate, "timing": trial.timing, "error": trial.error}
        yield from ({"profile": repr(profile)} for profile in ops.attention_profiles.values())


def measure_first_start(device: torch.device, *, small: bool) -> Iterator[Row]:
    """Time a start with empty caches, and one that finds the tuner's results. Random weights take no time to load."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ |= {"XDG_CACHE_HOME": directory, "TRITON_CACHE_DIR": directory}
        for caches in ("empty", "filled"):
            with ProcessPoolExecutor(
                1, multiprocessing.get_context("fork" if small and device.type == "cpu" else "spawn")
            ) as process:
                yield {"caches": caches, "seconds": process.submit(_time_start, device, small).result()}


def _time_start(device: torch.device, small: bool) -> float:
    start = time.monotonic()
    start_random_engine(device, small=small)
    return time.monotonic() - start
