"""Which mapped file holds a user address, for the processes of jobs."""

import re
import time
from bisect import bisect_right
from collections.abc import Container

from stallwatch.probes.host import Host

# Reading `maps` takes the process's mmap lock, so a miss alone is no reason to read it again at once.
REREAD_AFTER_S = 5.0
MAX_AGE_S = 120.0
_CODE = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) ..x. \S+ \S+ \S+ *(.*)$", re.MULTILINE)


class Libraries:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._maps: dict[int, tuple[float, list[tuple[int, int, str]]]] = {}

    def keep_only(self, pids: Container[int]) -> None:
        oldest = time.monotonic() - MAX_AGE_S
        self._maps = {pid: entry for pid, entry in self._maps.items() if pid in pids and entry[0] > oldest}

    def name(self, pid: int, address: int) -> str | None:
        read_at, ranges = self._maps.get(pid, (-REREAD_AFTER_S, []))
        index = bisect_right(ranges, address, key=lambda entry: entry[0]) - 1
        if index >= 0 and address < ranges[index][1]:
            return ranges[index][2] or None
        if time.monotonic() - read_at < REREAD_AFTER_S:
            return None
        rows = _CODE.findall(self._host.text(f"/proc/{pid}/maps") or "")
        ranges = [(int(start, 16), int(end, 16), _file_name(path)) for start, end, path in rows]
        self._maps[pid] = (time.monotonic(), ranges)
        return self.name(pid, address)


def _file_name(path: str) -> str:
    return path.removesuffix(" (deleted)").rpartition("/")[2].strip("[]")
