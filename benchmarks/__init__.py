"""Run as ``python -m benchmarks``. docs/benchmarks.md has the methods and the figures.

__main__.py  the command, and the name of everything that it can run
targets.py   every bound
timings/     how fast and how small, against a peer or a baseline
checks/      what must hold under crashes, races and crowds
peers/       what the timings compare with
harness/     what they share: workloads, servers, rounds and the table
"""
