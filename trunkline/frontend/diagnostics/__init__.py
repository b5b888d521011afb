"""Explains why a prompt missed the cache."""
