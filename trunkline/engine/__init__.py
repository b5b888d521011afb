"""The step loop, its construction and its process."""
