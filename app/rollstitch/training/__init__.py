"""From trajectories to what a trainer consumes: advantages, batches, and each trainer's own layout. All pure."""

from rollstitch.training.trl import to_trl

__all__ = ["to_trl"]
