"""Reuse beyond the prefix computes what its reference does, and its KV reaches only requests that allow it."""

import random
from array import array
from dataclasses import replace

import pytest
import torch

from testing.random_models import get_logprobs, make_greedy_params, make_random_prompt, save_family, save_tiny_model
from testing.random_vision_models import generate_outputs, make_image_file, save_vision_family
from testing.reuse_reference import measure_reuse_errors
from testing.speculation import count_draft_tokens, fix_step_costs, generate_with_predictions
from tests.engine_helpers import SMOL, TOLERANCE, assert_engine_idle, assert_matches_oracle, make_poisoned_engine
from tests.offload.test_tiers import disable_throughput_estimates, make_tier_options  # noqa: F401 (a fixture)
from trunkline import InvalidRequestError, StartupError
from trunkline.protocol.cache_control import CacheControl, Namespace, Scope
from trunkline.protocol.request import Request
from trunkline.scheduler.reuse.cache_manager import MIN_QUERY_TOKENS
from trunkline.worker.reuse.relevance import select_relevant_tokens

HEADER, QUERY = make_random_prompt(10, seed=50), make_random_prompt(30, seed=51)
FIRST, SECOND = ([index, *make_random_prompt(98, seed=index), index] for index in (1, 2))
SOURCE, REORDERED = HEADER + FIRST + SECOND, HEADER + SECOND + FIRST + QUERY
PARAMS = make_greedy_params(4)
BLOCK_BYTES = 32 * 1024
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 128}


def make_reuse_engine(model_directory, **options):
    defaults = {"cache_reuse": 64, "cache_reuse_recompute": 0.2, "max_num_batched_tokens": 48}
    return make_poisoned_engine(model_directory, **defaults | options)


@pytest.fixture(scope="module")
def shared_engine(tiny_model):
    return make_reuse_engine(tiny_model[0])


@pytest.fixture
def engine(shared_engine):
    """An engine that has cached only `SOURCE`."""
    shared_engine.core.reset()
    shared_engine.prewarm(SOURCE)
    yield shared_engine
    assert_engine_idle(shared_engine)


@pytest.fixture(scope="module")
def one_layer_model(tmp_path_factory):
    """The KV of a single layer depends only on each token and its position, so correct reuse is exact."""
    directory = tmp_path_factory.mktemp("one_layer")
    return directory, save_tiny_model(directory, head_dim=32, num_hidden_layers=1)


def get_counts(result):
    return result.cached_tokens, result.approximate_tokens, result.cache.recomputed_tokens


def run_requests(core, *requests):
    """Return the cache report of each request, which is a prompt, a namespace and cache controls."""
    reports = []
    for index, (prompt, namespace, fields) in enumerate(requests):
        params = core.info.resolve_params(prompt, PARAMS, "prompt")
        core.add_request(Request(index, prompt, params, namespace, CacheControl(allows_approximate=True, **fields)))
        while core.has_work:
            reports += [output.cache_report for output in core.step() if output.cache_report]
    return reports


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"cache_reuse_recompute": 0}),
        ("llama", {"kernels": "reference", "overlap": True, "graphs": True}),
        ("llama", {"kv_cache_type": "q8", "overlap": True, "graphs": True}),
        ("llama", {"cache_type_k": "q8", "kernels": "reference"}),
        ("llama", {"cache_type_v": "q8"}),
        ("yarn", {}),
        ("smollm3", {}),
        ("qwen3_moe", {}),
    ],
    ids=str,
)
def test_attention_and_logprobs_match_the_reference(tmp_path, family, options):
    if family in ("llama", "yarn"):
        model = save_tiny_model(tmp_path, head_dim=32, **({"rope_parameters": YARN} if family == "yarn" else {}))
    else:
        model = save_family(tmp_path, family)
    errors = measure_reuse_errors(engine := make_reuse_engine(tmp_path, **options), model)
    # Against an unquantized reference, q8 errs by up to 0.1, and wrong block means give 0.5 or more.
    tolerance = 0.15 if "q8" in options.values() else TOLERANCE["auto"]
    assert max(errors.logprob, errors.attention) < tolerance < errors.logprob_without_reuse / 2
    assert_engine_idle(engine)


