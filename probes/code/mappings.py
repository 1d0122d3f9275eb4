"""The files that a process has mapped as code."""

import os
import re
import stat
from bisect import bisect_right
from contextlib import suppress
from typing import NamedTuple

from stallwatch.probes.host import Host

_CODE = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) ..x. ([0-9a-f]+) (\S+) (\d+) *(.*)$", re.MULTILINE)


class Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    device: str
    inode: int
    path: str

    @property
    def name(self) -> str:
        return self.path.removesuffix(" (deleted)").rpartition("/")[2].strip("[]")

    @property
    def file(self) -> str:
        """The same for each process that maps it. The size of its code guards against a reused inode."""
        return f"{self.device} {self.inode} {self.offset} {self.end - self.start} {self.name}"


def read_mappings(host: Host, pid: int) -> list[Mapping]:
    rows = _CODE.findall(host.text(f"/proc/{pid}/maps") or "")
    return [Mapping(int(a, 16), int(b, 16), int(at, 16), dev, int(inode), path) for a, b, at, dev, inode, path in rows]


def mapping_at(mappings: list[Mapping], address: int) -> Mapping | None:
    index = bisect_right(mappings, address, key=lambda mapping: mapping.start) - 1
    return mappings[index] if index >= 0 and address < mappings[index].end else None


def open_mapped(pid: int, mapping: Mapping) -> int | None:
    """The job controls the path, so nothing is opened until it is known to be the very file that is mapped."""
    direct = f"/proc/{pid}/map_files/{mapping.start:x}-{mapping.end:x}"
    for path in (direct, f"/proc/{pid}/root{mapping.path}", mapping.path):
        with suppress(OSError, ValueError):
            handle = os.open(path, os.O_PATH | os.O_CLOEXEC)
            try:
                found = os.fstat(handle)
                if stat.S_ISREG(found.st_mode) and found.st_ino == mapping.inode:
                    return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
            finally:
                os.close(handle)
    return None
