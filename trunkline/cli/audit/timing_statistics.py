"""Tests whether one latency sample is lower than another, and estimates the power of that test."""

from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu

ALPHA, TARGET_POWER = 0.001, 0.8
_RESAMPLE_COUNT = 1000


def compute_p_value(latencies: Any, baseline_latencies: Any) -> Any:
    """Test that `latencies` are below `baseline_latencies` with a one-sided Mann-Whitney U test on the last axis."""
    return mannwhitneyu(latencies, baseline_latencies, alternative="less", axis=-1, method="asymptotic").pvalue


def _estimate_power(latencies: np.ndarray, baseline_latencies: np.ndarray, sample_sizes: tuple[int, int]) -> float:
    """Return the fraction of bootstrap resamples of `sample_sizes` in which the test is significant at `ALPHA`."""
    rng = np.random.default_rng(0)
    resamples = (
        rng.choice(values, (_RESAMPLE_COUNT, size))
        for values, size in zip((latencies, baseline_latencies), sample_sizes, strict=True)
    )
    return float(np.mean(compute_p_value(*resamples) < ALPHA))


def run_timing_test(
    probe_latencies: list[float], control_latencies: list[float], hit_latencies: list[float]
) -> dict[str, Any]:
    """Test whether `probe_latencies` are below `control_latencies`, which would reveal a shared cache.

    `hit_latencies` are from known hits. They model the probes under a shared cache, for the power estimate.
    """
    cold_latencies, sample_sizes = np.array(control_latencies), (len(probe_latencies), len(control_latencies))
    shifts = np.geomspace(0.005, 1, 24) * np.median(cold_latencies)
    min_detectable_shift = next(
        (
            float(shift)
            for shift in shifts
            if _estimate_power(cold_latencies - shift, cold_latencies, sample_sizes) >= TARGET_POWER
        ),
        None,
    )
    return {
        "test": "one-sided Mann-Whitney U on first-token times",
        "samples": sample_sizes,
        "alpha": ALPHA,
        "p_value": float(compute_p_value(probe_latencies, cold_latencies)),
        "power": _estimate_power(np.array(hit_latencies), cold_latencies, sample_sizes),
        "detectable_ms": min_detectable_shift and min_detectable_shift * 1e3,
    }
