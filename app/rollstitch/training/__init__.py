"""From trajectories to what a trainer consumes: advantages, batches, and each trainer's own layout. All pure."""