@pytest.mark.parametrize("first_run_scale", [1e-6, 1, 1e3])
def test_each_run_has_its_most_attended_tokens_selected_whatever_its_total_attention(first_run_scale):
    first, second, unattended = torch.ones(40), torch.ones(60), torch.zeros(20)
    first[7], second[[3, 50]] = 4, 5
    selected = select_relevant_tokens([first * first_run_scale, second, unattended], 3)
    assert sorted(selected.tolist()) == [7, 43, 90]


def test_a_changed_timestamp_costs_only_the_recomputed_share_and_the_query(engine):
    computed_before = engine.core.scheduler.computed_tokens
    [result] = engine.generate([*HEADER[:5], 7, 7, 7, *SOURCE[6:]], make_greedy_params(1))
    reused_count = len(SOURCE) - 6 - MIN_QUERY_TOKENS
    assert get_counts(result) == (5, 0.8 * reused_count, 0.2 * reused_count)
    assert engine.core.scheduler.computed_tokens - computed_before == 3 + 0.2 * reused_count + MIN_QUERY_TOKENS


def test_recomputing_every_token_is_exact(tiny_model):
    engine = make_reuse_engine(tiny_model[0], cache_reuse_recompute=1)
    engine.prewarm(SOURCE)
    [result] = engine.generate(HEADER + SECOND + QUERY + FIRST + QUERY, PARAMS)
    assert get_counts(result) == (10, 0, 200)
    assert_matches_oracle(tiny_model[1], result)


def test_retries_choices_and_later_turns_hit_the_approximate_prefix_but_another_query_selects_anew(engine):
    computed_before = engine.core.scheduler.computed_tokens
    [first] = engine.generate(REORDERED, make_greedy_params(4, n=3))
    assert get_counts(first) == (10, 160, 40)
    assert engine.core.scheduler.computed_tokens - computed_before == 40 + len(QUERY) + 2 + 3 * 3
    assert all(choice.token_ids == first.token_ids for choice in first.choices)
    [retry] = engine.generate(REORDERED, PARAMS)
    assert get_counts(retry) == (10, len(REORDERED) - 11, 0)
    torch.testing.assert_close(get_logprobs(retry), get_logprobs(first), atol=TOLERANCE["auto"], rtol=0)
    [next_turn] = engine.generate(REORDERED + first.token_ids + QUERY, PARAMS)
    assert get_counts(next_turn) == (10, len(REORDERED) + 3 - 10, 0)
    [other_query] = engine.generate([*REORDERED[:-2], 0, 0], PARAMS)
    assert other_query.cache.recomputed_tokens >= 40


def test_a_document_first_computed_after_a_run_is_reused_too(engine):
    third = [3, *make_random_prompt(98, seed=3), 3]
    engine.generate(HEADER + SECOND + third + QUERY, PARAMS)
    assert get_counts(engine.generate(HEADER + third + QUERY[::-1], PARAMS)[0]) == (10, 80, 20)


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_approximate_kv_and_its_response_serve_no_request_that_opts_out(tiny_model, tmp_path, tier):
    tier_options = {} if tier == "device" else make_tier_options(tier, tmp_path)
    engine = make_reuse_engine(tiny_model[0], kv_cache_size=24 * BLOCK_BYTES, **tier_options)
    engine.prewarm(SOURCE)
    [approximate] = engine.generate(REORDERED, make_greedy_params(30))
    next_turn = REORDERED + approximate.token_ids + [1]
    for allows_approximate in (True, False):
        engine.core.offload_manager.drain_queues()
        if tier != "device":
            engine.core.scheduler.cache_manager.flush_cache(Scope())
        [result] = engine.generate(next_turn, PARAMS, approximate=allows_approximate)
        if allows_approximate:
            assert result.cache.tier == tier and result.approximate_tokens >= len(REORDERED)
    assert result.cached_tokens <= len(HEADER) and not result.approximate_tokens
    assert_matches_oracle(tiny_model[1], result)
    assert get_counts(engine.generate(next_turn, PARAMS)[0]) == (len(next_turn) - 1, 0, 0)
    assert_engine_idle(engine)


@pytest.mark.parametrize("case", ["lease", "prewarm", "prompt logprobs", "salt", "flush"])
def test_requests_that_need_exact_kv_or_have_no_source_reuse_no_run(engine, tiny_model, case):
    if case == "flush":
        engine.flush_cache()
    params = {"prewarm": make_greedy_params(0), "prompt logprobs": replace(PARAMS, prompt_logprobs=0)}.get(case, PARAMS)
    options = {"lease": {"ttl": 60}, "salt": {"cache_salt": "other"}}.get(case, {})
    [result] = engine.generate(REORDERED, params, **options)
    assert get_counts(result)[1:] == (0, 0)
    [warm] = engine.generate(REORDERED, PARAMS, approximate=False, **options)
    assert warm.cached_tokens == len(REORDERED) - 1
    assert_matches_oracle(tiny_model[1], warm)
    engine.release_leases()


