"""CPU and memory limits, logging, and importing transformers without PyTorch."""
