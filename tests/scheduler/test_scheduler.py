import pytest

from tests.scheduler.simulation import Simulation
from trunkline.scheduler.request_queue import MAX_OVERTAKES


def make_distinct_prompt(tag, length):
    return [100 + tag, *range(10, 9 + length)]


def test_hit_has_token_granularity_and_preserves_the_cached_prefix():
    sim = Simulation(32)
    first = sim.add_sequence(range(20, 34))
    sim.run_until_idle()
    branch, repeated = sim.add_sequence([*range(20, 30), 7, 7, 7]), sim.add_sequence(range(20, 34))
    sim.run_until_idle()
    assert (first.report.cached_tokens, branch.report.cached_tokens, repeated.report.cached_tokens) == (0, 10, 13)


def test_hit_has_block_granularity_with_an_unquantized_pool():
    sim = Simulation(32, num_unquantized_slots=8)
    sim.add_sequence(range(20, 34))
    sim.run_until_idle()
    repeated = sim.add_sequence(range(20, 34))
    sim.run_until_idle()
    assert repeated.report.cached_tokens == 12


def test_next_turn_reuses_the_response():
    sim = Simulation(32)
    turn = sim.add_sequence(range(10), max_new_tokens=13)
    sim.run_until_idle()
    follow_up = sim.add_sequence([*turn.tokens, 5, 5])
    sim.run_until_idle()
    assert follow_up.report.cached_tokens == 22


def test_namespaces_share_nothing():
    sim = Simulation(32)
    sim.add_sequence(range(20), namespace=1)
    other_tenant, owner = sim.add_sequence(range(20), namespace=2), sim.add_sequence(range(20), namespace=1)
    sim.run_until_idle()
    assert (other_tenant.report.cached_tokens, owner.report.cached_tokens) == (0, 19)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("num_unquantized_slots", [0, 40])
def test_a_prefix_in_flight_is_computed_once(overlap, num_unquantized_slots):
    sim = Simulation(64, overlap=overlap, num_unquantized_slots=num_unquantized_slots)
    for tag in range(6):
        sim.add_sequence([*range(20, 60), *make_distinct_prompt(tag, 3)])
    sim.run_until_idle()
    assert sim.scheduler.computed_tokens == 40 + 6 * 3


def test_identical_blocks_computed_concurrently_are_stored_once():
    sim = Simulation(32)
    duplicates = [sim.add_sequence([1, 2], max_new_tokens=30) for _ in range(2)]
    for _ in range(20):
        sim.step()
    assert duplicates[0].block_table[:5] == duplicates[1].block_table[:5]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    sim = Simulation(8, policy="lru")
    for tag in (0, 1, 0, 2):
        sim.add_sequence(make_distinct_prompt(tag, 12 if tag < 2 else 15))
        sim.run_until_idle()
    assert [sim.cache_manager.match_prefix(sim.sequences[tag]).block_count for tag in (0, 1)] == [3, 1]


def test_prompts_that_together_exceed_the_pool_do_not_thrash():
    sim = Simulation(100)
    sequences = [sim.add_sequence(make_distinct_prompt(tag, 88), max_new_tokens=24) for tag in range(5)]
    sim.run_until_idle()
    assert all(len(sequence.tokens) == 112 for sequence in sequences)
    assert sim.scheduler.preemption_count > 0
    assert sim.scheduler.computed_tokens - 5 * 23 < 1.3 * 5 * 88


def test_long_prompt_delays_neither_decodes_nor_a_short_prompt():
    sim = Simulation(400, token_budget=64)
    streams = [sim.add_sequence(make_distinct_prompt(tag, 3), max_new_tokens=50) for tag in range(4)]
    sim.step()
    long_sequence = sim.add_sequence(make_distinct_prompt(8, 1000))
    sim.step()
    short_sequence = sim.add_sequence(make_distinct_prompt(9, 20))
    sim.step()
    assert short_sequence.id in sim.finished and 0 < long_sequence.num_computed_tokens < 1000
    assert [len(stream.tokens) for stream in streams] == [3 + 3] * 4


@pytest.mark.parametrize("prompt_count", [1, 2])
def test_the_attention_of_a_step_beside_a_stream_does_not_grow_with_the_prompts(prompt_count):
    sim = Simulation(900, token_budget=64)
    sim.scheduler.balanced_context_length = 100
    stream = sim.add_sequence(make_distinct_prompt(0, 3), max_new_tokens=400)
    sim.step()
    prompts = [sim.add_sequence(make_distinct_prompt(tag + 1, 700)) for tag in range(prompt_count)]
    step_costs = []
    while not all(prompt.id in sim.finished for prompt in prompts):
        starts = [prompt.num_computed_tokens for prompt in prompts]
        sim.step()
        step_costs.append(
            sum(start * (p.num_computed_tokens - start) for p, start in zip(prompts, starts, strict=True))
        )
    # The prompts that are before position 100 may take the rest of the budget.
    assert 64 * 100 / 2 < max(step_costs) <= prompt_count * 64 * 100
    assert len(stream.tokens) == 3 + 1 + len(step_costs)


@pytest.mark.parametrize("has_batch_job", [False, True])
def test_a_long_prompt_takes_the_whole_budget_if_no_interactive_sequence_decodes(has_batch_job):
    sim = Simulation(400, token_budget=64)
    sim.scheduler.balanced_context_length = 100
    if has_batch_job:
        sim.add_sequence(make_distinct_prompt(0, 3), max_new_tokens=50, is_background=True)
        sim.step()
    prompt = sim.add_sequence(make_distinct_prompt(1, 1000))
    for _ in range(10):
        sim.step()
    assert prompt.num_computed_tokens == 640


def test_short_prompts_cannot_starve_a_long_one():
    sim = Simulation(400, token_budget=16)
    long_sequence = sim.add_sequence(make_distinct_prompt(0, 160))
    for tag in range(1, 25):
        sim.add_sequence(make_distinct_prompt(tag, 16))
        sim.step()
    assert long_sequence.id in sim.finished


def test_prompt_that_does_not_fit_is_overtaken_at_most_max_overtakes_times():
    sim = Simulation(40)
    sim.add_sequence(make_distinct_prompt(0, 8), max_new_tokens=60)
    large_sequence = sim.add_sequence(make_distinct_prompt(1, 155))
    small_sequences = [sim.add_sequence(make_distinct_prompt(tag, 2)) for tag in range(2, 40)]
    while large_sequence.id not in sim.scheduler.running:
        sim.step()
    assert sum(sequence.id in sim.finished for sequence in small_sequences) == MAX_OVERTAKES


@pytest.mark.parametrize("step_count", range(4))
def test_cancellation_releases_blocks_immediately_and_caches_computed_chunks(step_count):
    sim = Simulation(32)
    cancelled = sim.add_sequence(range(70))
    for _ in range(step_count):
        sim.step()
    sim.scheduler.cancel_sequence(cancelled.id)
    assert sim.cache_manager.pool.active_count == 0
    retry = sim.add_sequence(range(70))
    sim.run_until_idle()
    assert retry.report.cached_tokens == 16 * step_count
