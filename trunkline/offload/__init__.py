"""The host and disk tiers, block transfers, leases, and their coordinator."""
