"""Helpers that create engines on tiny checkpoints and check their results."""

import math

import torch

from testing.random_models import compute_reference_logprobs, get_logprobs
from trunkline import Engine

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The maximum absolute logprob error in fp32. A value at a rounding boundary can quantize to the adjacent code.
TOLERANCE = {"auto": 2e-4, "f16": 5e-3, "q8": 0.04, "q4": 0.1}
MIN_MATCHING_FRACTION, MIN_MATCHING_TOKENS = 0.75, 8


def make_tiny_engine(model_directory, **options):
    """Create a CPU engine without the KV self-check, since random weights fail it and would stay unquantized."""
    return Engine(
        model_directory, **{"device": "cpu", "threads": 1, "kv_cache_size": "8MiB", "kv_self_check": False} | options
    )


def make_poisoned_engine(model_directory, **options):
    """Create an engine whose KV cache is filled with NaN, so that a read of an unwritten slot corrupts the output."""
    engine = make_tiny_engine(model_directory, **options)
    for tensor in engine.core.runner.cache.list_tensors():
        tensor.fill_(math.nan if tensor.is_floating_point() else 99)
    return engine


def run_cold(engine, prompts, params):
    results = [engine.generate(prompt, params, cache_salt=f"cold {index}")[0] for index, prompt in enumerate(prompts)]
    assert not any(result.cached_tokens for result in results)
    return results


def assert_results_match(results, expected, kv_cache_type):
    """Assert that two runs produce the same tokens and logprobs.

    With a lossy `kv_cache_type`, a response may diverge at a near-tie, where the two selected tokens are about equally
    likely. Later tokens are not comparable, so `MIN_MATCHING_FRACTION` of all tokens must precede any divergence.
    """
    matching_count = token_count = 0
    for result, reference in zip(results, expected, strict=True):
        pairs = enumerate(zip(result.token_ids, reference.token_ids, strict=True))
        prefix_length = next(
            (index for index, (token, expected_token) in pairs if token != expected_token), len(reference.token_ids)
        )
        end = prefix_length + 1
        torch.testing.assert_close(
            get_logprobs(result)[:end], get_logprobs(reference)[:end], atol=TOLERANCE[kv_cache_type], rtol=0
        )
        matching_count += prefix_length
        token_count += len(reference.token_ids)
    required_count = token_count if kv_cache_type == "auto" else MIN_MATCHING_FRACTION * token_count
    assert matching_count >= max(required_count, MIN_MATCHING_TOKENS), (
        f"only {matching_count} of {token_count} tokens precede a divergence with kv_cache_type={kv_cache_type}"
    )


def assert_matches_oracle(model, result, tolerance=2e-4):
    """Assert that the greedy tokens and logprobs of `result` match those of the transformers `model`."""
    all_logprobs = compute_reference_logprobs(model, result.prompt_token_ids + result.token_ids)
    expected = all_logprobs[len(result.prompt_token_ids) - 1 : -1]
    assert result.token_ids == expected.argmax(-1).tolist()
    torch.testing.assert_close(get_logprobs(result), expected.amax(-1), atol=tolerance, rtol=0)


def assert_engine_idle(engine):
    engine.core.scheduler.check_invariants()
    stats = engine.cache_stats()
    assert stats["blocks"]["active"] == stats["side_blocks"]["active"] == 0
    assert stats["requests"] == {"running": 0, "waiting": 0}
