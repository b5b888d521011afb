"""Sampling, penalties, logprobs and grammar masks."""
