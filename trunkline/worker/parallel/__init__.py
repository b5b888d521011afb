"""Tensor parallelism: the processes of one model's ranks, and how they stay in lockstep."""
