"""The web dashboard at /dashboard."""
