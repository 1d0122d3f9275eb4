"""Keeps the daemon's resident memory near what it uses, and the garbage collector off what it will always use."""

import ctypes
import gc
from contextlib import suppress

_MMAP_THRESHOLD, _ARENA_MAX = -3, -8
OWN_MAPPING_BYTES = 1 << 17
COLLECT_AFTER_OBJECTS = 20_000


def prepare() -> None:
    """Before any thread starts. glibc would give each a heap, and keep large blocks there once one has been freed."""
    with suppress(AttributeError):  # another libc
        libc = ctypes.CDLL(None)
        libc.mallopt(_ARENA_MAX, 1)
        libc.mallopt(_MMAP_THRESHOLD, OWN_MAPPING_BYTES)


def settle() -> None:
    """Once the probes are open. What is there by then stays, and ticks leave few cycles."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(COLLECT_AFTER_OBJECTS)
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
