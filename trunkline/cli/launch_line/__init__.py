"""Accepts the launch lines and configuration files that were written for vLLM or llama.cpp."""
