"""Attention, recurrent and feed-forward layers, and rotary embeddings."""
