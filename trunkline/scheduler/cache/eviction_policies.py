"""Eviction policies. Each assigns idle blocks to a few categories, and gives a priority by category and age.

Age is measured in computed blocks, so a policy does not depend on the engine's speed.
"""

import math
from itertools import accumulate
from typing import Protocol

from trunkline.scheduler.cache.radix_tree import RadixNode

# Age buckets grow by a factor of sqrt(2), from 1/16 of the pool size to 90 times the pool size.
_AGE_BUCKET_COUNT, _FIRST_BUCKET_FRACTION = 22, 1 / 16
_LARGE_PROMPT_TOKENS = 8192
# The time constant of the statistics' decay, and the weight of the prior. Both are multiples of the pool size.
_DECAY_POOLS, _PRIOR_WEIGHT_POOLS = 16, 1 / 4
# The prior probability of reuse for each category of `AdaptivePolicy`.
_PRIOR_REUSE_PROBABILITIES = (0.1, 0.1, 0.3, 0.3, 0.6, 0.7, 0.8)
INTERMEDIATE, CHECKPOINT, FREQUENT_CHECKPOINT = range(3)
_FREQUENT_LIFETIME_FACTOR = 8


class PriorityPolicy(Protocol):
    category_count: int
    protects_pending_blocks: bool

    def get_priority(self, category: int, age: int) -> float: ...

    def record_idle(self, category: int) -> None: ...


class EvictionPolicy(PriorityPolicy, Protocol):
    def get_initial_category(self, matched_node: RadixNode | None, new_tokens: int) -> int:
        """Return the category of the blocks that a request computes after `matched_node`."""

    def get_reuse_category(self, hit_count: int) -> int:
        """Return the category of a block that has been reused `hit_count` times."""

    def record_reuse(self, category: int, age: int) -> None:
        """Record that a block of `category` was requested again at `age`, whether or not it was still cached."""


class LFUPolicy:
    """Evicts the least frequently used block, and breaks ties by recency. With one category, this is LRU."""

    protects_pending_blocks = False

    def __init__(self, category_count: int) -> None:
        self.category_count = category_count

    def get_initial_category(self, matched_node: RadixNode | None, new_tokens: int) -> int:
        return 0

    def get_reuse_category(self, hit_count: int) -> int:
        return min(hit_count, self.category_count - 1)

    def get_priority(self, category: int, age: int) -> float:
        return category

    def record_idle(self, category: int) -> None:
        pass

    def record_reuse(self, category: int, age: int) -> None:
        pass


class HybridBlockPolicy:
    """Ranks hybrid blocks. Intermediate blocks are evicted first, and frequently used checkpoints last longest."""

    category_count, protects_pending_blocks = 3, False

    def get_priority(self, category: int, age: int) -> float:
        return (-math.inf, -age, -age / _FREQUENT_LIFETIME_FACTOR)[category]

    def record_idle(self, category: int) -> None:
        pass


class AdaptivePolicy:
    """Learns the reuse ages of each category, and keeps the blocks with the most expected hits per time cached.

    Many unique prompts lower the priority of new blocks. If all categories are reused alike, the priority depends only
    on age, and the policy is LRU.
    """

    category_count = len(_PRIOR_REUSE_PROBABILITIES)
    protects_pending_blocks = True

    def __init__(self, pool_blocks: int) -> None:
        self._age_unit = pool_blocks * _FIRST_BUCKET_FRACTION
        self._update_period = max(16, pool_blocks // 8)
        self._decay_factor = 1 - self._update_period / (_DECAY_POOLS * max(pool_blocks, 16))
        self._prior_weight = pool_blocks * _PRIOR_WEIGHT_POOLS
        self._idle_counts = [0.0] * self.category_count
        self._reuse_histograms = [[0.0] * _AGE_BUCKET_COUNT for _ in range(self.category_count)]
        self._blocks_until_update = self._update_period
        self._priority_curves = [self._estimate_hit_density(category) for category in range(self.category_count)]

    def get_initial_category(self, matched_node: RadixNode | None, new_tokens: int) -> int:
        # A prefix with many branches is treated as a system prompt, and any other as a continued conversation.
        is_continuation = matched_node is not None and len(matched_node.children) <= 2
        return 2 * is_continuation + (new_tokens > _LARGE_PROMPT_TOKENS)

    def get_reuse_category(self, hit_count: int) -> int:
        return 3 + min(hit_count, 3)

    def get_priority(self, category: int, age: int) -> float:
        bucket, fraction = divmod(self._get_bucket_position(age), 1)
        curve = self._priority_curves[category]
        if bucket >= _AGE_BUCKET_COUNT - 1:
            return -age
        return curve[int(bucket)] * (1 - fraction) + curve[int(bucket) + 1] * fraction

    def record_idle(self, category: int) -> None:
        self._idle_counts[category] += 1
        if category < self.get_reuse_category(1):
            self._blocks_until_update -= 1
            if not self._blocks_until_update:
                self._update_estimates()

    def record_reuse(self, category: int, age: int) -> None:
        self._reuse_histograms[category][min(int(self._get_bucket_position(age)), _AGE_BUCKET_COUNT - 1)] += 1

    def _get_bucket_position(self, age: int) -> float:
        return 2 * math.log2(1 + age / self._age_unit)

    def _update_estimates(self) -> None:
        self._blocks_until_update = self._update_period
        self._idle_counts = [count * self._decay_factor for count in self._idle_counts]
        self._reuse_histograms = [[count * self._decay_factor for count in row] for row in self._reuse_histograms]
        self._priority_curves = [self._estimate_hit_density(category) for category in range(self.category_count)]

    def _estimate_hit_density(self, category: int) -> list[float]:
        """Return, for each age bucket, the highest ratio of expected hits to cached time over all eviction ages."""
        # The prior distribution of a category's reuse ages is that of all categories combined.
        pooled_counts = [
            sum(counts) + self._prior_weight / _AGE_BUCKET_COUNT for counts in zip(*self._reuse_histograms, strict=True)
        ]
        prior_scale = self._prior_weight * _PRIOR_REUSE_PROBABILITIES[category] / sum(pooled_counts)
        hits = [
            count + prior_scale * pooled_count
            for count, pooled_count in zip(self._reuse_histograms[category], pooled_counts, strict=True)
        ]
        never_reused = max(
            0, self._idle_counts[category] - sum(self._reuse_histograms[category])
        ) + self._prior_weight * (1 - _PRIOR_REUSE_PROBABILITIES[category])
        survivor_counts = list(accumulate(reversed(hits), initial=never_reused))[:0:-1]
        occupancy = [
            (count - hit_count / 2) * 2 ** (bucket / 2)
            for bucket, (count, hit_count) in enumerate(zip(survivor_counts, hits, strict=True))
        ]
        return [
            max(
                total_hits / total_occupancy
                for total_hits, total_occupancy in zip(
                    accumulate(hits[bucket:]), accumulate(occupancy[bucket:]), strict=True
                )
            )
            for bucket in range(_AGE_BUCKET_COUNT)
        ]


def create_eviction_policy(name: str, pool_blocks: int) -> EvictionPolicy:
    return AdaptivePolicy(pool_blocks) if name == "adaptive" else LFUPolicy({"lru": 1, "lfu": 16}[name])
