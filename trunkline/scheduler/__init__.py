"""Schedules steps and tracks the owner of each KV block. It uses no tensors and reads no clock."""
