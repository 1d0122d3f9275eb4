"""Gives the size of a memory page, on this node or on the one that a tree was copied from."""

import mmap
from math import log2

from stallwatch.probes.host import Host

PAGE_SIZES = (4096, 16384, 65536)


def page_bytes(host: Host) -> int:
    """Returns the page size in bytes.

    For a tree, it compares a figure that `/proc/meminfo` has in KiB and `/proc/vmstat` in pages, or else assumes 4 KiB.
    """
    if host.live:
        return mmap.PAGESIZE
    kib, pages = host.table("/proc/meminfo").get("Mapped"), host.table("/proc/vmstat").get("nr_mapped")
    return min(PAGE_SIZES, key=lambda size: abs(log2(size * pages / (kib << 10)))) if kib and pages else PAGE_SIZES[0]
