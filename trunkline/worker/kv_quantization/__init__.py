"""Calibrates a quantized KV format for a checkpoint and checks its accuracy before serving."""
