"""Where rollouts are kept: one small protocol, and its backends."""
