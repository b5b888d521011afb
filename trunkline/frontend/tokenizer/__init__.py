"""Tokenization and its cache."""
