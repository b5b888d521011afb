"""Timing, reports and inputs that the benchmarks share."""
