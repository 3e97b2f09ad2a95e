"""What the timings compare with. Each module turns the same work into a `Round`."""
