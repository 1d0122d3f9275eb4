"""Passes readings that take CAP_SYS_ADMIN to the service, which does not have that capability.

A timer runs `stallwatch service save-devices` with it, and the service reads the files that this saves.
"""

import os
import time
from contextlib import suppress

FOLDER = "/run/stallwatch-devices"
ENABLE = "run as root, or start stallwatch-devices.timer"
MAX_AGE_S = 900
MAX_BYTES = 4 << 20


def save(name: str, data: bytes) -> None:
    with open(f"{FOLDER}/.{name}", "wb") as file:
        file.write(data)
    os.replace(f"{FOLDER}/.{name}", f"{FOLDER}/{name}")


def load(name: str) -> bytes | None:
    """Returns a saved reading, or None if there is none or it is older than `MAX_AGE_S`."""
    with suppress(OSError), open(f"{FOLDER}/{name}", "rb") as file:
        if time.time() - os.fstat(file.fileno()).st_mtime < MAX_AGE_S:
            return file.read(MAX_BYTES)
    return None
