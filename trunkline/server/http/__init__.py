"""Sockets, authentication, serialization and error responses."""
