"""A tenant's prewarmed blocks in the radix tree: shared by its subtenants, whose own blocks stay private."""

import random
from array import array

import pytest

from tests.scheduler.simulation import VOCAB_SIZE, Simulation, compute_expected_output
from tests.scheduler.test_random_traffic import make_hybrid_options
from trunkline.protocol.cache_control import CacheControl, Namespace, Scope
from trunkline.scheduler.cache.radix_tree import count_common_tokens
from trunkline.scheduler.sequence import Sequence

BLOCK_SIZE = 4
SHARED_PROMPT = [0, 1, 2, 2, 1, 0, 0, 0, 2, 1, 1, 1]


def count_common(left, right):
    return count_common_tokens(array("i", left).tobytes(), array("i", right).tobytes())


def add_sequence(sim, subtenant, prompt, max_new_tokens=1):
    shared_blocks = count_common(prompt, SHARED_PROMPT) // BLOCK_SIZE if subtenant else 0
    sequence = Sequence(
        len(sim.sequences),
        array("i", prompt),
        max_new_tokens,
        Namespace("0", subtenant),
        cache_control=CacheControl(shared_blocks=shared_blocks),
    )
    sim.sequences.append(sequence)
    sim.scheduler.add_sequence(sequence)
    return sequence


def count_cached_tokens(sim, subtenant, prompt):
    sequence = add_sequence(sim, subtenant, prompt)
    sim.run_until_idle()
    return sequence.report.cached_tokens


@pytest.mark.parametrize("hybrid_type", [None, "windows", "states"])
def test_a_subtenant_hits_only_shared_blocks_and_its_own_tokens(hybrid_type):
    shared_hit_count = 0
    for seed in range(12):
        rng = random.Random(seed)
        sim = Simulation(
            rng.choice([12, 60]),
            BLOCK_SIZE,
            num_unquantized_slots=rng.choice([0, 8]),
            overlap=seed % 2,
            **make_hybrid_options(rng, hybrid_type, BLOCK_SIZE),
        )
        for now in range(30):
            sim.cache_manager.expire_blocks(now)
            source = rng.choice([SHARED_PROMPT, *(sequence.tokens for sequence in sim.sequences[-3:])])
            prompt = [*source[: rng.choice([24, rng.randrange(24)])], *rng.choices(range(VOCAB_SIZE), k=3)]
            add_sequence(sim, rng.choice(["", "a", "b", "c"]), prompt, rng.randrange(8))
            for _ in range(rng.choice([0, 2, 9])):
                sim.step()
            if rng.random() < 0.1:
                sim.scheduler.flush_cache(Scope("0", rng.choice([None, "a", "b"])))
        sim.run_until_idle()
        for sequence in sim.sequences:
            prompt = sequence.tokens[: sequence.prompt_length]
            expected = compute_expected_output(sequence.namespace, prompt, sequence.max_new_tokens)
            assert [*sequence.tokens[len(prompt) :]] == expected
            others = [other for other in sim.sequences if other is not sequence]
            own_tokens = max(
                count_common(prompt, other.tokens) * (other.namespace == sequence.namespace) for other in others
            )
            shared_tokens = count_common(prompt, SHARED_PROMPT)
            assert sequence.report.matched_tokens <= max(own_tokens, shared_tokens)
            earlier = [other for other in sim.sequences[: sequence.id] if other.namespace == sequence.namespace]
            shared_hit_count += bool(sequence.report.cached_tokens) and all(
                count_common(prompt, other.tokens) < sequence.report.cached_tokens for other in earlier
            )
        sim.scheduler.flush_cache(Scope("0"))
        sim.cache_manager.expire_blocks(99)
        assert not sim.cache_manager.tree.nodes and not sim.cache_manager.tree.list_first_nodes(Scope("0", "a"))
    assert shared_hit_count > 10


def test_shared_blocks_are_stored_once_and_survive_a_subtenant_flush():
    sim, prompt = Simulation(32, BLOCK_SIZE), [*SHARED_PROMPT, 1, 2, 0, 0, 1, 1]
    count_cached_tokens(sim, "", SHARED_PROMPT)
    assert [count_cached_tokens(sim, name, prompt) for name in ("a", "b", "a")] == [12, 12, 17]
    assert sim.cache_manager.block_counts_by_owner == {("0", ""): 3, ("0", "a"): 2, ("0", "b"): 2}
    running = add_sequence(sim, "a", prompt, 20)
    sim.step()
    assert running.block_table and sim.scheduler.flush_cache(Scope("0", "a")) >= 2
    assert [count_cached_tokens(sim, name, prompt) for name in ("a", "b", "")] == [12, 17, 12]