def test_a_flush_hides_the_blocks_of_a_running_request_at_once(engine):
    stream = engine.stream_generate([*SOURCE, 1], make_greedy_params(20))
    next(stream)
    engine.flush_cache()
    assert get_counts(engine.generate(REORDERED, PARAMS)[0]) == (0, 0, 0)
    stream.close()


def test_runs_stay_within_a_subtenant_and_out_of_the_blocks_that_it_shares(engine):
    tenant, alice, bob = Namespace("tenant"), Namespace("tenant", "alice"), Namespace("tenant", "bob")
    reports = run_requests(
        engine.core,
        (SOURCE, alice, {}),
        (REORDERED, tenant, {"store_tokens": 0}),
        (REORDERED, bob, {}),
        (REORDERED, alice, {"shared_blocks": 1}),
    )
    assert [report.approximate_tokens + report.recomputed_tokens for report in reports] == [0, 0, 0, 210 - 32]
    assert not any(
        is_approximate
        for node, is_approximate in engine.core.scheduler.cache_manager.run_index.nodes.items()
        if node.namespace == tenant
    )


def test_a_prompt_with_an_image_reuses_no_run_and_its_later_text_is_no_source(tmp_path):
    model, control = save_vision_family(tmp_path, "idefics3"), CacheControl(allows_approximate=True)
    core, image = make_reuse_engine(tmp_path).core, make_image_file(56, 80, 1)

    def count_reused_tokens(*parts):
        [outputs] = generate_outputs(core, [model.build_prompt(*parts)], 1, cache=control)
        return outputs[0].cache_report.approximate_tokens + outputs[0].cache_report.recomputed_tokens

    assert count_reused_tokens(HEADER, FIRST, QUERY[::-1], image, SECOND, QUERY) == 0
    assert count_reused_tokens(QUERY, FIRST, QUERY[::-1], image, QUERY) == 0
    assert count_reused_tokens(REORDERED) == len(FIRST)


def test_drafts_change_no_output(engine):
    expected = engine.generate(REORDERED, params := make_greedy_params(40))
    engine.core.reset()
    fix_step_costs(engine).prewarm(SOURCE)
    [result] = generate_with_predictions(engine, expected, params, [0.2])
    assert get_counts(result) == (10, 160, 40) and result.token_ids == expected[0].token_ids
    assert min(count_draft_tokens(engine)) > 0


def test_admission_evicts_other_blocks_than_the_sources_of_its_runs(tiny_model):
    engine = make_reuse_engine(tiny_model[0], kv_cache_size=18 * BLOCK_BYTES, eviction_policy="lru")
    engine.prewarm(SOURCE)
    engine.prewarm(make_random_prompt(300, seed=7))
    assert get_counts(engine.generate(REORDERED, PARAMS)[0]) == (10, 160, 40)


@pytest.mark.parametrize("stage_count", range(1, 5))
def test_a_request_that_is_preempted_in_any_stage_gives_the_same_output(engine, stage_count):
    prompt = HEADER + SECOND + QUERY + FIRST + QUERY
    [expected] = engine.generate(prompt, PARAMS)
    engine.core.reset()
    engine.prewarm(SOURCE)
    scheduler, step_counter = engine.core.scheduler, iter(range(1000))
    schedule = scheduler.schedule

    def preempt_and_schedule():
        if next(step_counter) == stage_count:
            assert scheduler._preempt_sequences(list(scheduler.running.values()))
            engine.core.offload_coordinator.process_cache_events()
        return schedule()

    scheduler.schedule = preempt_and_schedule
    [result] = engine.generate(prompt, PARAMS)
    assert scheduler.preemption_count == 1 and get_counts(result) == get_counts(expected) == (10, 160, 40)
    torch.testing.assert_close(get_logprobs(result), get_logprobs(expected), atol=TOLERANCE["auto"], rtol=0)


