"""Reads from `/proc/PID/maps` which files a process has mapped as code, and opens them safely."""

import os
import re
from bisect import bisect_left
from contextlib import suppress
from typing import NamedTuple

from stallwatch.probes.host import Host
from stallwatch.probes.sandbox.job_paths import User, is_plain, open_to_read, reach

_CODE = re.compile(r"\n([0-9a-f]+)-([0-9a-f]+) ..x. ([0-9a-f]+) (\S+) (\d+) *(.*)")


class Mapping(NamedTuple):
    """Describes one executable range of a process's memory."""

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
        """A key that is the same in each process that maps the file. The code's size guards against a reused inode."""
        return f"{self.device} {self.inode} {self.offset} {self.end - self.start} {self.name}"


def read_mappings(host: Host, pid: int) -> list[Mapping]:
    rows = _CODE.findall("\n" + (host.text(f"/proc/{pid}/maps") or ""))
    return [Mapping(int(a, 16), int(b, 16), int(at, 16), dev, int(inode), path) for a, b, at, dev, inode, path in rows]


def mapped_code_kib(host: Host, pid: int) -> int | None:
    """Returns the size of a process's libraries. It changes when one is loaded, and is far cheaper than `maps`."""
    return host.numbers(f"/proc/{pid}/status", "VmLib").get("VmLib")


def mapping_at(mappings: list[Mapping], address: int) -> Mapping | None:
    index = bisect_left(mappings, (address + 1,)) - 1
    return mappings[index] if index >= 0 and address < mappings[index].end else None


def open_mapped(host: Host, pid: int, mapping: Mapping) -> int | None:
    """Opens the file of a mapping for reading, or returns None.

    The job controls the path, so nothing is opened until it is known to be the very file that is mapped. Overlayfs and
    btrfs give a file another device than its mapping, and the job can make up an inode's number. So a file that matches
    only by inode has to be one that the job's user may read.
    """
    direct, root = f"/proc/{pid}/map_files/{mapping.start:x}-{mapping.end:x}", f"/proc/{pid}/root"
    for top, path in (("", direct), (root, mapping.path), ("/", mapping.path)):
        with suppress(OSError, ValueError):
            handle = os.open(top + path, os.O_PATH)
            try:
                found = os.fstat(handle)
                if found.st_ino != mapping.inode or not is_plain(handle):
                    continue
                if not top or f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}" == mapping.device:
                    return open_to_read(handle)
                with reach(top, path, user := User.of(host, pid)) as reached:
                    user.require(reached, os.R_OK)
                    if os.path.sameopenfile(reached, handle):
                        return open_to_read(handle)
            finally:
                os.close(handle)
    return None
