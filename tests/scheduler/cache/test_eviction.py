import random

import pytest

from bench.eviction import SYNTHETIC_TRACES, measure_hit_rate
from tests.scheduler.simulation import Simulation
from trunkline.frontend.diagnostics.loss_reason import determine_loss_reason
from trunkline.scheduler.cache.eviction_manager import TOOL_CALL_RETENTION_SECONDS
from trunkline.scheduler.request_queue import MAX_OVERTAKES


def make_prompt(tag, length=40):
    return [1000 + tag, *range(10, 9 + length)]


def run_request(sim, tokens, **fields):
    sequence = sim.add_sequence(tokens, **fields)
    sim.run_until_idle(max_steps=10**6)
    return sequence.report


def run_unique_prompts(sim, prompt_count, first_tag=0, **fields):
    for tag in range(first_tag, first_tag + prompt_count):
        run_request(sim, make_prompt(100 + tag), **fields)


@pytest.mark.parametrize(("policy", "survives"), [("adaptive", True), ("lfu", True), ("lru", False)])
def test_reused_prefix_survives_many_unique_prompts(policy, survives):
    sim = Simulation(64, token_budget=64, policy=policy)
    for _ in range(3):
        run_request(sim, make_prompt(0))
    run_unique_prompts(sim, 40)
    report = run_request(sim, make_prompt(0))
    assert (report.cached_tokens, determine_loss_reason(report)) == ((39, None) if survives else (0, "evicted"))


def test_hit_count_is_restored_after_eviction():
    sim = Simulation(64, token_budget=64)
    run_request(sim, make_prompt(0))
    run_unique_prompts(sim, 10)
    assert run_request(sim, make_prompt(0)).lost_tokens == 36
    run_unique_prompts(sim, 10, first_tag=10)
    assert run_request(sim, make_prompt(0)).cached_tokens == 39


def test_formerly_popular_prefixes_are_evicted_for_currently_popular_ones():
    sim = Simulation(64, token_budget=64)
    for tags in (range(6), range(10, 16)):
        reports = [run_request(sim, make_prompt(tag)) for _ in range(8) for tag in tags]
    assert [report.cached_tokens for report in reports[-6:]] == [39] * 6


@pytest.mark.parametrize("name", SYNTHETIC_TRACES)
def test_adaptive_hit_rate_is_not_below_lru(name):
    trace = SYNTHETIC_TRACES[name](random.Random(1), 1000)
    for capacity in (400, 2500):
        assert measure_hit_rate(trace, capacity, "adaptive") > measure_hit_rate(trace, capacity, "lru") - 0.005


def test_prefix_of_a_queued_request_is_not_evicted():
    sim = Simulation(32, token_budget=64, max_running=1)
    run_request(sim, make_prompt(0))
    # Tenants are served round-robin, so these are all admitted first.
    for tag in range(8):
        sim.add_sequence(make_prompt(100 + tag), namespace=1 + tag)
    queued = sim.add_sequence(make_prompt(0))
    sim.run_until_idle()
    assert queued.report.cached_tokens >= 36


@pytest.mark.parametrize(
    ("seconds", "expected_cached_tokens"), [(TOOL_CALL_RETENTION_SECONDS - 1, 40), (TOOL_CALL_RETENTION_SECONDS, 0)]
)
def test_conversation_is_retained_during_a_tool_call(seconds, expected_cached_tokens):
    sim = Simulation(32, token_budget=64)
    run_request(sim, make_prompt(0))
    sim.cache_manager.eviction_manager.retain_for_tool_call(sim.scheduler.cache_events[-1].last_node)
    run_unique_prompts(sim, 10)
    sim.cache_manager.expire_blocks(seconds)
    run_unique_prompts(sim, 10, first_tag=10)
    assert run_request(sim, make_prompt(0, 50)).cached_tokens == expected_cached_tokens


@pytest.mark.parametrize("num_unquantized_slots", [0, 12])
@pytest.mark.parametrize("policy", ["adaptive", "lru"])
def test_reserved_blocks_are_evicted_only_by_their_own_tenant(policy, num_unquantized_slots):
    sim = Simulation(
        40, token_budget=64, policy=policy, reserved_blocks={"1": 12}, num_unquantized_slots=num_unquantized_slots
    )
    run_request(sim, make_prompt(0), namespace=1)
    for tag in range(30):
        sim.add_sequence(make_prompt(100 + tag, 3 + tag * 3), max_new_tokens=9)
    sim.run_until_idle()
    assert run_request(sim, make_prompt(0, 41), namespace=1).cached_tokens == 40
    assert run_request(sim, make_prompt(1, 158), namespace=1).cached_tokens == 0


def test_blocks_expire_after_max_age():
    sim = Simulation(64, token_budget=64, max_age=10)
    for now, tokens in ((0, make_prompt(0)), (6, make_prompt(0, 21)), (12, make_prompt(1))):
        sim.cache_manager.expire_blocks(now)
        run_request(sim, tokens)
    report = run_request(sim, make_prompt(0))
    assert (report.cached_tokens, determine_loss_reason(report)) == (20, "expired")
    sim.cache_manager.expire_blocks(23)
    assert len(sim.cache_manager.pool.free_blocks) == 64


def get_admission_order(sim):
    sim.scheduler.cache_events.clear()
    sim.run_until_idle()
    return [event.sequence for event in sim.scheduler.cache_events if not event.is_finished]


def test_cached_prompts_overtake_an_uncached_one_at_most_max_overtakes_times():
    sim = Simulation(64, token_budget=64, max_running=1)
    run_request(sim, make_prompt(0))
    cold = sim.add_sequence(make_prompt(1))
    for tag in range(40):
        sim.add_sequence([*make_prompt(0), tag])
    assert get_admission_order(sim).index(cold) == MAX_OVERTAKES


def test_uncached_request_does_not_wait_for_cached_requests_of_another_tenant():
    sim = Simulation(64, token_budget=64, max_running=1)
    for tag in range(100):
        sim.add_sequence([*make_prompt(0), tag], max_new_tokens=3)
    for _ in range(5):
        sim.step()
    started, cold = set(sim.scheduler.running), sim.add_sequence(make_prompt(1), namespace=1)
    assert [sequence for sequence in get_admission_order(sim) if sequence.id not in started].index(cold) <= 1


def test_long_prefill_does_not_evict_prefixes_for_their_unquantized_slots():
    sim, documents = Simulation(200, token_budget=64, num_unquantized_slots=8), [[index] * 40 for index in range(5)]
    for prompt in (*documents, [9] * 200):
        sim.add_sequence(prompt)
        sim.run_until_idle()
    repeated = sim.add_sequence(documents[0])
    sim.run_until_idle()
    assert repeated.report.cached_tokens == 36 and not sim.cache_manager.eviction_manager.eviction_counts
