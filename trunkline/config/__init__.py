"""Engine options, size and duration parsing, and TOML loading."""
