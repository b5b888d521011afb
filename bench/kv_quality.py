"""Measures the accuracy loss of quantized KV formats on the engine's decode path, and compares it with llama.cpp.

    python -m bench.kv_quality --model NAME [--llama-perplexity 'llama-perplexity -m model.gguf -t 2']

Every format is compared with its own engine's 16-bit cache. As in llama-perplexity, each text is split into two
windows of 2,048 tokens, and the second half of each is scored.
"""

import argparse
import gc
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from bench.common.evaluation_texts import insert_needles, load_held_out_texts
from bench.common.llama_perplexity import compare_with_base
from bench.common.report import RESULTS_DIRECTORY, Report, Row
from bench.race import SMALL_MODEL
from testing.random_models import make_greedy_params
from trunkline import Engine
from trunkline.kernels.kv_layout import KVLayout, LayerFormat
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.scheduler.sequence import ScheduledChunk
from trunkline.worker import model_runner
from trunkline.worker.backend_selection import select_device
from trunkline.worker.kv_quantization.self_check import compute_kl_divergences
from trunkline.worker.memory_plan import split_pool
from trunkline.worker.sampling.sampler import SamplingState

WINDOW_TOKENS, WINDOW_COUNT = 2048, 2
LONG_CONTEXT_TOKENS, LONG_SCORED_TOKENS = 7000, 256
_DEPTH_BINS = 5
_SETTINGS: dict[str, dict[str, Any]] = {
    "16-bit": {},
    # If the default is bf16, this measures the divergence between two 16-bit caches.
    "f16": {"kv_cache_type": "f16"},
    "q8": {"kv_cache_type": "q8"},
    "q4": {"kv_cache_type": "q4"},
}


def compute_decode_logprobs(engine: Engine, texts: list[list[int]], scored_count: int) -> Tensor:
    """Teacher-force the last `scored_count` tokens of each text. Return `[texts, scored_count, vocab_size]`."""
    results = torch.empty(len(texts), scored_count, engine.core.info.vocab_size)
    prompts = [text[:-scored_count] for text in texts]
    text_indices: dict[int, int] = {}
    sample_tokens = model_runner.sample_tokens

    def sample_forced_tokens(
        ops: Any, logits: Tensor, chunks: list[ScheduledChunk], states: list[SamplingState], *rest: Any
    ) -> Any:
        for row, (chunk, state) in enumerate(zip(chunks, states, strict=True)):
            position = chunk.start + chunk.num_tokens
            if chunk.is_sampled:
                if chunk.sequence_id not in text_indices:
                    text_indices[chunk.sequence_id] = prompts.index(state.prompt.tolist())
                text = text_indices[chunk.sequence_id]
                results[text, position - len(state.prompt)] = logits[row].log_softmax(-1)
                logits[row, texts[text][position]] += 1e4
        return sample_tokens(ops, logits, chunks, states, *rest)

    # A draft would give a chunk several rows of logits.
    with (
        patch.object(model_runner, "sample_tokens", sample_forced_tokens),
        patch.object(engine.core, "speculator", None),
    ):
        engine.generate(prompts, replace(make_greedy_params(scored_count), logprobs=None))
    return results


def _compare_logprobs(expected: Tensor, actual: Tensor, texts: list[list[int]]) -> Row:
    targets = torch.tensor([text[-actual.shape[1] :] for text in texts])
    return {
        "kl": float(torch.cat([compute_kl_divergences(a, b) for a, b in zip(expected, actual, strict=True)]).mean()),
        "top_1": float((expected.argmax(-1) == actual.argmax(-1)).float().mean()),
        "perplexity": float((-actual.gather(2, targets[..., None])).mean().exp()),
    }


def _compute_capacity_ratio(layout: KVLayout) -> float:
    """Return the token capacity relative to 16 bits, at `head_dim=128`, of a pool sized for 64 16-bit 8K contexts."""
    layout = replace(layout, head_dim=128, float_type="bfloat16")
    unquantized = replace(layout, formats=(LayerFormat(),) * layout.num_layers)
    pool_bytes = 64 * 256 * unquantized.block_bytes
    return (
        split_pool(pool_bytes - layout.get_key_mean_bytes(8192), layout, 8192).blocks
        / split_pool(pool_bytes, unquantized, 8192).blocks
    )


