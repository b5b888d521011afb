"""Measures how much longer a decode step takes for each number of draft rows.

A sample is the time of a step with drafts, divided by that of the recent plain steps of the same batch. Samples correct
a roofline estimate, which alone decides until they exist. They hold times and sizes only, never tokens or acceptance.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import cache
from statistics import median, median_low
from typing import Any

import numpy as np

# The number of rows at which a step turns from memory-bound to compute-bound, by device type.
_ROOFLINE_ROWS = {"cpu": 7, "cuda": 200}
# An exponent below 0.5 makes the estimate optimistic for a saturated device, so that such a batch is measured too.
_ROOFLINE_EXPONENT = 0.45
# A step with drafts cannot overlap the host's work for the next one.
_LOST_OVERLAP_COST = 0.08
# A median of several samples ignores a graph capture or a pause of the process.
_MIN_SAMPLES, _MAX_SAMPLES, _BASELINE_SAMPLES = 3, 7, 3
# In decode steps. An overestimated size is never selected again, so its samples must expire.
_SAMPLE_LIFETIME, _BASELINE_LIFETIME = 1024, 128
_BASELINE_ATTEMPTS, _BASELINE_INTERVAL = 3, 64
_REFRESH_INTERVAL = 16
_MAX_EXACT_COUNT = 12
# A size that is never selected is never measured, so the extra cost of an unmeasured size is underestimated: by
# `_EXPLORATION_FRACTION` once a batch class has run for `_STEPS_BEFORE_EXPLORING` without any measurement, by
# `_INTERPOLATION_FRACTION` between measured sizes, and down to `_MIN_EXTRAPOLATION_FRACTION` beyond cheap ones.
_STEPS_BEFORE_EXPLORING, _EXPLORATION_FRACTION = 128, 0.3
_INTERPOLATION_FRACTION, _MIN_EXTRAPOLATION_FRACTION = 0.8, 0.1


@cache
def _round_count(count: int) -> int:
    """Round a `count` above `_MAX_EXACT_COUNT` down to three significant bits."""
    shift = count.bit_length() - 3 if count > _MAX_EXACT_COUNT else 0
    return count >> shift << shift


def _classify_batch(sequence_count: int, context_tokens: int) -> tuple[int, int]:
    """Return the rounded batch size, and a class of the mean context: below 2K, 8K, 32K tokens and so on."""
    return _round_count(sequence_count), (context_tokens // sequence_count // 1024).bit_length() // 2


def _correct_roofline(roofline: np.ndarray, factors: list[tuple[int, float]]) -> np.ndarray:
    """Apply the measured `factors`, which are sorted by their rounded numbers of draft rows, to all sizes."""
    sizes, corrections = np.array([(0, 1), *factors]).T
    costs = roofline * np.interp(np.arange(1, len(roofline) + 1), sizes, corrections)
    if (last := factors[-1][0] - 1) < len(costs) and factors[-1][1] < 1:
        fraction = max(_MIN_EXTRAPOLATION_FRACTION, (costs[last] - 1) / (roofline[last] - 1))
        costs[last:] = costs[last] + (roofline[last:] - roofline[last]) * fraction
    measured = {row_count for row_count, _ in factors}
    fractions = [1 if _round_count(size) in measured else _INTERPOLATION_FRACTION for size in range(1, len(costs) + 1)]
    return 1 + (costs - 1).clip(min=0) * fractions


@dataclass(slots=True)
class _Correction:
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=_MAX_SAMPLES))
    factor: float | None = None
    last_step: int = 0


class StepCostModel:
    def __init__(self, device_type: str, *, overlap: bool) -> None:
        self._roofline_rows = _ROOFLINE_ROWS[device_type]
        self._fixed_cost = _LOST_OVERLAP_COST if overlap else 0.0
        self._corrections: dict[tuple[int, int], dict[int, _Correction]] = defaultdict(dict)
        """By batch class, then by rounded number of draft rows."""
        self._step_counts_by_class = Counter[tuple[int, int]]()
        self._latest_estimate: dict[tuple[Any, ...], tuple[np.ndarray, bool]] = {}
        self._plain_seconds: deque[float] = deque(maxlen=_BASELINE_SAMPLES)
        self._plain_batch = (0, (0, 0))
        self._step_count = self._last_plain_step = self._steps_without_baseline = 0

    def estimate_costs(self, sequence_count: int, context_tokens: int, max_draft_rows: int) -> np.ndarray:
        """Return the step's time with 1 to `max_draft_rows` draft rows, relative to its time with none.

        The result is empty if the step should have no drafts, so that it measures that baseline.
        """
        batch_class = _classify_batch(sequence_count, context_tokens)
        key = sequence_count, batch_class, max_draft_rows, self._step_count // _REFRESH_INTERVAL
        if key not in self._latest_estimate:
            self._latest_estimate = {key: self._compute_estimate(sequence_count, batch_class, max_draft_rows)}
        costs, is_measured = self._latest_estimate[key]
        # A batch can end before a plain step is measured, so only a few steps of each interval try.
        attempt = (self._steps_without_baseline + _BASELINE_ATTEMPTS * is_measured) % _BASELINE_INTERVAL
        needs_baseline = attempt < _BASELINE_ATTEMPTS and not self._has_baseline(sequence_count, batch_class)
        return costs[:0] if needs_baseline else costs

    def record_step(self, sequence_count: int, context_tokens: int, draft_rows: int, seconds: float | None) -> None:
        """Record a decode step. `seconds` is `None` if the step's time is not representative."""
        batch_class = _classify_batch(sequence_count, context_tokens)
        has_baseline = self._has_baseline(sequence_count, batch_class)
        self._steps_without_baseline = 0 if has_baseline else self._steps_without_baseline + 1
        self._step_count += 1
        self._step_counts_by_class[batch_class] += 1
        if not seconds:
            return
        if not draft_rows:
            if not has_baseline:
                self._plain_seconds.clear()
            self._plain_seconds.append(seconds)
            self._plain_batch, self._last_plain_step = (sequence_count, batch_class), self._step_count
        elif has_baseline:
            correction = self._corrections[batch_class].setdefault(_round_count(draft_rows), _Correction())
            if self._step_count - correction.last_step >= _SAMPLE_LIFETIME:
                correction.samples.clear()
            cost = seconds / median_low(self._plain_seconds)
            correction.samples.append(cost / self._estimate_roofline_cost(sequence_count, draft_rows))
            correction.factor = median(correction.samples) if len(correction.samples) >= _MIN_SAMPLES else None
            correction.last_step = self._step_count
            if len(correction.samples) == _MIN_SAMPLES:
                self._latest_estimate.clear()

    def _compute_estimate(
        self, sequence_count: int, batch_class: tuple[int, int], max_draft_rows: int
    ) -> tuple[np.ndarray, bool]:
        """Return the costs, and whether any measurement went into them."""
        roofline = self._estimate_roofline_cost(sequence_count, np.arange(1, max_draft_rows + 1))
        factors = sorted(
            (row_count, correction.factor)
            for row_count, correction in self._corrections[batch_class].items()
            if correction.factor and self._step_count - correction.last_step < _SAMPLE_LIFETIME
        )
        if factors:
            return _correct_roofline(roofline, factors), True
        is_exploring = self._step_counts_by_class[batch_class] >= _STEPS_BEFORE_EXPLORING
        return 1 + (roofline - 1) * _EXPLORATION_FRACTION if is_exploring else roofline, False

    def _has_baseline(self, sequence_count: int, batch_class: tuple[int, int]) -> bool:
        is_recent = self._step_count - self._last_plain_step < _BASELINE_LIFETIME
        return is_recent and self._plain_batch == (sequence_count, batch_class)

    def _estimate_roofline_cost(self, sequence_count: int, draft_rows: int | np.ndarray) -> Any:
        knee = self._roofline_rows**2
        ratio = (knee + (sequence_count + draft_rows) ** 2) / (knee + sequence_count**2)
        return ratio**_ROOFLINE_EXPONENT + self._fixed_cost
