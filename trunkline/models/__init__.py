"""Model configuration, checkpoint loading, and the decoder."""
