"""KV cache formats, the op interface, and its reference, CPU and Triton backends."""
