"""Compares the cost of traffic at an API provider and on a self-hosted GPU."""
