"""The reference backend, against which the other backends are tested."""
