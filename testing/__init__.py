"""Random checkpoints for tests and benchmarks. This package is not part of the wheel."""
