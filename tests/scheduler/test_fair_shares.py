import itertools
import random
from array import array
from collections import Counter

import pytest

from tests.scheduler.simulation import Simulation, compute_expected_output
from trunkline.protocol.cache_control import Namespace
from trunkline.scheduler.request_queue import MAX_OVERTAKES
from trunkline.scheduler.sequence import Sequence
from trunkline.scheduler.token_budget import BACKGROUND_BUDGET_DIVISOR, allocate_token_budget

_first_tokens = itertools.count(100)


def add_sequences(sim, count, prompt_length=3, max_new_tokens=40, **fields):
    return [
        sim.add_sequence([next(_first_tokens), *range(prompt_length - 1)], max_new_tokens, **fields)
        for _ in range(count)
    ]


def run_steps(sim, step_count):
    for _ in range(step_count):
        sim.step()


def count_steps_to_first_token(sim, sequence):
    first_step = sim.step_count
    while len(sequence.tokens) == sequence.prompt_length:
        sim.step()
    return sim.step_count - first_step


def count_running(sim):
    return Counter(sequence.namespace[:2] for sequence in sim.scheduler.running.values())


def check_outputs(sim):
    sim.run_until_idle()
    for sequence in sim.sequences:
        prompt, output = sequence.tokens[: sequence.prompt_length], sequence.tokens[sequence.prompt_length :]
        assert list(output) == compute_expected_output(sequence.namespace, prompt, sequence.max_new_tokens)


FLOODS = {
    "slots": {"count": 12},
    "token budget": {"count": 3, "prompt_length": 100, "max_new_tokens": 1},
    "short prompts": {"count": 60, "prompt_length": 7, "max_new_tokens": 1},
    "blocks": {"count": 6, "prompt_length": 70, "max_new_tokens": 8},
}
QUIET_FIELDS = {
    "tenant": ({}, {"namespace": 1}),
    "subtenant": ({}, {"subtenant": "quiet"}),
    "priority": ({}, {"priority": -1}),
    "background": ({"is_background": True}, {}),
}


@pytest.mark.parametrize("overlap", [False, True], ids=["sequential", "overlapped"])
@pytest.mark.parametrize("level", QUIET_FIELDS)
@pytest.mark.parametrize("flood", FLOODS)
def test_first_token_during_a_flood_is_within_two_steps_of_its_time_alone(flood, level, overlap):
    flood_fields, quiet_fields = QUIET_FIELDS[level]
    sim = Simulation(78, token_budget=16, max_running=6, overlap=overlap)
    steps_alone = count_steps_to_first_token(sim, *add_sequences(sim, 1, 8, 1, **quiet_fields))
    add_sequences(sim, **FLOODS[flood], **flood_fields)
    run_steps(sim, 3)
    assert count_steps_to_first_token(sim, *add_sequences(sim, 1, 8, 1, **quiet_fields)) <= steps_alone + 2


@pytest.mark.parametrize("overlap", [False, True], ids=["sequential", "overlapped"])
def test_idle_slots_are_lent_and_reclaimed_by_tenant_and_then_subtenant(overlap):
    sim = Simulation(400, token_budget=64, max_running=12, overlap=overlap)
    add_sequences(sim, 13, max_new_tokens=20)
    run_steps(sim, 3)
    assert count_running(sim) == {("0", ""): 12}
    for subtenant in "abc":
        add_sequences(sim, 3, max_new_tokens=20, namespace=1, subtenant=subtenant)
    run_steps(sim, 3)
    assert count_running(sim) == {("0", ""): 6, ("1", "a"): 2, ("1", "b"): 2, ("1", "c"): 2}
    assert sim.scheduler.preemption_count == 6
    check_outputs(sim)
    assert sim.scheduler.preemption_count == 6


def test_priority_takes_nothing_from_another_tenant_or_subtenant():
    sim = Simulation(400, token_budget=64, max_running=4)
    add_sequences(sim, 2, namespace=1, priority=9)
    add_sequences(sim, 1, subtenant="other", priority=9)
    low_priority = add_sequences(sim, 1)
    sim.step()
    add_sequences(sim, 5, priority=-1000)
    run_steps(sim, 3)
    assert count_running(sim) == {("1", ""): 2, ("0", "other"): 1, ("0", ""): 1}
    assert [sequence for sequence in sim.sequences if sequence.was_preempted] == low_priority


def test_sequences_start_by_priority_and_then_by_cached_fraction():
    sim = Simulation(64, max_running=1)
    sim.add_sequence(range(12))
    sim.run_until_idle()
    last, third, first = (add_sequences(sim, 1, 12, 1, priority=priority)[0] for priority in (1, 0, -1))
    second = sim.add_sequence(range(13))
    sim.run_until_idle()
    assert [*sim.finished][1:] == [first.id, second.id, third.id, last.id]


def test_blocked_prompt_of_a_large_share_does_not_delay_a_smaller_share():
    sim = Simulation(40)
    add_sequences(sim, 1, 60, 90)
    run_steps(sim, 4)
    (blocked,) = add_sequences(sim, 1, 150, 1)
    for _ in range(MAX_OVERTAKES + 4):
        assert count_steps_to_first_token(sim, *add_sequences(sim, 1, 3, 1, namespace=1)) == 1
    assert blocked.id in sim.scheduler.waiting


def test_nothing_is_preempted_for_a_prompt_that_exceeds_its_share_of_blocks():
    sim = Simulation(40)
    add_sequences(sim, 4, 24, 4)
    sim.step()
    add_sequences(sim, 1, 120, 1, namespace=1)
    check_outputs(sim)
    assert sim.scheduler.preemption_count == 0


def test_pool_exhaustion_preempts_the_tenant_with_the_most_blocks():
    sim = Simulation(40, token_budget=128)
    add_sequences(sim, 4, 20, 30)
    sim.step()
    (newest,) = add_sequences(sim, 1, 3, 30, namespace=1)
    check_outputs(sim)
    assert sim.scheduler.preemption_count and not newest.was_preempted


def test_token_budget_is_max_min_fair_and_leaves_nothing_unused():
    rng = random.Random(0)
    for _ in range(500):
        demands = [
            (
                Sequence(index, array("i"), 1, Namespace(rng.choice("abc"), rng.choice("xy")), priority=index % 2),
                rng.choice([1, 1, 5, 200]),
            )
            for index in range(rng.randint(1, 12))
        ]
        budget = rng.choice([1, 4, 64, 256])
        allocations = dict(allocate_token_budget(demands, budget))
        assert sum(allocations.values()) == min(budget, sum(dict(demands).values()))
        demanded, allocated = Counter(), Counter()
        for sequence, num_tokens in demands:
            assert allocations.get(sequence, 0) <= num_tokens
            for share in (sequence.namespace[:1], sequence.namespace[:2]):
                demanded[share] += num_tokens
                allocated[share] += allocations.get(sequence, 0)
        for share, sibling in itertools.permutations(demanded, 2):
            if share[:-1] == sibling[:-1] and allocated[share] < demanded[share]:
                assert allocated[share] >= allocated[sibling] - 1


def test_background_gets_the_whole_budget_only_while_no_interactive_sequence_runs():
    background, interactive = Sequence(0, array("i"), 1, is_background=True), Sequence(1, array("i"), 1)
    assert allocate_token_budget([(background, 99)], 64) == [(background, 64)]
    assert allocate_token_budget([(background, 99), (interactive, 99)], 64) == [(interactive, 64)]
    expected = [(interactive, 1), (background, 64 // BACKGROUND_BUDGET_DIVISOR)]
    assert allocate_token_budget([(background, 99), (interactive, 1)], 64) == expected
