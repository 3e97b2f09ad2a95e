"""What the timings and the checks share."""
