"""Locates a checkpoint's files and loads its weights."""
