"""Tests a server's prompt cache through its API, or analyzes a request log."""
