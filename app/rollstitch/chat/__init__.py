"""Conversations as training examples in which old messages leave the view and only notes about them remain."""
