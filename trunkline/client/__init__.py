"""Engine clients and the supervisor of the engine process."""
