"""`trunkline batch`."""
