"""The HTTP application, its shared state and its tenants."""
