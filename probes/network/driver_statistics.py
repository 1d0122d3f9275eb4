"""The counters that `ethtool -S` prints, by the ioctl that it uses."""

import ctypes
import fcntl
import mmap
import os
import socket
import struct
from collections.abc import Callable

_SIOCETHTOOL = 0x8946
_GSTRINGS, _GSTATS = 0x1B, 0x1D
_STATISTICS_SET = 1
_NAME_BYTES = 32
# The kernel writes as many counters as the driver has at that moment, whatever room it is offered. This is room for
# half a million names, and only the pages that it writes take memory.
_ROOM_BYTES = 16 << 20


def _ask(interface: str, *words: int) -> mmap.mmap:
    room = mmap.mmap(-1, _ROOM_BYTES, mmap.MAP_PRIVATE)
    struct.pack_into(f"={len(words)}I", room, 0, *words)
    request = struct.pack("16sP16x", os.fsencode(interface), ctypes.addressof(ctypes.c_char.from_buffer(room)))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCETHTOOL, request)
    return room


class DriverStatistics:
    """Of one interface. A driver has thousands, so the places of those that are wanted are kept."""

    def __init__(self, interface: str, is_wanted: Callable[[str], object]) -> None:
        self._interface, self._is_wanted = interface, is_wanted
        self._count: int | None = None
        self._places: dict[str, int] = {}

    def read(self) -> dict[str, int]:
        with _ask(self._interface, _GSTATS) as values:
            (count,) = struct.unpack_from("=I", values, 4)
            if count != self._count:  # as after `ethtool -L`
                self._find_places()
            if count != self._count:
                return {}
            return {name: struct.unpack_from("=Q", values, 8 + 8 * place)[0] for name, place in self._places.items()}

    def _find_places(self) -> None:
        with _ask(self._interface, _GSTRINGS, _STATISTICS_SET) as table:
            (count,) = struct.unpack_from("=I", table, 8)
            fields = (table[at : at + _NAME_BYTES] for at in range(12, 12 + count * _NAME_BYTES, _NAME_BYTES))
            names = (field.partition(b"\0")[0].decode(errors="replace") for field in fields)
            self._count, self._places = count, {name: at for at, name in enumerate(names) if self._is_wanted(name)}
