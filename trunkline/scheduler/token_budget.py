"""Divides a step's token budget among the running sequences, in the share hierarchy of `fair_shares`."""

from collections.abc import Callable, Iterator
from operator import attrgetter

from trunkline.scheduler.sequence import Sequence

type Demand = tuple[Sequence, int]
"""A sequence and a number of tokens."""

# While interactive sequences run, background sequences get at most 1/BACKGROUND_BUDGET_DIVISOR of the budget, because
# every token lengthens the step.
BACKGROUND_BUDGET_DIVISOR = 4
_SHARE_LEVELS: tuple[Callable[[Sequence], str], ...] = (
    attrgetter("namespace.tenant"),
    attrgetter("namespace.subtenant"),
)


def allocate_token_budget(demands: list[Demand], budget: int) -> list[Demand]:
    """Return the tokens that each sequence gets, decodes first. `demands` is ordered oldest first."""
    if len(demands) <= budget and all(num_tokens == 1 and not s.is_background for s, num_tokens in demands):
        return demands
    interactive = [demand for demand in demands if not demand[0].is_background]
    background = [demand for demand in demands if demand[0].is_background]
    allocations = dict(_divide_among_shares(interactive, budget))
    if interactive:
        budget = min(budget - sum(allocations.values()), budget // BACKGROUND_BUDGET_DIVISOR)
    allocations.update(_divide_among_shares(background, budget))
    return [
        (sequence, num_tokens)
        for sequence, _ in sorted(demands, key=lambda demand: demand[1])
        if (num_tokens := allocations.get(sequence))
    ]


def limit_long_context_prefills(
    demands: list[Demand], budget: int, balanced_context_length: float, block_size: int
) -> list[Demand]:
    """While an interactive sequence decodes, shorten the prefills that are past `balanced_context_length`.

    A token's attention grows with its position, so a fixed budget would let one long prompt pause every stream for a
    time proportional to its length. Together, these prefills get the attention of `budget` tokens at that position,
    but each gets at least `block_size` tokens.
    """
    positions = {
        sequence: sequence.num_scheduled_tokens
        for sequence, num_tokens in demands
        if num_tokens > block_size and sequence.num_scheduled_tokens > balanced_context_length
    }
    if not positions or not any(num_tokens == 1 and not s.is_background for s, num_tokens in demands):
        return demands
    limit = block_size * max(1, int(budget * balanced_context_length / sum(positions.values()) / block_size))
    return [(s, min(num_tokens, limit) if s in positions else num_tokens) for s, num_tokens in demands]


def _count_tokens(demands: list[Demand]) -> int:
    return sum(num_tokens for _, num_tokens in demands)


def _divide_among_shares(demands: list[Demand], budget: int, level: int = 0) -> Iterator[Demand]:
    """Give each share at `level` an equal part of `budget`. What a share does not need goes to the larger ones."""
    if _count_tokens(demands) <= budget:
        yield from demands
    elif level == len(_SHARE_LEVELS):
        yield from _divide_within_share(demands, budget)
    else:
        shares: dict[str, list[Demand]] = {}
        for demand in demands:
            shares.setdefault(_SHARE_LEVELS[level](demand[0]), []).append(demand)
        for index, share in enumerate(sorted(shares.values(), key=_count_tokens)):
            share_budget = min(_count_tokens(share), -(-budget // (len(shares) - index)))
            budget -= share_budget
            yield from _divide_among_shares(share, share_budget, level + 1)


def _divide_within_share(demands: list[Demand], budget: int) -> Iterator[Demand]:
    """Serve decodes, and then prefills by priority and smallest demand, so that no short prompt waits for a long one.

    Half of the budget that decodes leave is reserved for the oldest prefill of the first priority, so that it cannot
    starve.
    """
    prefills = [demand for demand in demands if demand[1] > 1]
    oldest, oldest_num_tokens = min(prefills, key=lambda demand: demand[0].priority, default=(None, 0))
    reserved_tokens = min(oldest_num_tokens, budget, max(1, (budget - len(demands) + len(prefills)) // 2))
    budget -= reserved_tokens
    for sequence, num_tokens in sorted(demands, key=lambda demand: (demand[1] > 1, demand[0].priority, demand[1])):
        if sequence is oldest:
            budget += reserved_tokens
        num_tokens = min(num_tokens, budget)
        budget -= num_tokens
        yield sequence, num_tokens
