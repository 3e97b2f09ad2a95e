"""vLLM: the flags that make it give tokens, its replies, and its probes and rendering."""
