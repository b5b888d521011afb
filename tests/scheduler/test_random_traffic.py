import math
import random

import pytest

from tests.scheduler.simulation import VOCAB_SIZE, Simulation, compute_expected_output
from trunkline.protocol.cache_control import CacheControl, Scope
from trunkline.scheduler.cache.hybrid_cache_manager import RecurrentStateManager, SlidingWindowManager


def make_hybrid_options(rng, hybrid_type, block_size):
    """Return the `Simulation` options for a hybrid pool, which may be as small as the engine's minimum."""
    extra_blocks = rng.choice([0, 3, 40])
    if hybrid_type == "windows":
        window = rng.randint(2, 3 * block_size)
        checkpoint_span = math.ceil((window - 1) / block_size)
        return {
            "hybrid_manager": SlidingWindowManager(
                2 * checkpoint_span + 1 + extra_blocks, checkpoint_span, block_size, {"1": extra_blocks // 2}
            ),
            "window": window,
        }
    return (
        {"hybrid_manager": RecurrentStateManager(2 + extra_blocks, 1, block_size, {"1": extra_blocks // 2})}
        if hybrid_type == "states"
        else {}
    )


def make_share_options(rng):
    return {"subtenant": rng.choice("aab"), "priority": rng.choice([0, 0, -1, 1]), "is_background": rng.random() < 0.2}


def run_random_traffic(seed, has_unquantized_pool, overlap, hybrid_type=None, has_drafts=False):
    rng = random.Random(seed)
    total_blocks, block_size = rng.choice([10, 16, 40]), rng.choice([2, 4, 8])
    reserved = rng.choice([0, 0, total_blocks // 3])
    sim = Simulation(
        total_blocks,
        block_size,
        rng.choice([1, 5, 24]),
        rng.choice([2, 12]),
        rng.choice([2, 5, 30]) if has_unquantized_pool else 0,
        overlap,
        has_offload_tier=seed % 2 == 1,
        draft_rng=random.Random(seed) if has_drafts else None,
        policy=rng.choice(["adaptive", "lru", "lfu"]),
        reserved_blocks={"1": reserved},
        **make_hybrid_options(rng, hybrid_type, block_size),
    )
    if seed % 5 < 2:
        sim.scheduler.balanced_context_length = 6
    capacity_tokens = (total_blocks - reserved) * block_size
    cancelled = set()
    for now in range(60):
        sim.cache_manager.expire_blocks(now)
        earlier_tokens = rng.choice(sim.sequences[-6:]).tokens if sim.sequences else []
        prompt = list(earlier_tokens[: rng.choice([len(earlier_tokens), rng.randint(0, len(earlier_tokens))])])
        prompt += [rng.randrange(VOCAB_SIZE) for _ in range(rng.randint(0 if prompt else 1, 2 * block_size))]
        prompt = prompt[: capacity_tokens - 1]
        sim.add_sequence(
            prompt,
            rng.randint(0, min(6 * block_size, capacity_tokens - len(prompt))),
            namespace=int(rng.random() < 0.15),
            **make_share_options(rng) if seed % 3 == 2 else {},
            cache_control=CacheControl(
                store_tokens=rng.choice([0, block_size + 1]) if rng.random() < 0.1 else math.inf,
                max_age=rng.choice([3, math.inf, math.inf]),
            ),
            stop_tokens=frozenset([0] if rng.random() < 0.2 else []),
            num_scored_tokens=0 if rng.random() < 0.1 else None,
        )
        for _ in range(rng.choice([0, 0, 1, 3, 12])):
            sim.step()
        target_id = rng.choice(sim.sequences[-8:]).id
        if rng.random() < 0.15 and target_id not in sim.finished:
            sim.scheduler.cancel_sequence(target_id)
            cancelled.add(target_id)
        elif rng.random() < 0.04:
            sim.poisoned.add(target_id)
        elif rng.random() < 0.04:
            sim.scheduler.flush_cache(Scope(rng.choice("01")))
        elif sim.scheduler.cache_events and (last_node := sim.scheduler.cache_events[-1].last_node):
            sim.cache_manager.retain_for_tool_call(last_node)
    sim.run_until_idle()

    assert sim.finished.keys() | cancelled == set(range(60))
    for sequence in sim.sequences:
        if sim.finished.get(sequence.id) in ("stop", "length"):
            prompt, output = (
                sequence.tokens[: sequence.prompt_length],
                sequence.tokens[sequence.prompt_length :],
            )
            expected = compute_expected_output(
                sequence.namespace, prompt, sequence.max_new_tokens, sequence.stop_tokens
            )
            assert list(output) == expected
            assert 0 <= sequence.report.cached_tokens < len(prompt)
            assert sequence.num_scored_tokens in (None, len(prompt) - 1)
        elif sequence.id not in cancelled:
            assert sequence.id in sim.poisoned
    pool_sized_sequence = sim.add_sequence([9] * (capacity_tokens - 1))
    sim.run_until_idle()
    assert sim.finished[pool_sized_sequence.id] == "length"
    sim.cache_manager.expire_blocks(1000)
    assert all(node.expires_at == math.inf for node in sim.cache_manager.tree.nodes.values() if not node.children)
    assert not any(node.pending_request_count for node in sim.cache_manager.tree.nodes.values())
    return sim


@pytest.mark.parametrize("overlap", [False, True], ids=["sequential", "overlapped"])
@pytest.mark.parametrize("has_unquantized_pool", [False, True], ids=["one pool", "unquantized pool"])
def test_every_row_attends_to_each_key_once_and_every_request_finishes(has_unquantized_pool, overlap):
    runs = [run_random_traffic(seed, has_unquantized_pool, overlap) for seed in range(30)]
    assert sum(sim.scheduler.preemption_count for sim in runs) > 20
    assert sum(sim.shared_item_count for sim in runs) > 100
    assert (
        sum(bool(sequence.report and sequence.report.cached_tokens) for sim in runs for sequence in sim.sequences) > 300
    )


@pytest.mark.parametrize("hybrid_type", ["windows", "states"])
def test_every_row_reads_the_correct_window_or_recurrent_state(hybrid_type):
    runs = [run_random_traffic(seed, seed % 3 == 0, seed % 4 > 1, hybrid_type) for seed in range(36)]
    assert sum(sim.scheduler.preemption_count for sim in runs) > 10
    assert (
        sum(bool(sequence.report and sequence.report.cached_tokens) for sim in runs for sequence in sim.sequences) > 300
    )


@pytest.mark.parametrize("hybrid_type", [None, "windows", "states"])
def test_right_wrong_and_partly_right_drafts_change_no_output(hybrid_type):
    runs = [run_random_traffic(seed, seed % 3 == 0, seed % 4 > 1, hybrid_type, has_drafts=True) for seed in range(24)]
    counters = [sim.scheduler.draft_counters for sim in runs]
    first, second = (sum(item.accepted_tokens_by_position[position] for item in counters) for position in (0, 1))
    assert sum(item.draft_count for item in counters) - 100 > first > second + 50 > 100
    assert sum(sim.scheduler.preemption_count for sim in runs) > 5
    assert hybrid_type != "states" or sum(sim.replay_count for sim in runs) > 100


def test_simulation_detects_a_wrong_block():
    sim = Simulation(16)
    sequence = sim.add_sequence(range(12), max_new_tokens=5)
    sim.step()
    sequence.block_table[0], sequence.block_table[1] = sequence.block_table[0], 15
    with pytest.raises(AssertionError):
        sim.step()
