"""Several engines behind one client, on Ray Serve."""
