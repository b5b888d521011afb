"""SIMD kernels for CPUs, compiled with Numba."""
