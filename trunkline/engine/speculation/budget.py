"""Selects the draft tokens that maximize a step's expected tokens per second."""

from itertools import accumulate

import numpy as np

# A smaller predicted speedup is within the error of the estimates.
_MIN_SPEEDUP = 1.04
_MIN_PROBABILITY = 0.05


def compute_min_probability(sequence_count: int, costs: np.ndarray) -> float:
    """Return the acceptance probability below which draft tokens cannot repay `costs`, for any number of them."""
    return max(_MIN_PROBABILITY, float(((costs - 1) / np.arange(1, len(costs) + 1)).min()) * sequence_count)


def select_draft_lengths(probabilities: list[list[float]], costs: np.ndarray) -> list[int]:
    """Return how many tokens of each sequence's draft to verify.

    `probabilities` has a non-increasing list for every sequence of the step. `costs[i]` is the step's relative time
    with `i + 1` draft rows.
    """
    lengths = [0] * len(probabilities)
    rows = sorted(((p, index) for index, draft in enumerate(probabilities) for p in draft), reverse=True)[: len(costs)]
    if not rows:
        return lengths
    extra_tokens = np.array(list(accumulate(probability for probability, _ in rows)))
    speedups = (1 + extra_tokens / len(probabilities)) / costs[: len(rows)]
    best = int(speedups.argmax())
    for _, index in rows[: best + 1] if speedups[best] >= _MIN_SPEEDUP else ():
        lengths[index] += 1
    return lengths
