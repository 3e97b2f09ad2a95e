"""Token ids as text, for people to read. It needs the `tokenizer` extra."""
