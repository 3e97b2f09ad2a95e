"""What the APIs that are translated to a chat have in common."""
