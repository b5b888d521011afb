"""Quantized weights, independent of any file format or backend."""
