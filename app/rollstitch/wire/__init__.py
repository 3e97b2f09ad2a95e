"""Bytes on the way: arrays, encoding, framing, parsing and request bodies."""
