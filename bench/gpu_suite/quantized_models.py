"""Whole models with random quantized weights, beside their targets for an H100."""

import gc
import time
from collections.abc import Iterator
from typing import Any

import torch

from bench.common.report import Row
from bench.gpu_suite.engine_benchmarks import (
    get_workload,
    make_prompts,
    start_random_engine,
    time_decoding,
    time_first_tokens,
)
from testing.random_models import BASE_CONFIG, FAMILY_CONFIGS
from trunkline.engine.core import EngineCore

_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
# Additions to the config, engine options, and the target in tokens a second at batch 1.
_SCHEMES: dict[str, tuple[dict[str, Any], dict[str, Any], int | None]] = {
    "16-bit": ({}, {}, None),
    "--quantization fp8": ({}, {"quantization": "fp8"}, 260),
    "GPTQ, groups of 128": ({"quantization_config": _GPTQ}, {}, 380),
    "--quantization int4": ({}, {"quantization": "int4"}, 380),
}
_FP8_PREFILL_SPEEDUP_TARGET = 1.4
_GPT_OSS_120B = {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
# What CUDA reports as free on an idle H100 with 80 GB, rounded down.
_CARD_BYTES = 78 << 30


def _measure_speed(core: EngineCore, small: bool) -> Row:
    (_, _, prefill_length, decode_length), vocab_size = get_workload(small), core.info.vocab_size
    decoding = time_decoding(core, make_prompts(1, 0, decode_length, vocab_size))
    prefill = time_first_tokens(core, make_prompts(4, 0, prefill_length, vocab_size))
    return {
        "tokens_per_s": 1e3 / decoding["ms"],
        "prefill_tokens_per_s": 1e3 * prefill_length / prefill["ms"],
        "decode_kernels_us": decoding["kernels_us"],
        "prefill_kernels_us": prefill["kernels_us"],
    }


def measure_schemes(device: torch.device, *, small: bool) -> Iterator[Row]:
    """Decode one greedy stream and prefill a cold prompt on Llama-3.1-8B's shape."""
    prefill_rates = []
    for name, (config, options, target) in _SCHEMES.items():
        core = start_random_engine(
            device, small=small, config=get_workload(small)[0] | config, max_num_seqs=8, **options
        )
        row = _measure_speed(core, small)
        prefill_rates.append(row["prefill_tokens_per_s"])
        yield {
            "weights": name.ljust(20),
            "target_tokens_per_s": target,
            **row,
            "prefill_speedup": prefill_rates[-1] / prefill_rates[0],
            "target_speedup": _FP8_PREFILL_SPEEDUP_TARGET if "fp8" in name else None,
        }
        del core
        gc.collect()


def measure_large_model(device: torch.device, *, small: bool) -> Iterator[Row]:
    """Start gpt-oss-120b's shape in MXFP4 with default options, within 80 GB even if the GPU has more."""
    sizes = BASE_CONFIG | FAMILY_CONFIGS["gpt_oss"][1] if small else _GPT_OSS_120B
    unquantized = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": unquantized}
    config = sizes | {"model_type": "gpt_oss", "quantization_config": quantization}
    on_gpu, start = device.type == "cuda", time.monotonic()
    excess_bytes = max(0, torch.cuda.mem_get_info(device)[0] - _CARD_BYTES) if on_gpu else 0
    reservation = torch.empty(excess_bytes, dtype=torch.uint8, device=device)
    core = start_random_engine(device, small=small, config=config)
    yield {
        "start_seconds": time.monotonic() - start,
        "max_model_len": core.info.max_model_len,
        **_measure_speed(core, small),
        "peak_gib": (torch.cuda.max_memory_reserved(device) - reservation.nbytes) / 2**30 if on_gpu else None,
    }
