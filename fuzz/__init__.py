"""Bounded, seeded searches for input that crashes or hangs rollstitch. They need the `fuzz` extra.

python -m fuzz.api       # Schemathesis, on openapi/openapi.json and a real server
python -m fuzz.readers   # Hypothesis, on the array codec and the stream readers
"""
