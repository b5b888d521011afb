"""With right, wrong and partly right drafts, a request gives the result of plain decoding."""

import math

import pytest

from testing.random_models import make_greedy_params, make_random_prompt, save_family
from testing.speculation import count_draft_tokens, fix_step_costs, generate_with_predictions
from tests.engine_helpers import (
    assert_engine_idle,
    assert_matches_oracle,
    assert_results_match,
    make_poisoned_engine,
    make_tiny_engine,
    run_cold,
)
from trunkline import SamplingParams
from trunkline.kernels.kv_layout import BLOCK_SIZE
from trunkline.worker.memory_plan import get_min_pool_bytes

PROMPTS = [make_random_prompt(70, seed=99) + make_random_prompt(1 + 9 * seed, seed) for seed in range(6)]
LAYER_TYPES = ["linear_attention", "full_attention"]


def make_engines(model_directory, **options):
    """Return an engine without speculation, and one with it."""
    return (
        make_tiny_engine(model_directory, speculative_method="none", **options),
        fix_step_costs(make_poisoned_engine(model_directory, **options)),
    )


def assert_drafts_were_mixed(engine, min_count=30):
    assert min(count_draft_tokens(engine)) >= min_count
    assert_engine_idle(engine)


@pytest.mark.parametrize(
    ("family", "kv_type", "options"),
    [
        (None, "auto", {}),
        (None, "q8", {"overlap": True, "graphs": True}),
        (None, "q4", {"overlap": True}),
        ("gemma4", "auto", {"graphs": True}),
        ("gpt_oss", "q4", {}),
        ("qwen3_5", "auto", {"overlap": True, "graphs": True}),
        ("qwen3_5", "q8", {}),
    ],
    ids=str,
)
def test_outputs_and_the_cache_that_they_leave_match_plain_decoding(tiny_model, tmp_path, family, kv_type, options):
    if family:
        save_family(tmp_path, family)
    plain, speculative = make_engines(tmp_path if family else tiny_model[0], kv_cache_type=kv_type, **options)
    params = make_greedy_params(80)
    expected = plain.generate(PROMPTS, params)
    results = generate_with_predictions(speculative, expected, params)
    assert_results_match(results, expected, kv_type)
    assert_drafts_were_mixed(speculative)

    follow_ups = [result.prompt_token_ids + result.token_ids + [1, 2] for result in results]
    warm = speculative.generate(follow_ups, make_greedy_params(4))
    assert all(result.cached_tokens >= len(result.prompt_token_ids) - 2 - BLOCK_SIZE for result in warm)
    assert_results_match(warm, run_cold(plain, follow_ups, make_greedy_params(4)), kv_type)


@pytest.mark.parametrize("overlap", [False, True])
def test_every_sampling_feature_gives_the_plain_output(tiny_model, overlap):
    plain, speculative = make_engines(tiny_model[0], overlap=overlap)
    features = [
        {"temperature": 1.3, "top_p": 0.9},
        {"temperature": 0.7, "top_k": 20, "min_p": 0.02, "logit_bias": {5: 4.0, 9: -100}},
        {"temperature": 0, "repetition_penalty": 1.6},
        {"temperature": 0.4, "presence_penalty": -1.5, "frequency_penalty": 0.8},
        {"temperature": 1, "stop_token_ids": range(30), "min_tokens": 41},
        {"temperature": 1, "stop_token_ids": range(8), "prompt_logprobs": 1},
    ]
    params = [SamplingParams(max_tokens=70, seed=7, logprobs=2, **fields) for fields in features]
    expected = plain.generate(PROMPTS, params)
    assert [result.choices[0].finish_reason for result in expected[3:]] == ["length", "stop", "stop"]
    assert len(expected[4].token_ids) > 41
    for error_rate in (0.2, 0):
        results = generate_with_predictions(speculative, expected, params, [error_rate])
        assert_results_match(results, expected, "auto")
    assert_drafts_were_mixed(speculative)


def test_preempted_sequences_match_plain_decoding(tiny_model):
    plain = make_tiny_engine(tiny_model[0], speculative_method="none")
    pool_bytes = get_min_pool_bytes(9 * BLOCK_SIZE, plain.core.runner.cache.layout)
    speculative = fix_step_costs(make_poisoned_engine(tiny_model[0], kv_cache_size=pool_bytes, overlap=True))
    params = make_greedy_params(120)
    expected = plain.generate([make_random_prompt(50, seed) for seed in range(4)], params)
    assert_results_match(generate_with_predictions(speculative, expected, params), expected, "auto")
    assert speculative.cache_stats()["preemptions"] > 0
    assert_drafts_were_mixed(speculative)


def test_a_nan_in_a_rejected_row_does_not_fail_the_request(tiny_model):
    plain, speculative = make_engines(tiny_model[0])
    [full] = plain.generate(PROMPTS[0], make_greedy_params(30))
    stop_index = next(index for index in range(5, 30) if full.token_ids[index] not in full.token_ids[:index])
    params = make_greedy_params(30, stop_token_ids=[full.token_ids[stop_index]])
    expected = plain.generate(PROMPTS[0], params)
    # The draft continues past the stop token, to a position that plain decoding never computes.
    full.token_ids[stop_index] = full.token_ids[0]
    speculative.core.runner.decoder._rope_tables[0][len(PROMPTS[0]) + stop_index :] = math.nan
    assert_results_match(generate_with_predictions(speculative, [full], params) * 2, expected * 2, "auto")
    assert count_draft_tokens(speculative)[1] > 0


def test_recurrent_states_are_replayed_by_the_triton_kernels(tmp_path):
    model, params = (
        save_family(tmp_path, "qwen3_5", num_hidden_layers=2, layer_types=LAYER_TYPES),
        make_greedy_params(9),
    )
    [expected] = make_tiny_engine(tmp_path, speculative_method="none").generate([3, 1, 4, 1, 5], params)
    expected.token_ids[4] += 1
    options = {"kernels": "triton", "graphs": True, "max_num_batched_tokens": 8, "max_num_seqs": 1}
    engine = fix_step_costs(make_poisoned_engine(tmp_path, **options))
    assert_matches_oracle(model, *generate_with_predictions(engine, [expected], params))
    assert_drafts_were_mixed(engine, 2)
