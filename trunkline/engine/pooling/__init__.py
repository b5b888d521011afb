"""Runs an embedding model or a reranker in a process of its own."""
