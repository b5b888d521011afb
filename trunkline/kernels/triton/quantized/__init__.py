"""Triton kernels for quantized weights."""
