"""The routes and request schemas of each API."""
