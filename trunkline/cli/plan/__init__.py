"""Estimates the memory that a model and its KV cache need."""
