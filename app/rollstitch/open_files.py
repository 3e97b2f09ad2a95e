"""How many files the process may hold open, which bounds its connections: waiting seals, and streams."""

import sys
from contextlib import suppress

_WANTED = 2**16


def allow_open_files() -> int:
    """Raises the soft limit, often only 1,024, as far as the process may, and returns it."""
    if sys.platform == "win32":
        return _WANTED
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        return wanted
    return soft
