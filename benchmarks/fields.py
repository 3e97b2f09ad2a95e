"""Rollouts that branch or carry large optional fields. These rows need no peers.

forest  seal time of `drift` for each byte delivered, against `agent`
floor   push and seal of `heads` and `routes`, against moving the same bytes over plain HTTP
"""

from benchmarks.command import main
from benchmarks.rows import floor, forest
from benchmarks.workloads import DRIFT, HEADS, ROUTES

ROWS = {"forest": forest.measure, "floor": floor.measure}

if __name__ == "__main__":
    main(__doc__, ROWS, [DRIFT, HEADS, ROUTES])
