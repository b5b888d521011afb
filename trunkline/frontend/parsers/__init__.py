"""Streaming parsers for reasoning, tool calls and stop strings."""
