"""Speculative decoding: the sources of draft tokens, and the budget that selects among them."""
