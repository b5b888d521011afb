"""Checks each kernel variant that a model needs against the reference, and selects the fastest that passes.

Candidates are tried in rounds, one for each variant at a time, so that a round compiles in parallel and a time limit
falls on all variants alike. No limit skips a check: a variant goes on until one of its candidates has passed.
"""

import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
import triton
from tqdm import tqdm

from trunkline.errors import StartupError
from trunkline.kernels.kv_layout import KVLayout
from trunkline.kernels.triton.ops import TritonOps
from trunkline.models.config import ModelConfig
from trunkline.system.resource_limits import count_usable_cores
from trunkline.worker.autotune.attention_variants import derive_profiles, list_attention_variants
from trunkline.worker.autotune.kernel_checks import KernelMismatchError
from trunkline.worker.autotune.quantized_variants import list_quantized_variants
from trunkline.worker.autotune.results_file import ResultsFile
from trunkline.worker.autotune.search import Search, Trial
from trunkline.worker.autotune.variants import Variant, list_row_variants

logger = logging.getLogger(__name__)


def compile_in_parallel(ops: TritonOps, pending: list[tuple[Variant, Any]]) -> None:
    """Compile what each candidate's check launches. A compiler error is raised again when the check runs."""
    if ops.device.type != "cuda":
        return
    with ThreadPoolExecutor(count_usable_cores()) as executor, triton.AsyncCompileMode(executor, ignore_errors=True):
        for variant, candidate in pending:
            variant.select(candidate)
            for check in variant.checks:
                with ops.divert_launches(ops.compile_launch), suppress(KernelMismatchError):
                    check()


def _run_searches(ops: TritonOps, searches: list[Search], time_limit: float) -> None:
    deadline, round_seconds = time.monotonic() + time_limit, 0.0
    with tqdm(desc="Testing and tuning kernels", total=sum(len(s.candidates) for s in searches), unit="kernel") as bar:
        while True:
            start = time.monotonic()
            has_time = start + round_seconds < deadline
            if not (active := [s for s in searches if s.candidates and (has_time or not s.selection)]):
                break
            compile_in_parallel(ops, [(search.variant, search.candidates[0]) for search in active])
            for search in searches:
                search.restore_selection()
            for search in active:
                if not search.selection or time.monotonic() < deadline:
                    search.try_candidate(search.candidates.pop(0), timed=time_limit > 0)
                    bar.update()
            round_seconds = time.monotonic() - start
    for search in searches:
        for fallback in search.fallbacks:
            if not search.selection:
                search.try_candidate(fallback, timed=time_limit > 0)
        if not search.selection:
            raise StartupError(
                f"No kernel passes the self-test of {search.variant.name} with Triton {triton.__version__}. "
                f"The last one failed with: {search.trials[-1].error if search.trials else 'a crash'}"
            )


def list_variants(
    ops: TritonOps, model: ModelConfig, layout: KVLayout, *, exhaustive: bool = False
) -> dict[str, Variant]:
    variants = (
        *list_row_variants(ops, model, exhaustive=exhaustive),
        *list_quantized_variants(ops, model, exhaustive=exhaustive),
        *list_attention_variants(ops, model, layout, exhaustive=exhaustive),
    )
    return {variant.name: variant for variant in variants}


def tune_kernels(
    ops: TritonOps, model: ModelConfig, layout: KVLayout, time_limit: float = math.inf, *, exhaustive: bool = False
) -> list[Trial]:
    """Configure `ops` for `model` and `layout`, and return the trials that this took.

    Stored results are reused unless the search is `exhaustive`. With a `time_limit` of zero, nothing is timed.
    """
    results_file, searches = ResultsFile(ops), []
    selections = {} if exhaustive else results_file.load()
    all_variants = list_variants(ops, model, layout, exhaustive=True)
    for name, variant in list_variants(ops, model, layout, exhaustive=exhaustive).items():
        known = {repr(candidate): candidate for candidate in (*all_variants[name].candidates, *variant.fallbacks)}
        stored = selections.get(name)
        if stored and stored.candidate in known and (stored.timing or not (variant.measure and time_limit)):
            variant.select(known[stored.candidate])
        else:
            searches.append(Search(ops, variant, results_file))
    if searches:
        logger.info(
            "Testing %d kernel variants on this GPU. The results are kept in %s.", len(searches), results_file.path
        )
        # The checks seed PyTorch's generators, which belong to the caller of the Python API.
        with torch.random.fork_rng([ops.device] if ops.device.type == "cuda" else []):
            _run_searches(ops, searches, time_limit)
        selections |= (found := {search.variant.name: search.selection for search in searches if search.selection})
        results_file.update(found)
    for name in all_variants:
        if selections[name].is_fallback:
            logger.warning("%s runs on its plain fallback, %s, which is slower.", name, selections[name].candidate)
    derive_profiles(ops, model, layout, {name: selection.timing for name, selection in selections.items()})
    return [trial for search in searches for trial in search.trials]
