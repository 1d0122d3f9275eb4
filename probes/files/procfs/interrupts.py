"""Parses `/proc/interrupts` and `/proc/softirqs`, which have a column for each CPU."""

import re
from collections.abc import Container
from typing import NamedTuple


class Row(NamedTuple):
    """Holds one interrupt's counts, by CPU."""

    label: str
    """A number for a device's line; otherwise `LOC`, `NET_RX` and the like."""
    name: str
    counts: dict[int, int]


def parse_columns(text: str, cpus: Container[int]) -> list[Row]:
    """Returns the rows, with only the counts of these CPUs. An offline CPU has no column."""
    head, *lines = text.splitlines() or [""]
    columns = [int(number) for number in re.findall(r"CPU(\d{1,9})", head)]
    wanted = [(index, cpu) for index, cpu in enumerate(columns) if cpu in cpus]
    rows = []
    for line in lines:
        label, _, rest = line.partition(":")
        fields = rest.rstrip().split(None, len(columns))
        if len(fields) >= len(columns) and all(fields[index].isdecimal() for index, _ in wanted):
            counts = {cpu: int(fields[index]) for index, cpu in wanted}
            rows.append(Row(label.strip(), _handlers(" ".join(fields[len(columns) :])), counts))
    return rows


def _handlers(description: str) -> str:
    """Returns the handlers' names, which follow the chip, its own number for the line, and the trigger."""
    match = re.search(r"(?:-(?:edge|level|fasteoi)|\bEdge|\bLevel)\s+(.+)", description)
    return match[1] if match else description.rpartition(" ")[2]