@pytest.mark.parametrize(("layer_count", "overlap"), [(1, False), (1, True), (2, True)])
def test_random_traffic_in_a_small_pool(tiny_model, one_layer_model, layer_count, overlap):
    directory, model = one_layer_model if layer_count == 1 else tiny_model
    pool_options = {"kv_cache_size": 16 * layer_count * BLOCK_BYTES, "host_cache_size": "2MiB", "max_model_len": 512}
    engine = make_reuse_engine(directory, cache_reuse=32, overlap=overlap, graphs=overlap, **pool_options)
    documents = [make_random_prompt(random.randint(20, 70), seed) for seed in range(8)]
    history, approximate_count, step = [HEADER], 0, engine.core.step
    allocate_slots = (scheduler := engine.core.scheduler).cache_manager.allocate_slots

    def check_and_step():
        scheduler.check_invariants()
        return step()

    def allocate_or_force_preemption(sequence):
        must_preempt = len(scheduler.running) > 1 and scheduler.preemption_count < 2 * round_index
        return not must_preempt and allocate_slots(sequence)

    engine.core.step, scheduler.cache_manager.allocate_slots = check_and_step, allocate_or_force_preemption
    for round_index in range(6):
        prompts = [
            random.choice([HEADER, *history[-6:]])
            + [token for document in random.sample(documents, random.randint(0, 3)) for token in document]
            + QUERY[: random.randint(1, 30)]
            for _ in range(7)
        ]
        params = [make_greedy_params(random.choice([1, 3, 40]), n=random.choice([1, 1, 2])) for _ in prompts]
        allows_approximate = round_index % 3 != 2
        abandoned = engine.stream_generate([prompt[:-1] for prompt in prompts[:3]], PARAMS)
        next(abandoned)
        abandoned.close()
        for result in engine.generate(prompts, params, approximate=allows_approximate):
            approximate_count += result.approximate_tokens
            if layer_count == 1 or not result.approximate_tokens:
                assert_matches_oracle(model, result)
            assert allows_approximate or not result.approximate_tokens
            if len(result.prompt_token_ids) < 160:
                history.append(result.prompt_token_ids + result.token_ids)
    assert approximate_count > 300 and scheduler.preemption_count > 3 and not (scheduler._plans or scheduler._unplanned)
    assert_engine_idle(engine)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gemma3", {}, "--cache-reuse is not supported .* sliding-window layers"),
        ("qwen3_5", {}, "--cache-reuse is not supported .* recurrent layers"),
        (None, {"cache_type_v": "q4"}, "--cache-reuse cannot be combined with the KV cache type q4"),
        (None, {"speculative_method": "mtp"}, "--cache-reuse cannot be combined with --speculative-method mtp"),
        (None, {"cache_reuse": 3}, "--cache-reuse must be 0 or at least 16"),
        (None, {"cache_reuse_recompute": 1.5}, "--cache-reuse-recompute must be from 0 to 1"),
    ],
)
def test_unsupported_configurations_are_rejected_by_name(tmp_path, family, options, message):
    if family:
        save_family(tmp_path, family)
    with pytest.raises(StartupError, match=message):
        make_reuse_engine(tmp_path, **options)


def test_python_modules_are_reused_in_any_order_and_their_loads_end_with_the_request():
    engine = make_reuse_engine(SMOL, load_format="dummy", hf_overrides={"num_hidden_layers": 1, "hidden_size": 72})
    messages = [{"role": "user", "content": "Which is longer? " * 8}]
    for name, words in (("numbers", range(40)), ("squares", (number**2 for number in range(30)))):
        engine.prewarm(" ".join(map(str, words)), module=name)
    for modules in (["numbers", "squares"], ["squares", "numbers"]):
        assert engine.chat(messages, PARAMS, modules=modules)[0].approximate_tokens > 140
    with pytest.raises(InvalidRequestError, match=r"modules\[0\]: no module is named cubes"):
        engine.chat(messages, PARAMS, modules=["cubes"])
    engine.flush_cache()
    core, control = engine.core, CacheControl(allows_approximate=True, module_prompts=(array("i", FIRST),))
    core.add_request(
        Request(0, REORDERED, core.info.resolve_params(REORDERED, replace(PARAMS, n=2), ""), cache=control)
    )
    assert not core.step() and len(core.scheduler.running) == 1
    core.cancel_sequence(0)
    assert len(core.scheduler.running) == 1
    core.cancel_sequence(1)
    assert not core.has_work
    assert_engine_idle(engine)
