"""Settings of the interpreter and the allocator that suit a server which owns its process."""

import ctypes
import gc
import platform
import sys

from rollstitch.open_files import allow_open_files

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_process() -> None:
    allow_open_files()
    # SQLite lets go of the interpreter at every row, and waits this long for it whenever another thread is busy.
    sys.setswitchinterval(0.0005)
    # Rollouts hold no cycles, so collecting seldom frees anything, but it walks the whole cache.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each large array is mapped afresh, and its page faults cost more than filling it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        mallopt(_M_ARENA_MAX, 1)  # one thread runs at a time, and a heap each would hold freed memory apart