def _measure_trunkline(model: str, texts: dict[str, str]) -> Iterator[Row]:
    tokenizer: Any = Checkpoint.from_pretrained(model).load_tokenizer()
    tokens = {name: tokenizer.encode(text, verbose=False) for name, text in texts.items()}
    windows = [
        text[start : start + WINDOW_TOKENS]
        for text in tokens.values()
        for start in range(0, WINDOW_COUNT * WINDOW_TOKENS, WINDOW_TOKENS)
    ]
    haystacks = [insert_needles(text, tokenizer, LONG_CONTEXT_TOKENS, name) for name, text in texts.items()]
    expected: dict[str, Tensor] = {}
    for setting, options in _SETTINGS.items():
        engine = Engine(model, max_model_len=8192, kv_cache_size="6GiB", **options)
        short = compute_decode_logprobs(engine, windows, WINDOW_TOKENS // 2 - 1)
        if setting == "f16":
            expected["f16"] = short
            yield {"format": setting, "text": "all", **_compare_logprobs(expected["short"], short, windows)}
            del engine
            gc.collect()
            continue
        long = compute_decode_logprobs(engine, [context for context, _ in haystacks], LONG_SCORED_TOKENS)
        expected = expected or {"short": short, "long": long}
        layout = engine.core.runner.cache.layout
        for index, (name, (context, needles)) in enumerate(zip(texts, haystacks, strict=True)):
            results = engine.generate(
                [context + needle.prompt for needle in needles], make_greedy_params(len(needles[0].answer))
            )
            assert all(result.cached_tokens > LONG_CONTEXT_TOKENS - 64 for result in results)
            recalled = [
                needle.depth
                for needle, result in zip(needles, results, strict=True)
                if result.token_ids == needle.answer
            ]
            window_slice, text_slice = slice(index * WINDOW_COUNT, (index + 1) * WINDOW_COUNT), slice(index, index + 1)
            logprobs, scored_windows = short[window_slice], windows[window_slice]
            kl_from_f16 = (
                _compare_logprobs(expected["f16"][window_slice], logprobs, scored_windows)["kl"] if options else None
            )
            yield {
                "format": setting,
                "text": name,
                **_compare_logprobs(expected["short"][window_slice], logprobs, scored_windows),
                "kl_from_f16": kl_from_f16,
                "kl_at_7k": _compare_logprobs(expected["long"][text_slice], long[text_slice], [context])["kl"],
                "recalled": len(recalled),
                "facts": len(needles),
                "recalled_by_depth": torch.tensor(recalled).histc(_DEPTH_BINS, -0.001, 0.999).int().tolist(),
                "tokens_per_byte": _compute_capacity_ratio(layout),
                "in_effect": layout.name,
            }
        del engine, short, long
        gc.collect()


def _measure_llama_cpp(command: str, texts: dict[str, str]) -> Iterator[Row]:
    cache_types = ("q8_0", "q4_0")
    variants = [["-ctk", cache_type, "-ctv", cache_type] for cache_type in cache_types]
    for name, text in texts.items():
        rows = compare_with_base(command, text, WINDOW_TOKENS, WINDOW_COUNT, variants)
        for cache_type, row in zip(cache_types, rows, strict=True):
            yield {"format": cache_type, "text": name, **row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--llama-perplexity", metavar="COMMAND", help="with the same model in GGUF")
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    output = args.output or RESULTS_DIRECTORY / f"kv-quality-{Path(args.model).name.lower()}.json"
    report = Report(output, select_device("auto"), append=True)
    report.data["model"] = args.model
    texts = load_held_out_texts()
    report.write_section("trunkline", _measure_trunkline(args.model, texts))
    if args.llama_perplexity:
        report.data["llama.cpp command"] = args.llama_perplexity
        report.write_section("llama.cpp", _measure_llama_cpp(args.llama_perplexity, texts))


if __name__ == "__main__":
    main()
