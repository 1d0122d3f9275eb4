"""Parses `/proc/diskstats` into each block device's totals."""

from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

_COLUMNS = itemgetter(3, 5, 6, 7, 9, 10, 12)


class DiskTotals(NamedTuple):
    """Holds one device's counters since the boot."""

    reads: int
    read_sectors: int
    read_ms: int
    writes: int
    write_sectors: int
    write_ms: int
    busy_ms: int


@lru_cache(maxsize=256)
def _parse_line(line: str) -> tuple[str, DiskTotals] | None:
    """Returns a device's name and totals. It is cached, since an idle device's line stays the same."""
    fields = line.split()
    try:
        return fields[2], DiskTotals._make(map(int, _COLUMNS(fields)))
    except (IndexError, ValueError):
        return None


def parse_diskstats(text: str) -> dict[str, DiskTotals]:
    return dict(filter(None, map(_parse_line, text.splitlines())))
