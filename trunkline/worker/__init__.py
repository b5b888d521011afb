"""Runs the model on one device: the model runner, its input buffers, CUDA graphs and the memory plan."""
