"""Batch jobs: their storage, execution and routes."""
