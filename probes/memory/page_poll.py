"""Estimates on which NUMA nodes a process's private memory lies, by asking the kernel about a few of its pages."""

import ctypes
import os
import random
import re
from array import array
from collections import Counter

from stallwatch.probes.host import Host

# Unlike numa_maps, move_pages releases the process's mmap lock after every 16 pages. With no target it moves nothing.
_MOVE_PAGES = {"x86_64": 279, "aarch64": 239}
_PRIVATE = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) rw.p ", re.MULTILINE)
BATCH_PAGES = (512, 1536, 6144)
ENOUGH_HITS, MIN_HITS = 200, 20


def _nodes_of(pid: int, addresses: list[int]) -> list[int]:
    """Returns the NUMA node of each of these pages that is in memory."""
    if (number := _MOVE_PAGES.get(os.uname().machine)) is None:
        return []
    pages, nodes = array("L", addresses), array("i", bytes(4 * len(addresses)))
    arguments = number, pid, len(pages), pages.buffer_info()[0], 0, nodes.buffer_info()[0], 0
    failed = ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments))
    return [] if failed else [node for node in nodes if node >= 0]


def _spaced_addresses(ranges: list[range], step: int) -> list[int]:
    """Returns an address every `step` bytes from a random start, as if the ranges lay end to end."""
    addresses, skip = list[int](), random.randrange(step)
    for one in ranges:
        addresses += range(one.start + skip, one.stop, step)
        skip = (skip - one.stop + one.start) % step
    return addresses


def poll_pages(host: Host, pid: int) -> dict[int, int] | None:
    """Returns the estimated bytes on each node, or None if the call is refused or nearly all pages are untouched."""
    ranges = [range(int(a, 16), int(b, 16)) for a, b in _PRIVATE.findall(host.text(f"/proc/{pid}/maps") or "")]
    mapped_bytes, hits, asked = sum(one.stop - one.start for one in ranges), Counter[int](), 0
    for count in BATCH_PAGES if ranges else ():
        addresses = _spaced_addresses(ranges, max(1, round(mapped_bytes / count * random.uniform(0.9, 1.1))))
        hits.update(_nodes_of(pid, addresses))
        asked += len(addresses)
        if hits.total() >= ENOUGH_HITS:
            break
    if hits.total() < MIN_HITS:
        return None
    return {node: mapped_bytes * count // asked for node, count in sorted(hits.items())}
