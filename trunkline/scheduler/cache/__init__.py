"""The block pool, the radix tree, eviction and leases."""
