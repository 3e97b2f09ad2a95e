"""Speed, size, memory and crash checks, run as ``python -m benchmarks.NAME``. See docs/benchmarks.md.

Those with targets print a Markdown table, and exit with 1 if a row misses what it must reach. A row is an async
generator of `report.Row`; add one to an entry point's `ROWS`.
"""
