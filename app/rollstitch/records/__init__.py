"""What crosses the wire or lies in the store: records, arrays, the token tree and trajectories."""
