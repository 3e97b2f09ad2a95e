"""Runs a command in a new network namespace that has only loopback: ``python tests/agents/offline.py COMMAND...``

Agents call their makers when they can. In there they cannot, and the manual's default ports are free.
"""

import fcntl
import os
import socket
import struct
import sys

_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1  # of netdevice(7), so that `ip` is not needed
_REQUEST = struct.Struct("16sH22x")


def _ask(operation, interface, flags=0):
    with socket.socket() as handle:
        return _REQUEST.unpack(fcntl.ioctl(handle, operation, _REQUEST.pack(interface.encode(), flags)))[1]


def has_only_loopback():
    """A new namespace may also have tunnel devices, which are down."""
    return sys.platform == "linux" and [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"]


def _is_up(interface):
    return _ask(_GET_FLAGS, interface) & _UP


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        _ask(_SET_FLAGS, "lo", _ask(_GET_FLAGS, "lo") | _UP)
        os.execvp(sys.argv[2], sys.argv[2:])
    as_root = ["--map-root-user"] if os.geteuid() else []
    os.execvp("unshare", ["unshare", "--net", *as_root, sys.executable, __file__, "--inside", *sys.argv[1:]])
