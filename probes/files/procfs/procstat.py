"""Parses the time that each CPU has spent in each state from `/proc/stat`."""

from typing import NamedTuple


class CpuTicks(NamedTuple):
    """Holds one CPU's time, in clock ticks."""

    busy: int
    """Includes `steal`."""
    steal: int
    irq: int
    system: int
    total: int


def cpu_ticks(row: tuple[int, ...]) -> CpuTicks:
    """Sums a row of `parse_cpu_rows`, or the difference of two, into the states that the probes use."""
    total = sum(row)
    return CpuTicks(total - sum(row[3:5]), sum(row[7:8]), sum(row[5:7]), row[2], total)


def parse_cpu_rows(text: str) -> dict[int, tuple[int, ...]]:
    """Returns each CPU's user, nice, system, idle, iowait, irq, softirq and steal ticks.

    The guest columns are already counted in the first two.
    """
    rows = {}
    for fields in map(str.split, text.partition("\nintr")[0].splitlines()):
        try:
            if len(fields) > 4 and fields[0][:3] == "cpu":
                rows[int(fields[0][3:])] = tuple(map(int, fields[1:9]))
        except ValueError:
            continue
    return rows


def parse_cpu_ticks(text: str) -> dict[int, CpuTicks]:
    return {cpu: cpu_ticks(row) for cpu, row in parse_cpu_rows(text).items()}
