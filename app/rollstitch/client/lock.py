"""The one lock around what a client shares between threads. Hold it briefly, and never while a caller's code runs.

A fork waits for it. Otherwise the child could inherit it from a thread that it lacks, with a change half made.
"""

import logging  # noqa: F401 - registered first, its lock is taken after this one, as it is by a new event loop
import os
import threading

LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
