"""From inference engines to captures: the agents' APIs, the engines, the middleware, the proxy, and NeMo Gym."""
