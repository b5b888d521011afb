"""The correctness stages: kernels against the reference, and the engine against transformers."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from bench.common.report import Row
from testing.random_models import (
    FAMILY_CONFIGS,
    compute_logprob_differences,
    compute_reference_logprobs,
    get_logprobs,
    make_greedy_params,
    make_random_prompt,
    save_family,
    save_tiny_model,
)
from trunkline import Engine, SamplingParams
from trunkline.api import Result
from trunkline.config.engine_options import EngineOptions
from trunkline.kernels.kv_layout import BLOCK_SIZE, LayerFormat
from trunkline.kernels.ops import GELU, Activation, Ops
from trunkline.models.config import DeltaNetSpec, MoeSpec
from trunkline.worker.autotune.attention_case import FORMATS, AttentionCase, HeadConfig, PrefixTree
from trunkline.worker.autotune.kernel_checks import (
    check_add_norm,
    check_attention,
    check_delta_rule,
    check_experts,
    check_linear,
    check_sample,
    check_write_kv,
)
from trunkline.worker.backend_selection import select_ops

_TREES = (
    PrefixTree(((3, 33),), row_counts=(1, 33, 2)),
    PrefixTree(((1, 4133),)),
    PrefixTree(((1, 700),), row_counts=(300,)),
    PrefixTree(((1, 2048), (2, 1024), (12, 31)), row_counts=(1, 1, 1, 9)),
)
# The mean error of a logprob against fp32, on a random model whose attention is far sharper than a real one's. The
# reference ops in bf16 give 0.03 and 0.05. In q4 they give 0.62, which is more than a planted fault adds, so q4 is
# compared with the reference ops in q4 instead.
_LOGPROB_TOLERANCES = {"auto": 0.07, "q8": 0.1}
# Two runs in one format differ by rounding alone.
RERUN_TOLERANCES = {"auto": 0.05, "q8": 0.07, "q4": 0.3}
# Two to six times what the reference ops give in bf16, where rounding can also change which experts are chosen.
# gpt-oss's YaRN sharpens attention, and there transformers in bf16 is itself 0.25 from fp32. With 16 wrong keys near
# a prompt's end, every family is off by 0.49 or more, and gpt-oss by 2.6.
_FAMILY_TOLERANCES = dict.fromkeys(FAMILY_CONFIGS, 0.2) | {"gpt_oss": 0.5}
_FAMILY_TOLERANCES |= {"gemma3": 0.04, "gemma4": 0.04, "mistral": 0.1, "qwen3_5": 0.1}


def run_check(name: str, check: Callable[[], float]) -> Row:
    try:
        return {"check": name.ljust(64), "error": check(), "failure": ""}
    except Exception as error:  # One failing check must not hide the others.
        return {"check": name.ljust(64), "error": None, "failure": f"{type(error).__name__}: {error}"[:400]}


def _check_cache_kernels(ops: Ops, heads: HeadConfig, bits: LayerFormat, tree: PrefixTree, first_block: int) -> float:
    case = AttentionCase(ops, heads, bits, tree, first_block=first_block)
    return max(check_attention(case), check_write_kv(case, norm_count={64: 2, 256: 3, 512: 3}.get(heads.head_dim, 0)))


def check_kernels(device: torch.device, *, small: bool) -> Iterator[Row]:
    for dtype in ("bfloat16", "float16"):
        ops = select_ops(EngineOptions(device=str(device), dtype=dtype), None)
        yield run_check(f"{dtype} gated_linear", partial(check_linear, ops, 37, 512, 1400, bias=True, gated=True))
        yield run_check(f"{dtype} add_norm", partial(check_add_norm, ops, 37, 4096, add_residual=True))
        yield run_check(f"{dtype} add_norm, odd width", partial(check_add_norm, ops, 1, 570, add_residual=False))
        yield run_check(f"{dtype} sample", partial(check_sample, ops, 5001 if small else 128_256, 4))
        shapes = [HeadConfig(2, 4, 128)] + ([] if small or dtype == "float16" else [HeadConfig(3, 7, 64)])
        for heads, (name, bits) in itertools.product(shapes, (FORMATS | {"k8v4": LayerFormat(8, 4)}).items()):
            # The first block whose elements lie past 2**31. Pages before it are never touched.
            first_64_bit_block = 2**31 // (
                heads.num_kv_heads * BLOCK_SIZE * heads.head_dim // (2 if min(bits) == 4 else 1)
            )
            for tree, first_block in [
                *((tree, 0) for tree in _TREES[:: 3 if small else 1]),
                (_TREES[0], first_64_bit_block),
            ]:
                label = f"{dtype} {name} attention, write_kv {heads.head_dim}: {tree}" + (
                    " past 2^31" if first_block else ""
                )
                yield run_check(label, partial(_check_cache_kernels, ops, heads, bits, tree, first_block))


def check_layer_kernels(device: torch.device, *, small: bool) -> Iterator[Row]:
    """Check experts, the delta rule, windows and wide heads at the sizes of published models."""
    ops, size_divisor = select_ops(EngineOptions(device=str(device), dtype="bfloat16"), None), 16 if small else 1
    mixtures = {
        "Qwen3-30B-A3B": (2048, MoeSpec(128, 8, 768), Activation()),
        "Gemma 4 26B-A4B": (2816, MoeSpec(128, 8, 704), GELU),
        "gpt-oss-20b": (2880, MoeSpec(32, 4, 2880, has_bias=True), Activation(1.702, 0, 7, 1)),
    }
    for (name, (hidden_size, experts, activation)), rows in itertools.product(mixtures.items(), (3, 300)):
        spec = replace(experts, intermediate_size=experts.intermediate_size // size_divisor)
        yield run_check(
            f"experts of {name}, {rows} rows",
            partial(check_experts, ops, rows, hidden_size // size_divisor, spec, activation),
        )
    delta_net = DeltaNetSpec(16 // size_divisor, 32 // size_divisor, 128, 128, 4)
    yield run_check("delta rule of Qwen3.5", partial(check_delta_rule, ops, delta_net, (1, 150, 2, 1, 16)))
    attentions = {
        "gpt-oss, window and sinks": HeadConfig(2, 8, 64, 128, sinks=True),
        "Gemma, window": HeadConfig(2, 2, 256, 1024),
        "Gemma 4, full": HeadConfig(1, 8, 512),
    }
    for (name, heads), (kv_cache_type, bits) in itertools.product(attentions.items(), FORMATS.items()):
        yield run_check(
            f"{kv_cache_type} attention of {name}",
            partial(_check_cache_kernels, ops, heads, bits, _TREES[0 if small else 3], 0),
        )


@contextmanager
def _forbid_sync_and_compilation(engine: Engine) -> Iterator[None]:
    """On a GPU, make it an error for a launch to synchronize with the host or to compile a kernel."""
    runner = engine.core.runner
    if runner.decoder.ops.device.type != "cuda":
        yield
        return
    from triton import knobs

    compiled, launch = [], runner.execute_model

    def execute_without_sync(*arguments: Any) -> Any:
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    runner.execute_model = execute_without_sync  # type: ignore[method-assign, assignment]
    with knobs.runtime.scope():
        knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
        yield
    assert not compiled, f"compiled after start-up: {compiled}"


def _run_engine(
    model_directory: str,
    device: torch.device,
    kv_cache_type: str,
    *,
    graphs: bool,
    length: int = 3000,
    kernels: str = "auto",
) -> list[Result]:
    """Generate for sequences that share, split and copy blocks, with every kind of sampling."""
    options = {"dtype": "bfloat16", "kv_cache_size": "64MiB", "max_num_seqs": 32, "max_num_batched_tokens": 512}
    # Random weights would fail the self-check, and leave nothing quantized to test.
    options |= {"kv_self_check": False, "graphs": graphs, "overlap": graphs, "kernel_tuning_seconds": 0}
    # Stages run side by side, and a second thread would spin while it waits for a core.
    options["threads"] = 1
    engine = Engine(model_directory, device=str(device), kv_cache_type=kv_cache_type, kernels=kernels, **options)
    system = make_random_prompt(length, seed=99)
    prompts = [system[: length - length // 4 * (seed % 2)] + make_random_prompt(3 + seed, seed) for seed in range(23)]
    sampled = SamplingParams(24, top_k=30, top_p=0.9, repetition_penalty=1.2, logit_bias={3: 1}, seed=1, logprobs=2)
    params = [make_greedy_params(10 + seed) for seed in range(21)] + [sampled, make_greedy_params(3, prompt_logprobs=1)]
    with nullcontext() if kernels == "reference" else _forbid_sync_and_compilation(engine):
        results = engine.generate(prompts, params)
    assert sum(result.cached_tokens > length // 2 for result in results) >= 20, "the prefix was not reused"
    return results


def _compare_with_transformers(model: Any, results: list[Result], tolerance: float) -> float:
    errors = []
    for result in results[::3]:
        expected = compute_reference_logprobs(model, result.prompt_token_ids + result.token_ids)[
            -len(result.token_ids) - 1 : -1
        ]
        errors.append(get_logprobs(result) - expected[range(len(expected)), result.token_ids])
    error = float(torch.cat(errors).abs().mean())
    assert error < tolerance, f"mean logprob error {error:.3f}"
    return error


def _compare_runs(first: list[Result], second: list[Result], kv_cache_type: str) -> float:
    errors = compute_logprob_differences(first, second).abs()
    matching_count, error = len(errors), float(errors.mean())
    assert matching_count > 4 * len(first) and error < RERUN_TOLERANCES[kv_cache_type], (
        f"{matching_count} tokens agree, within {error:.3f}"
    )
    return error


def check_engine(device: torch.device, *, small: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as model_directory:
        shape = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}
        model = save_tiny_model(model_directory, "llama", **shape)  # type: ignore[arg-type]

        @cache
        def run_eager(kv_cache_type: str) -> list[Result]:
            return _run_engine(model_directory, device, kv_cache_type, graphs=False)

        def check_eager(kv_cache_type: str) -> float:
            if tolerance := _LOGPROB_TOLERANCES.get(kv_cache_type):
                return _compare_with_transformers(model, run_eager(kv_cache_type), tolerance)
            run_short = partial(_run_engine, model_directory, device, kv_cache_type, graphs=False, length=600)
            return _compare_runs(run_short(), run_short(kernels="reference"), kv_cache_type)

        def check_graphs(kv_cache_type: str) -> float:
            return _compare_runs(
                _run_engine(model_directory, device, kv_cache_type, graphs=True),
                run_eager(kv_cache_type),
                kv_cache_type,
            )

        for kv_cache_type in RERUN_TOLERANCES:
            yield run_check(f"{kv_cache_type}: eager against its oracle", partial(check_eager, kv_cache_type))
            yield run_check(f"{kv_cache_type}: graphs and overlap against eager", partial(check_graphs, kv_cache_type))


def _check_family(name: str, device: torch.device) -> float:
    with tempfile.TemporaryDirectory() as model_directory:
        model = save_family(model_directory, name, max_position_embeddings=4096)
        return _compare_with_transformers(
            model, _run_engine(model_directory, device, "auto", graphs=True, length=600), _FAMILY_TOLERANCES[name]
        )


def check_families(device: torch.device, *, small: bool) -> Iterator[Row]:
    for name in FAMILY_CONFIGS:
        yield run_check(f"{name}: graphs and overlap against transformers", partial(_check_family, name, device))
