"""Who is timed. Each module turns the same rollouts into a `timing.Round`."""
