"""Max-min fair shares of running slots and KV blocks, and the selection of sequences to preempt.

Shares form a hierarchy. Interactive sequences precede background ones. Within each of these classes, tenants have equal
shares, and so have the subtenants of a tenant. `Sequence.priority` orders only the sequences of one subtenant.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping

from trunkline.scheduler.sequence import Sequence

type TenantKey = tuple[bool, str]
"""Whether the sequences are background sequences, and their tenant."""


def get_tenant_key(sequence: Sequence) -> TenantKey:
    return sequence.is_background, sequence.namespace.tenant


def count_blocks_by_sequence(sequences: Iterable[Sequence]) -> dict[Sequence, int]:
    """Count the blocks of each sequence. A shared block counts only for the first sequence that references it."""
    counted_blocks: set[int] = set()
    block_counts = {}
    for sequence in sequences:
        table = sequence.block_table
        # Shared blocks are always a prefix of the table.
        start = bisect_left(table, True, key=lambda block: block not in counted_blocks)
        counted_blocks.update(table[start:])
        block_counts[sequence] = len(table) - start
    return block_counts


class ShareUsage:
    """The amount of one resource that each tenant and subtenant holds."""

    def __init__(self, amounts: Mapping[Sequence, int]) -> None:
        """`amounts` has the running sequences, oldest first."""
        self._amounts = amounts
        self._tenant_totals: dict[TenantKey, int] = {}
        self._subtenant_totals: dict[TenantKey, dict[str, int]] = {}
        self._preemptible: dict[tuple[TenantKey, str], list[Sequence]] = {}
        for sequence, amount in amounts.items():
            self.add_amount(sequence, amount)
            if not sequence.is_restoring:
                key = get_tenant_key(sequence), sequence.namespace.subtenant
                self._preemptible.setdefault(key, []).append(sequence)

    def get_tenant_total(self, tenant_key: TenantKey) -> int:
        return self._tenant_totals.get(tenant_key, 0)

    def get_subtenant_total(self, tenant_key: TenantKey, subtenant: str) -> int:
        return self._subtenant_totals.get(tenant_key, {}).get(subtenant, 0)

    def add_amount(self, sequence: Sequence, amount: int) -> None:
        tenant_key, subtenant = get_tenant_key(sequence), sequence.namespace.subtenant
        self._tenant_totals[tenant_key] = self._tenant_totals.get(tenant_key, 0) + amount
        totals = self._subtenant_totals.setdefault(tenant_key, {})
        totals[subtenant] = totals.get(subtenant, 0) + amount

    def remove_sequence(self, sequence: Sequence) -> int:
        """Remove a preemptible sequence, and return the amount that it held."""
        self._preemptible[get_tenant_key(sequence), sequence.namespace.subtenant].remove(sequence)
        self.add_amount(sequence, -self._amounts[sequence])
        return self._amounts[sequence]

    def get_last_sequence(self, tenant_key: TenantKey, subtenant: str) -> Sequence | None:
        """Return the subtenant's newest preemptible sequence among those with the highest `priority` value."""
        sequences = self._preemptible.get((tenant_key, subtenant), [])
        return max(reversed(sequences), key=lambda sequence: sequence.priority, default=None)

    def compare_shares(self, first: Sequence, second: Sequence) -> float:
        """Return how much more the share of `first` holds than that of `second`, at the level where they differ.

        A difference in class or in priority is infinite. The result is positive if `second` precedes `first`.
        """
        first_key, second_key = get_tenant_key(first), get_tenant_key(second)
        first_subtenant, second_subtenant = first.namespace.subtenant, second.namespace.subtenant
        if first.is_background != second.is_background:
            return math.inf if first.is_background else -math.inf
        if first_key != second_key:
            return self.get_tenant_total(first_key) - self.get_tenant_total(second_key)
        if first_subtenant != second_subtenant:
            first_total = self.get_subtenant_total(first_key, first_subtenant)
            return first_total - self.get_subtenant_total(first_key, second_subtenant)
        return math.copysign(math.inf, first.priority - second.priority) if first.priority != second.priority else 0

    def select_victim(self, claimant: Sequence, demand: int) -> Sequence | None:
        """Return a running sequence that must yield to `claimant`, which needs `demand` units of the resource.

        The victim's share still holds at least as much as the claimant's afterward, so it cannot preempt in return.
        """
        own_key = get_tenant_key(claimant)
        largest_key = max(
            (key for key, total in self._tenant_totals.items() if total),
            key=lambda key: (key[0], self._tenant_totals[key]),
            default=own_key,
        )
        shares = [(key, self._find_largest_subtenant(key)) for key in (largest_key, own_key)]
        for share in dict.fromkeys([*shares, (own_key, claimant.namespace.subtenant)]):
            victim = self.get_last_sequence(*share)
            if victim and self.compare_shares(victim, claimant) >= max(1, self._amounts[victim] + demand):
                return victim
        return None

    def _find_largest_subtenant(self, tenant_key: TenantKey) -> str:
        totals = self._subtenant_totals.get(tenant_key, {})
        return max(totals, key=totals.__getitem__, default="")


def select_exhaustion_victim(running: Collection[Sequence]) -> Sequence:
    """Return the sequence to preempt when the pool is exhausted: the last one of the share with the most blocks.

    The oldest sequence of the first class is selected only if it runs alone, so that it always advances.
    """
    usage = ShareUsage(count_blocks_by_sequence(running))
    oldest = min(running, key=lambda sequence: sequence.is_background)

    def get_rank(sequence: Sequence) -> tuple[int, ...]:
        tenant_key = get_tenant_key(sequence)
        return (
            sequence is not oldest,
            sequence.is_background,
            usage.get_tenant_total(tenant_key),
            usage.get_subtenant_total(tenant_key, sequence.namespace.subtenant),
            sequence.priority,
        )

    return max(reversed([*running]), key=get_rank)
