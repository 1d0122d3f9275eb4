"""Keeps the daemon's resident memory close to what it uses, and the garbage collector away from lasting objects."""

import ctypes
import gc
from contextlib import suppress

from stallwatch.util.caches import forget_stacks

_MMAP_THRESHOLD, _ARENA_MAX = -3, -8
OWN_MAPPING_BYTES = 1 << 17
COLLECT_AFTER_OBJECTS = 20_000
TIDY_EVERY_TICKS = 120


def prepare() -> None:
    """Limits malloc to one heap, and has it map large blocks separately. Call it before any thread starts.

    glibc would give each thread a heap, and keep large blocks there once one has been freed.
    """
    with suppress(AttributeError):  # another libc
        libc = ctypes.CDLL(None)
        libc.mallopt(_ARENA_MAX, 1)
        libc.mallopt(_MMAP_THRESHOLD, OWN_MAPPING_BYTES)


def settle() -> None:
    """Freezes the existing objects, makes collections rare, and returns free memory to the kernel.

    Call it once the probes are open: what exists by then stays, and ticks leave few reference cycles.
    """
    tidy()
    gc.freeze()
    gc.set_threshold(COLLECT_AFTER_OBJECTS)


def tidy() -> None:
    """Frees what ended jobs have left in caches and in reference cycles, and returns free memory to the kernel."""
    forget_stacks()
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
