"""Parses `/proc/net/dev` into each network interface's totals."""

from typing import NamedTuple


class NetTotals(NamedTuple):
    """Holds one interface's counters. `drops` sums both directions."""

    received_bytes: int
    received_packets: int
    sent_bytes: int
    sent_packets: int
    drops: int


def parse_net_dev(text: str) -> dict[str, NetTotals]:
    interfaces = {}
    for line in text.splitlines():
        name, _, rest = line.rpartition(":")
        columns = [int(field) for field in rest.split() if field.isdecimal()] if name else []
        if len(columns) >= 12:
            interfaces[name.strip()] = NetTotals(
                columns[0], columns[1], columns[8], columns[9], columns[3] + columns[11]
            )
    return interfaces
