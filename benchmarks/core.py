"""The main job, beside NeMo Gym and verifiers.

speed    push and seal of `short`, `agent` and `long`
storage  bytes stored when full prompts arrive in forward, reverse and shuffled order
memory   extra server memory to seal `long`, in each format and media type
growth   seal time of `long` at ten times the turns
"""

from benchmarks.command import main
from benchmarks.rows import growth, memory, speed, storage
from benchmarks.workloads import AGENT, LONG, SHORT

ROWS = {"speed": speed.measure, "storage": storage.measure, "memory": memory.measure, "growth": growth.measure}

if __name__ == "__main__":
    main(__doc__, ROWS, [SHORT, AGENT, LONG], peers=["nemo-gym", "verifiers"])
