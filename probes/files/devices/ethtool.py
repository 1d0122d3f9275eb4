"""Reads a NIC driver's statistics as `ethtool -S` prints them, and gives `Rdma` and `Nics` samples.

Totals alone show nothing, so it takes two runs of the command to give samples.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stallwatch.probes.counters import Counters
from stallwatch.probes.files.reader import CommandOutputReader, Reading
from stallwatch.samples import AnySample, Nic, Nics, Rdma, RdmaPort

_PAUSE = re.compile(r"[rt]x_((prio\d|global)_pause_duration|pause_ctrl_phy|pause_frames|pause)")
_LINK_EVENTS = ("link_down_events_phy", "rx_crc_errors_phy")
# The interface's own counts leave RDMA out.
_ON_THE_WIRE = {"tx_bytes_phy": "sent", "rx_bytes_phy": "received"}
_RDMA_PACKETS = ("tx_vport_rdma_unicast_packets", "rx_vport_rdma_unicast_packets")
_TOTAL = re.compile(r"_(?:packets|bytes|phy)$")
_COUNTER = re.compile(r"([\w.\[\]-]{1,64}): (\d{1,20})$")
MAX_READINGS = 1024


def wanted_counters(statistics: Mapping[str, int]) -> dict[str, int]:
    """Returns the counters that the cases use: pauses, link events, and bytes on the wire."""
    return {
        _ON_THE_WIRE.get(key, key): value
        for key, value in statistics.items()
        if key in _LINK_EVENTS or key in _ON_THE_WIRE or ("pause" in key and _PAUSE.fullmatch(key))
    }


def nic_of(name: str, rises: dict[str, int], source: str = "") -> Nic:
    """Returns a `Nic` from the increases of the `wanted_counters` counters. It takes entries out of `rises`."""
    received, sent, drops = (rises.pop(key, None) for key in ("received", "sent", "drops"))
    link = {key: rise for key in _LINK_EVENTS if (rise := rises.pop(key, 0))}
    pauses = {key: rise for key, rise in rises.items() if rise} if rises else None
    return Nic(
        name=name, sent_bytes=sent, received_bytes=received, drops=drops, pauses=pauses, link_events=link, source=source
    )


@dataclass
class Statistics:
    """Holds the counters from one run of the command, with the NIC's name if that is known."""

    name: str
    source: str
    totals: dict[str, int] = field(default_factory=dict)


@dataclass
class EthtoolReading(Reading):
    """Holds the runs in one file, to be compared with those in the node's other files."""

    statistics: list[Statistics] = field(default_factory=list)

    def samples_among(self, readings: Sequence[Reading]) -> list[AnySample]:
        """Compares the runs in all of the node's files. Only the last file gives the samples, so they come once."""
        alike = [one for one in readings if isinstance(one, EthtoolReading)]
        return _compare([run for one in alike for run in one.statistics]) if self is alike[-1] else []


class Ethtool(CommandOutputReader):
    """Collects the counters of each run of `ethtool -S` in a file."""

    kind = "ethtool -S"
    command = "`ethtool -S NIC` twice, some seconds apart under load"
    source_of = Rdma
    marks = ("NIC statistics:", "_pause_ctrl_phy: ")
    start = re.compile(r"ethtool +(?:-S|--statistics) |NIC statistics:|\b[rt]x_\w+: \d+ *\n")

    @classmethod
    def needs_another_run(cls, readings: Sequence[Reading]) -> bool:
        return sum(len(one.statistics) for one in readings if isinstance(one, EthtoolReading)) == 1

    def parse(self) -> Reading | None:
        readings: list[Statistics] = []
        named = re.search(r"ethtool_-S_(\S+)$", self.name)  # as in a sosreport
        name, cut_line = named[1] if named else "", self.cut_line
        for number, line in self.lines():
            if command := re.search(r"ethtool +(?:-S|--statistics) +([\w.-]+)", line):
                name = command[1]
            elif (counter := _COUNTER.search(line)) and number != cut_line and len(readings) < MAX_READINGS:
                if not readings or counter[1] in readings[-1].totals:
                    readings.append(Statistics(name, self.cite(number)))
                readings[-1].totals[counter[1]] = int(counter[2])
        if not readings:
            return None
        return EthtoolReading({"readings": len(readings), "counters": len(readings[0].totals)}, statistics=readings)


def _compare(readings: list[Statistics]) -> list[AnySample]:
    """Returns samples from the difference between the first and the last run for each NIC that carries RDMA."""
    ports, nics = [], []
    for name in dict.fromkeys(one.name for one in readings):
        same = [one for one in readings if one.name == name and one.totals.keys() >= set(_RDMA_PACKETS)]
        if len(same) < 2:
            continue
        first, *_, last = sorted(same, key=lambda one: one.totals[_RDMA_PACKETS[0]])
        # Of two NICs, or across a reset, some totals are lower. Unless it is named, one NIC's are also close.
        totals = [(total, last.totals.get(key, total)) for key, total in first.totals.items() if _TOTAL.search(key)]
        far_apart = not name and last.totals[_RDMA_PACKETS[0]] > 1.1 * first.totals[_RDMA_PACKETS[0]]
        if far_apart or any(later < earlier for earlier, later in totals):
            continue
        counters: Counters[str] = Counters()
        counters.advance(wanted_counters(first.totals))
        nic = nic_of(name or "the NIC", counters.advance(wanted_counters(last.totals)), last.source)
        packets = sum(last.totals[key] - first.totals[key] for key in _RDMA_PACKETS)
        nics.append(nic)
        ports.append(
            RdmaPort(
                name=nic.name,
                active=True,
                netdevs=(nic.name,),
                packets=packets,
                events={},
                link_events={},
                used=packets > 0,
                source=last.source,
            )
        )
    return [Rdma(ports=tuple(ports)), Nics(nics=tuple(nics))] if ports else []
