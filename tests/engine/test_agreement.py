"""With any batching, caching or preemption, a request gives the result that it gives alone on an empty cache."""

import math
from unittest.mock import Mock

import pytest
import torch

from testing.random_models import compute_reference_logprobs, make_greedy_params, make_random_prompt
from tests.engine_helpers import (
    TOLERANCE,
    assert_engine_idle,
    assert_matches_oracle,
    assert_results_match,
    make_poisoned_engine,
    make_tiny_engine,
    run_cold,
)
from trunkline import SamplingParams
from trunkline.kernels.kv_layout import BLOCK_SIZE
from trunkline.protocol.cache_control import Namespace
from trunkline.protocol.request import Request
from trunkline.worker.attention.shared_prefixes import find_shared_prefixes
from trunkline.worker.memory_plan import get_min_pool_bytes

SYSTEM_PROMPT = make_random_prompt(170, seed=99)
PROMPTS = [SYSTEM_PROMPT[: 170 - 50 * (seed % 3)] + make_random_prompt(1 + 3 * seed, seed) for seed in range(40)]


@pytest.fixture(scope="module", params=TOLERANCE)
def kv_type(request):
    return request.param


@pytest.fixture(scope="module")
def cold_results(tiny_model, kv_type):
    return run_cold(
        make_tiny_engine(tiny_model[0], kv_cache_type=kv_type, max_num_batched_tokens=512),
        PROMPTS,
        make_greedy_params(40),
    )


