"""Replays request traces through the real radix tree and scheduler, with no model, under each eviction policy.

    python -m bench.eviction [TRACE.jsonl ...] [--block-size 32]

Traces are in Mooncake's format. Three dissimilar synthetic traces are always replayed too. The metric is the
fraction of prompt blocks that hit. Requests run one at a time and generate nothing.
"""

import argparse
import heapq
import itertools
import random
import time
from array import array
from collections.abc import Iterator
from pathlib import Path

import torch

from bench.common.report import RESULTS_DIRECTORY, Report, Row
from trunkline.cli.bench.trace import BLOCK_TOKENS, read_trace
from trunkline.scheduler.cache.eviction_manager import EvictionManager
from trunkline.scheduler.cache.kv_cache_manager import KVCacheManager
from trunkline.scheduler.scheduler import Scheduler
from trunkline.scheduler.sequence import Sequence

Trace = list[list[int]]
"""The block ids of each request. A block has `BLOCK_TOKENS` tokens."""

POLICIES = ("lru", "lfu", "adaptive")
_DEFAULT_POOL_SIZES = "500,1000,2000,3600,6000,10000,20000,50000,100000"


def measure_hit_rate(trace: Trace, capacity: int, policy: str, block_size: int = BLOCK_TOKENS) -> float:
    """Return the fraction of the blocks in `trace` that hit in a pool of `capacity` trace blocks.

    If `block_size` is `BLOCK_TOKENS`, one token represents each block, which is much faster.
    """
    tree_block_size, tokens_per_id = (1, 1) if block_size == BLOCK_TOKENS else (block_size, BLOCK_TOKENS)
    total_blocks = capacity * tokens_per_id // tree_block_size
    eviction_manager = EvictionManager(total_blocks, policy)
    cache_manager = KVCacheManager(total_blocks, tree_block_size, eviction_manager=eviction_manager)
    if tree_block_size == 1:
        get_initial_category = eviction_manager.policy.get_initial_category
        eviction_manager.policy.get_initial_category = lambda matched_node, new_tokens: get_initial_category(  # type: ignore[method-assign]
            matched_node, new_tokens * BLOCK_TOKENS
        )
    scheduler, hit_count = Scheduler(cache_manager, 1 << 30, 1), 0
    for block_ids in trace:
        tokens = array(
            "i", b"".join(array("i", [block_id]).tobytes() * tokens_per_id for block_id in block_ids[:capacity])
        )
        scheduler.add_sequence(sequence := Sequence(0, tokens, 0))
        step = scheduler.schedule()
        assert step is not None and sequence.report is not None
        scheduler.commit_step(step, [0])
        scheduler.cache_events.clear()
        hit_count += sequence.report.matched_tokens // tokens_per_id
    return hit_count / sum(map(len, trace))


def generate_agent_sessions(rng: random.Random, request_count: int) -> Trace:
    """Generate long sessions whose turns are seconds apart, and which never resume after their last turn."""
    ids, clock = itertools.count(100), 0.0
    trace: Trace = []
    pending_turns: list[tuple[float, int, list[int]]] = []
    while len(trace) < request_count:
        clock += rng.expovariate(1 / 8)
        heapq.heappush(
            pending_turns,
            (clock, 1 + int(rng.expovariate(1 / 25)), list(range(start := 20 * rng.randrange(3), start + 20))),
        )
        while pending_turns and pending_turns[0][0] <= clock:
            arrival_time, turn_count, prompt = heapq.heappop(pending_turns)
            trace.append(prompt := prompt + list(itertools.islice(ids, rng.randint(1, 5))))
            if turn_count > 1:
                heapq.heappush(pending_turns, (arrival_time + rng.lognormvariate(2.5, 1.2), turn_count - 1, prompt))
    return trace


def generate_shifting_documents(rng: random.Random, request_count: int) -> Trace:
    """Generate questions about documents with Zipf-distributed popularity. The popular set changes four times."""
    weights = list(itertools.accumulate(1 / rank**0.9 for rank in range(1, 2001)))
    trace = []
    for index in range(request_count):
        document = rng.choices(range(2000), cum_weights=weights)[0] + 2000 * (5 * index // request_count)
        trace.append([0, *range(1 + 40 * document, 5 + 40 * document + document % 30), 10**6 + index])
    return trace


def generate_repeated_prompts(rng: random.Random, request_count: int) -> Trace:
    """Generate prompts that are each repeated exactly once, so that a hit predicts no further hit."""
    prompts = [list(range(20 * index, 20 * index + rng.randint(2, 20))) for index in range(request_count // 2)]
    arrivals = [
        (index + delay, prompt) for index, prompt in enumerate(prompts) for delay in (0, rng.expovariate(1 / 150))
    ]
    return [prompt for _, prompt in sorted(arrivals)]


SYNTHETIC_TRACES = {
    "agent sessions": generate_agent_sessions,
    "shifting documents": generate_shifting_documents,
    "asked twice": generate_repeated_prompts,
}


def _replay_traces(traces: dict[str, Trace], pool_sizes: list[int], block_size: int) -> Iterator[Row]:
    for (name, trace), pool_size in itertools.product(traces.items(), pool_sizes):
        rates = {policy: 100 * measure_hit_rate(trace, pool_size, policy, block_size) for policy in POLICIES}
        yield {
            "trace": name.ljust(24),
            "tokens": pool_size * BLOCK_TOKENS,
            **rates,
            "points_over_lru": rates["adaptive"] - rates["lru"],
        }


def _measure_eviction_cost() -> Iterator[Row]:
    """Measure the scheduler's total time per new block in a full pool, which includes one eviction."""
    for total_blocks in (1 << 10, 1 << 14, 1 << 18):
        trace = [list(range(start, start + 64)) for start in range(0, total_blocks + (1 << 17), 64)]
        seconds = []
        for replayed_trace in (trace[: total_blocks // 64], trace):
            start = time.process_time()
            measure_hit_rate(replayed_trace, total_blocks, "adaptive")
            seconds.append(time.process_time() - start)
        yield {"pool_blocks": total_blocks, "us_per_block": (seconds[1] - seconds[0]) / (1 << 17) * 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--sizes", default=_DEFAULT_POOL_SIZES, help=f"pool sizes, in blocks of {BLOCK_TOKENS} tokens")
    parser.add_argument(
        "--block-size", type=int, default=BLOCK_TOKENS, help="tokens per radix tree block; the engine uses 32"
    )
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "eviction.json")
    args = parser.parse_args()
    traces = {path.stem: [line.hash_ids for line in read_trace(path, None)] for path in args.traces}
    traces |= {name: generate_trace(random.Random(0), 6000) for name, generate_trace in SYNTHETIC_TRACES.items()}
    report = Report(args.output, torch.device("cpu"))
    report.data["block_size"] = args.block_size
    report.write_section("hit_percent", _replay_traces(traces, list(map(int, args.sizes.split(","))), args.block_size))
    report.write_section("cost", _measure_eviction_cost())


if __name__ == "__main__":
    main()
