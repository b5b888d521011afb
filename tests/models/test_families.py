"""Compares the families with sliding windows, experts or recurrent layers against transformers."""

import pytest

from testing.random_models import FAMILY_CONFIGS, make_greedy_params, make_random_prompt, save_family
from tests.engine_helpers import (
    assert_engine_idle,
    assert_matches_oracle,
    assert_results_match,
    make_poisoned_engine,
    make_tiny_engine,
    run_cold,
)
from trunkline.kernels.kv_layout import BLOCK_SIZE
from trunkline.worker.attention.shared_prefixes import find_shared_prefixes
from trunkline.worker.memory_plan import get_min_pool_bytes

SYSTEM_PROMPT = make_random_prompt(170, seed=99)
PROMPTS = [SYSTEM_PROMPT + make_random_prompt(1 + 9 * seed, seed) for seed in range(8)]


@pytest.fixture(scope="module", params=FAMILY_CONFIGS)
def family(request, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp(request.param)
    return model_directory, save_family(model_directory, request.param)


@pytest.fixture
def shared_prefixes(monkeypatch):
    found = []

    def find_and_record(*args):
        found.extend(prefixes := find_shared_prefixes(*args))
        return prefixes

    monkeypatch.setattr("trunkline.worker.attention.metadata_builder.find_shared_prefixes", find_and_record)
    return found


def round_down_to_block(tokens):
    return tokens // BLOCK_SIZE * BLOCK_SIZE


@pytest.mark.parametrize(
    "options",
    [{"threads": 4}, {"max_num_batched_tokens": 23, "overlap": True, "graphs": True}, {"kernels": "reference"}],
    ids=str,
)
def test_cold_batched_and_warm_requests_match_transformers(family, options, shared_prefixes):
    model_directory, model = family
    engine = make_poisoned_engine(model_directory, max_model_len=512, **options)
    batched, warm = (engine.generate(PROMPTS, make_greedy_params(12)) for _ in range(2))
    assert [result.cached_tokens >= 160 for result in batched] == [False] + [True] * 7
    assert all(result.cached_tokens >= round_down_to_block(len(result.prompt_token_ids) - 1) for result in warm)
    assert shared_prefixes or "kernels" in options
    for result in batched + warm:
        assert_matches_oracle(model, result)
    # A model that repeats one token would hide a stale input token.
    assert sum(len(set(result.token_ids)) for result in batched) > 6 * len(batched)
    assert_engine_idle(engine)


def make_small_pool_engine(model_directory, **options):
    layout = make_tiny_engine(model_directory, max_model_len=256).core.runner.cache.layout
    size = get_min_pool_bytes(8 * BLOCK_SIZE, layout) + 4 * layout.hybrid_block_bytes
    return make_poisoned_engine(
        model_directory, max_model_len=256, kv_cache_size=size, side_cache_share=0.99, **options
    )


@pytest.mark.parametrize("overlap", [False, True])
def test_preempted_requests_match_transformers(family, overlap):
    model_directory, model = family
    engine = make_small_pool_engine(model_directory, overlap=overlap)
    for result in engine.generate([make_random_prompt(20 + seed, seed) for seed in range(4)], make_greedy_params(130)):
        assert_matches_oracle(model, result)
    assert engine.cache_stats()["preemptions"] > 0
    assert_engine_idle(engine)


def test_triton_kernels_match_transformers(family, monkeypatch):
    """Cover chunked prefill, batching, cache hits and preemption in one short run, because the interpreter is slow."""
    model_directory, model = family
    engine = make_small_pool_engine(
        model_directory, kernels="triton", overlap=True, graphs=True, max_num_batched_tokens=48, max_num_seqs=2
    )
    scheduler, allocate_slots = engine.core.scheduler, engine.core.scheduler.cache_manager.allocate_slots
    monkeypatch.setattr(
        scheduler.cache_manager,
        "allocate_slots",
        lambda sequence: (
            (sequence.num_scheduled_tokens < 64 or scheduler.preemption_count) and allocate_slots(sequence)
        ),
    )
    results = engine.generate(
        [SYSTEM_PROMPT[:33] + make_random_prompt(28, seed) for seed in range(2)], make_greedy_params(6)
    )
    assert results[1].cached_tokens >= 32 and scheduler.preemption_count
    for result in results:
        assert_matches_oracle(model, result)


@pytest.mark.parametrize("kv_cache_type", ["q8", "q4"])
def test_quantized_cache_hits_match_cold_runs(family, kv_cache_type):
    engine = make_poisoned_engine(family[0], kv_cache_type=kv_cache_type, max_model_len=512)
    warm = engine.generate(PROMPTS[:4], make_greedy_params(12))
    assert all(result.cached_tokens >= 160 for result in warm[1:])
    assert_results_match(warm, run_cold(engine, PROMPTS[:4], make_greedy_params(12)), kv_cache_type)
    assert_engine_idle(engine)


def test_each_turn_reuses_its_history(family):
    model_directory, model = family
    engine = make_poisoned_engine(model_directory, max_model_len=1024)
    history = []
    unrelated = make_random_prompt(300, seed=7)
    for turn in range(4):
        [result] = engine.generate(history + make_random_prompt(21 if turn else 640, turn), make_greedy_params(45))
        assert result.cached_tokens >= 0.95 * len(history)
        history = result.prompt_token_ids + result.token_ids
        engine.generate(unrelated, make_greedy_params(1), cache_salt=str(turn))
    assert_matches_oracle(model, result)


def test_running_request_holds_only_its_sliding_window(tmp_path):
    model = save_family(tmp_path, "gemma3")
    layout = make_tiny_engine(tmp_path).core.runner.cache.layout
    engine = make_poisoned_engine(tmp_path, max_model_len=1024, kv_cache_size=get_min_pool_bytes(1024, layout))
    assert engine.cache_stats()["side_blocks"]["total"] == 5
    assert_matches_oracle(model, engine.generate(make_random_prompt(900), make_greedy_params(100))[0])


@pytest.mark.parametrize("kv_cache_type", ["auto", "q4"])
def test_kv_sharing_layers_run_only_on_the_last_prompt_row(tmp_path, monkeypatch, kv_cache_type):
    save_family(tmp_path, "gemma4")
    engine = make_poisoned_engine(tmp_path, kv_cache_type=kv_cache_type, max_model_len=512, max_num_batched_tokens=100)
    row_counts = []
    ops = engine.core.runner.decoder.ops
    monkeypatch.setattr(
        ops,
        "run_paged_attention",
        lambda q, *rest, run_attention=ops.run_paged_attention: row_counts.append(len(q)) or run_attention(q, *rest),
    )
    prompts = [make_random_prompt(length, seed=length) for length in (20, 32, 33, 97, 250)]
    gathered_results = run_cold(engine, prompts[:1], make_greedy_params(4)) + engine.generate(
        prompts[1:], make_greedy_params(4)
    )
    assert row_counts[:4] == [20, 20, 1, 1]
    # `prompt_logprobs` runs every row through every layer.
    assert_results_match(
        gathered_results,
        engine.generate(prompts, make_greedy_params(4, prompt_logprobs=0), cache_salt="scored"),
        kv_cache_type,
    )