def test_a_second_cold_run_is_identical(tiny_model, kv_type, cold_results):
    assert (
        run_cold(
            make_poisoned_engine(tiny_model[0], kv_cache_type=kv_type, max_num_batched_tokens=512),
            PROMPTS,
            make_greedy_params(40),
        )
        == cold_results
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 23},
        {"shared_attention": False},
        {"overlap": True, "graphs": True},
        {"threads": 3},
    ],
    ids=str,
)
def test_batched_and_warm_results_match_cold_results(tiny_model, kv_type, cold_results, options):
    engine = make_poisoned_engine(tiny_model[0], kv_cache_type=kv_type, **options)
    batched = engine.generate(PROMPTS, make_greedy_params(40))
    assert all(result.cached_tokens >= 64 for result in batched[1:])
    assert_results_match(batched, cold_results, kv_type)
    warm = engine.generate(PROMPTS, make_greedy_params(40))
    alignment = BLOCK_SIZE if kv_type == "q4" else 1
    assert [result.cached_tokens for result in warm] == [(len(p) - 1) // alignment * alignment for p in PROMPTS]
    assert_results_match(warm, cold_results, kv_type)
    assert_engine_idle(engine)


@pytest.mark.parametrize("overlap", [False, True])
def test_preempted_results_match_cold_results(tiny_model, kv_type, overlap):
    prompts, params = [make_random_prompt(60, seed) for seed in range(4)], make_greedy_params(150)
    large_engine = make_tiny_engine(tiny_model[0], kv_cache_type=kv_type)
    pool_bytes = get_min_pool_bytes(9 * BLOCK_SIZE, large_engine.core.runner.cache.layout)
    engine = make_poisoned_engine(tiny_model[0], kv_cache_type=kv_type, kv_cache_size=pool_bytes, overlap=overlap)
    results = engine.generate(prompts, params)
    assert engine.cache_stats()["preemptions"] > 0
    assert [result.cached_tokens for result in results] == [0] * 4
    assert_results_match(results, run_cold(large_engine, prompts, params), kv_type)
    assert_engine_idle(engine)


def test_the_next_turn_reuses_generated_tokens(tiny_model, kv_type):
    engine = make_poisoned_engine(tiny_model[0], kv_cache_type=kv_type)
    [turn] = engine.generate(make_random_prompt(20), make_greedy_params(100))
    follow_up = turn.prompt_token_ids + turn.token_ids + make_random_prompt(9, seed=1)
    warm = engine.generate(follow_up, make_greedy_params(10))
    assert warm[0].cached_tokens == (96 if kv_type == "q4" else 119)
    assert_results_match(warm, run_cold(engine, [follow_up], make_greedy_params(10)), kv_type)


@pytest.mark.parametrize("fault", ["block", "position"])
def test_tolerance_detects_an_injected_fault(tiny_model, kv_type, cold_results, monkeypatch, fault):
    engine = make_tiny_engine(tiny_model[0], kv_cache_type=kv_type)
    engine.generate(PROMPTS[:3], make_greedy_params(1))
    if fault == "block":
        engine.core.runner.cache.copy_block(1, 2)
    else:
        positions = engine.core.runner.inputs.attention[False]._positions
        monkeypatch.setattr(positions, "write_values", lambda values, write=positions.write_values: write(values + 1))
    warm = engine.generate(PROMPTS[:3], make_greedy_params(40))
    with pytest.raises(AssertionError):
        assert_results_match(warm, cold_results[:3], kv_type)


@pytest.mark.parametrize("length", [1, BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 1, 2 * BLOCK_SIZE])
def test_fully_cached_prompt_still_generates(tiny_model, kv_type, length):
    engine, prompt = make_poisoned_engine(tiny_model[0], kv_cache_type=kv_type), make_random_prompt(length)
    first = engine.generate(prompt, make_greedy_params(5))
    repeats = engine.generate(prompt, make_greedy_params(5)) + engine.generate([prompt] * 8, make_greedy_params(5))
    reusable = (length - 1) // BLOCK_SIZE * BLOCK_SIZE if kv_type == "q4" else length - 1
    assert [result.cached_tokens for result in repeats] == [reusable] * 9
    assert_results_match(repeats, first * 9, kv_type)
    assert_engine_idle(engine)


@pytest.mark.parametrize("overlap", [False, True])
def test_prefill_cancelled_at_any_chunk_caches_only_valid_blocks(tiny_model, kv_type, cold_results, overlap):
    engine = make_poisoned_engine(tiny_model[0], kv_cache_type=kv_type, max_num_batched_tokens=40, overlap=overlap)
    core, prompt = engine.core, PROMPTS[0]
    for step_count in range(1 + overlap, 5):
        core.add_request(
            Request(
                -step_count,
                prompt,
                core.info.resolve_params(prompt, make_greedy_params(40), "prompt"),
                Namespace(salt=str(step_count)),
            )
        )
        for _ in range(step_count):
            core.step()
        core.cancel_sequence(-step_count)
        engine.generate(make_random_prompt(90, step_count), make_greedy_params(3))
        resent = engine.generate(prompt, make_greedy_params(40), cache_salt=str(step_count))
        assert resent[0].cached_tokens >= 32 * (step_count - overlap)
        assert_results_match(resent, cold_results[:1], kv_type)
    assert_engine_idle(engine)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_nan_fails_one_request_and_is_not_cached(tiny_model, kv_type, cold_results, overlap):
    engine = make_tiny_engine(tiny_model[0], kv_cache_type=kv_type, max_num_batched_tokens=64, overlap=overlap)
    rope = engine.core.runner.decoder._rope_tables[0]
    failing_prompt, unaffected = PROMPTS[39], PROMPTS[2]
    original_row = rope[200].clone()
    rope[200] = math.nan
    results = engine.generate([failing_prompt, unaffected], make_greedy_params(40))
    assert [result.choices[0].finish_reason for result in results] == ["error", "length"]
    rope[200] = original_row
    resent = engine.generate([failing_prompt, unaffected], make_greedy_params(40))
    assert 0 < resent[0].cached_tokens <= 200
    assert_results_match(resent, [cold_results[39], cold_results[2]], kv_type)
    assert_engine_idle(engine)


def test_interrupt_during_a_step_does_not_affect_later_calls(tiny_model, monkeypatch):
    model_directory, model = tiny_model
    engine = make_poisoned_engine(model_directory)
    engine.generate(SYSTEM_PROMPT, make_greedy_params(1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.core.runner.cache, "copy_block", Mock(side_effect=KeyboardInterrupt))
        engine.generate(SYSTEM_PROMPT[:50] + make_random_prompt(5), make_greedy_params(1))
    for result in engine.generate([SYSTEM_PROMPT[:50] + make_random_prompt(5)] * 2, make_greedy_params(5)):
        assert_matches_oracle(model, result)
    assert result.cached_tokens > 0


def test_choices_share_their_prompt(tiny_model):
    engine = make_tiny_engine(tiny_model[0])
    [result] = engine.generate(SYSTEM_PROMPT, SamplingParams(max_tokens=10, n=6, seed=3))
    assert result.cached_tokens == 0 and len({tuple(choice.token_ids) for choice in result.choices}) == 6
    assert engine.cache_stats()["computed_tokens"] == len(SYSTEM_PROMPT) + 5 + 6 * 9


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_are_computed_in_chunks_even_for_a_cached_prompt(tiny_model, max_tokens):
    model_directory, model = tiny_model
    engine, prompt = make_tiny_engine(model_directory, max_num_seqs=4, overlap=True), make_random_prompt(1023)
    engine.generate(prompt, make_greedy_params(1))
    params = [make_greedy_params(max_tokens, prompt_logprobs=20, n=2), make_greedy_params(30), make_greedy_params(1)]
    scored, unaffected, plain = engine.generate([prompt, SYSTEM_PROMPT, prompt], params)
    expected = compute_reference_logprobs(model, prompt)[:-1]
    assert (scored.cached_tokens, plain.cached_tokens, len(scored.token_ids)) == (0, 1022, max_tokens)
    assert [entry.token for entry in scored.prompt_logprobs] == prompt[1:]
    token_logprobs = torch.tensor([entry.logprob for entry in scored.prompt_logprobs])
    top_logprobs = torch.tensor([[value for _, value in entry.top] for entry in scored.prompt_logprobs])
    torch.testing.assert_close(token_logprobs, expected[range(1022), prompt[1:]], atol=1e-3, rtol=0)
    torch.testing.assert_close(top_logprobs, expected.topk(20).values, atol=1e-3, rtol=0)
    assert_matches_oracle(model, unaffected)


@pytest.mark.parametrize("kv_type", ["auto", "q8", "q4"])
def test_engine_runs_end_to_end_on_the_triton_kernels(tiny_model, kv_type, monkeypatch):
    model_directory, model = tiny_model
    shared_steps = []

    def find_and_record(*args):
        shared_steps.append(find_shared_prefixes(*args))
        return shared_steps[-1]

    monkeypatch.setattr("trunkline.worker.attention.metadata_builder.find_shared_prefixes", find_and_record)
    monkeypatch.setattr("trunkline.worker.kv_quantization.format_selection.CALIBRATION_TOKENS", 40)
    options = {"kv_cache_type": kv_type, "max_num_batched_tokens": 80, "max_num_seqs": 6}
    engine = make_poisoned_engine(model_directory, kernels="triton", overlap=True, graphs=True, **options)
    prompts = [SYSTEM_PROMPT + make_random_prompt(3, seed) for seed in range(5)]
    results = engine.generate(prompts, [make_greedy_params(6)] + [make_greedy_params(3)] * 4)
    assert all(result.cached_tokens >= 160 for result in results[1:])
    assert any(shared_steps), "no run was read for several sequences at once"
    cpu_results = run_cold(make_tiny_engine(model_directory, **options), prompts, make_greedy_params(3))
    assert_results_match(results[1:], cpu_results[1:], kv_type)
    for result in results if kv_type == "auto" else ():
        assert_matches_oracle(model, result)
