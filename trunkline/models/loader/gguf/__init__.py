"""Loads GGUF files: their header, config, tokenizer and tensors."""
