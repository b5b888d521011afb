"""Values that cross a process boundary: requests, outputs, cache controls, statistics and RPC messages."""
