"""Speed, size and memory of rollstitch, each figure beside its peer or floor from the same run.

From the repository root, on Linux, in a Python 3.13.14 or later environment (NeMo Gym needs it):

    pip install -e . -r benchmarks/requirements.txt
    pip install --no-deps nemo-gym==0.7.0    # its capture package needs none of its other dependencies
    python -m benchmarks.core                # push, seal, bytes stored, memory, growth
    python -m benchmarks.fields              # forests, top-logprob heads, routed experts

`benchmarks.fields` and `benchmarks.core --no-peers` need only rollstitch, on any Python that it supports.
Each prints a Markdown table, and exits with 1 if a row misses what it must reach. `--help` lists the flags.

A row is an async generator of `report.Row`; add one to an entry point's `ROWS`.
"""
