"""Paged attention over a list of work items, and the merge of their partial results."""
