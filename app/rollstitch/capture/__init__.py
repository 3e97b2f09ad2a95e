"""From inference engines to captures: reply readers, the middleware, the proxy, and NeMo Gym."""
