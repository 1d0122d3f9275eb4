"""Parses `/proc/PID/numa_maps` into the bytes that a process has on each NUMA node."""

import re
from collections import Counter

_PAGES = re.compile(r"\bN(\d{1,5})=(\d{1,18})")
_PAGE_KIB = re.compile(r"kernelpagesize_kB=(\d{1,9})")


def parse_private_bytes(text: str) -> dict[int, int]:
    """Returns the process's bytes on each node.

    It leaves out interleaved ranges, and mapped files, which lie wherever their first reader ran.
    """
    sizes: Counter[int] = Counter()
    for line in text.splitlines():
        policy = line.split()[1:3]
        if any(word.startswith("interleave") for word in policy) or (" file=" in line and " anon=" not in line):
            continue
        page_kib = _PAGE_KIB.search(line)
        for node, pages in _PAGES.findall(line):
            sizes[int(node)] += int(pages) * int(page_kib[1] if page_kib else 4) << 10
    return dict(sorted(sizes.items()))
