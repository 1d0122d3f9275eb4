"""Reads a process's environment as it is now, from its memory.

`/proc/PID/environ` shows only what the process started with, and scripts often set NCCL's variables themselves.
"""

import os
import struct
from contextlib import suppress
from itertools import takewhile

MAX_VARIABLES = 2048
MAX_VARIABLE_BYTES = 8192


def current_environment(pid: int, address: int) -> bytes | None:
    """Returns the variables in the form of `/proc/PID/environ`, given the address of the C library's `environ`."""
    with suppress(OSError, OverflowError, struct.error), open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
        memory = file.fileno()
        (table,) = struct.unpack("=Q", os.pread(memory, 8, address))
        entries = struct.iter_unpack("=Q", os.pread(memory, 8 * MAX_VARIABLES, table))
        pointers = takewhile(bool, (pointer for (pointer,) in entries))
        return b"\0".join(os.pread(memory, MAX_VARIABLE_BYTES, one).partition(b"\0")[0] for one in pointers)
    return None
