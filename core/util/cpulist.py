"""Parses and formats the kernel's lists of CPUs and NUMA nodes, such as `0-3,8`."""

from collections.abc import Iterable
from functools import lru_cache

MAX_CPUS = 1 << 16


@lru_cache(maxsize=256)
def parse_cpulist(text: str) -> frozenset[int]:
    """Returns the numbers in a list, or none for any other text, such as the kernel's `(null)`."""
    runs = []
    for part in text.strip().split(","):
        first, _, last = part.strip().partition("-")
        if len(part) > 32 or not first.isdecimal() or not (last or first).isdecimal() or int(last or first) >= MAX_CPUS:
            return frozenset()
        runs.append(range(int(first), int(last or first) + 1))
    return frozenset().union(*runs) if sum(map(len, runs)) <= MAX_CPUS else frozenset()


def format_cpulist(cpus: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for cpu in sorted(set(cpus)):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


format_mask = lru_cache(maxsize=256)(format_cpulist)
"""A cached `format_cpulist`, for a frozenset that comes again and again."""


def name_cpus(cpulist: str) -> str:
    """Returns `CPU 3` or `CPUs 0-3`, for a sentence."""
    return f"CPU {cpulist}" if cpulist.isdecimal() else f"CPUs {cpulist}"
