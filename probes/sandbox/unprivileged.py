"""Drops the privileges of a child process before it parses a job's files."""

import ctypes
import os
import resource
import sys
from contextlib import suppress

NOBODY = 65534
# The child and the daemon together have to fit into the systemd unit's MemoryMax.
MAX_MEMORY_BYTES = 256 << 20
_SET_NAME, _NO_NEW_PRIVILEGES, _CAPABILITY_VERSION = 15, 38, 0x20080522

_libc = ctypes.CDLL(None)


def give_up_privileges() -> None:
    """Becomes `nobody` where possible, drops all capabilities for good, and limits the process's memory."""
    _libc.prctl(_SET_NAME, b"stallwatch", 0, 0, 0)
    _libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    if os.geteuid() == 0:
        with suppress(OSError):  # a user namespace may have no other user
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
    if _libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()):
        sys.exit("cannot give up capabilities")
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
