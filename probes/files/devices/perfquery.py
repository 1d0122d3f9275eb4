"""Reads an InfiniBand port's counters as `perfquery` prints them, and gives an `Rdma` sample.

Totals alone show nothing, so it takes two readings of one port, in one file or in two.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from stallwatch.probes.files.devices.output import MatchList, PromptedOutputReader
from stallwatch.probes.files.reader import Reading
from stallwatch.samples import AnySample, Rdma, RdmaPort
from stallwatch.signatures import tools

MAX_READINGS = 4096
# One reading with this many link errors gets a note.
MANY_ERRORS = 1000
# By perfquery's name, new or old: the name in sysfs, and the bits of the plain counter. With -x, all have 64.
_COUNTERS = {
    **dict.fromkeys(("SymbolErrorCounter", "SymbolErrors"), ("symbol_error", 16)),
    **dict.fromkeys(("LinkErrorRecoveryCounter", "LinkRecovers"), ("link_error_recovery", 8)),
    **dict.fromkeys(("LinkDownedCounter", "LinkDowned"), ("link_downed", 8)),
    **dict.fromkeys(("PortRcvErrors", "RcvErrors"), ("port_rcv_errors", 16)),
    **dict.fromkeys(("LocalLinkIntegrityErrors", "LinkIntegrityErrors"), ("local_link_integrity_errors", 4)),
    **dict.fromkeys(("PortXmitDiscards", "XmtDiscards"), ("port_xmit_discards", 16)),
    **dict.fromkeys(("PortXmitWait", "XmtWait"), ("port_xmit_wait", 32)),
    **dict.fromkeys(("PortXmitData", "XmtData"), ("sent_words", 32)),
    **dict.fromkeys(("PortRcvData", "RcvData"), ("received_words", 32)),
    **dict.fromkeys(("PortXmitPkts", "XmtPkts"), ("sent_packets", 32)),
    **dict.fromkeys(("PortRcvPkts", "RcvPkts"), ("received_packets", 32)),
}
_BITS = dict(_COUNTERS.values())
_LINK_EVENTS = ("symbol_error", "link_error_recovery", "link_downed", "port_rcv_errors", "local_link_integrity_errors")
_EVENTS = ("port_xmit_wait", "port_xmit_discards")
_HEADING = r"# Port (extended )?counters: ([^\n]{1,80}?) port (\d{1,3})"
_COUNTER = re.compile(r"\s*(\w{1,40}):\.{1,40}(\d{1,20})$")
_ADAPTER = re.compile(r"perfquery [^;|&]{0,60}?(?:-C ?|--Ca[ =])([\w.-]{1,64})([^;|&]{0,60})")


@dataclass
class Totals:
    """Holds one reading of one port."""

    port: str
    """Its LID and number."""
    name: str
    file: str
    line: int
    is_extended: bool = False
    counters: dict[str, int] = field(default_factory=dict)

    def is_saturated(self, name: str) -> bool:
        return self.counters[name] == (1 << (64 if self.is_extended else _BITS[name])) - 1


@dataclass
class PerfqueryReading(Reading):
    """Holds the readings in one file, to be compared with those in the node's other files."""

    totals: list[Totals] = field(default_factory=list)

    def samples_among(self, readings: Sequence[Reading]) -> list[AnySample]:
        """Compares the readings in all of the node's files. Only the last file gives the samples, so they come once."""
        alike = [one for one in readings if isinstance(one, PerfqueryReading)]
        return _compare(_series(alike)) if self is alike[-1] else []


def _series(readings: Sequence[Reading]) -> list[list[Totals]]:
    """Groups the totals by port. Plain and extended counters cannot be compared."""
    series: defaultdict[tuple[str, bool], list[Totals]] = defaultdict(list)
    for totals in (totals for one in readings if isinstance(one, PerfqueryReading) for totals in one.totals):
        series[totals.port, totals.is_extended].append(totals)
    return list(series.values())


def _rises(first: Totals, last: Totals) -> dict[str, int]:
    """Returns the rise of each counter that can tell one, and none at all if the counters were reset."""
    names = [name for name in first.counters if name in last.counters and not first.is_saturated(name)]
    rises = {name: last.counters[name] - first.counters[name] for name in names}
    if any(last.counters.get(name, total) < total for name, total in first.counters.items()):
        return {}
    # Errors have risen by at least as much, but too low a figure for the traffic would make the waits seem many.
    return {
        name: min(rise, 2**60)
        for name, rise in rises.items()
        if name in (*_LINK_EVENTS, *_EVENTS) or not last.is_saturated(name)
    }


def _in_order(first: Totals, last: Totals) -> tuple[Totals, Totals]:
    """Swaps two files that were given backwards. After a reset, the totals would be far lower, and not a little."""
    names = [name for name in first.counters.keys() & last.counters.keys() if not first.is_saturated(name)]
    largest = max(names, key=lambda name: first.counters[name], default=None)
    is_close = largest and first.counters[largest] > last.counters[largest] >= first.counters[largest] / 2
    return (last, first) if first.file != last.file and is_close else (first, last)


def _port(last: Totals, rises: dict[str, int]) -> RdmaPort:
    def risen(names: Sequence[str]) -> dict[str, int] | None:
        found = {name: rises[name] for name in names if rises.get(name)}
        is_blind = any(name in last.counters and name not in rises for name in names)
        return found if found or not (is_blind or rises.keys().isdisjoint(names)) else None

    has_packets = "sent_packets" in rises and "received_packets" in rises
    return RdmaPort(
        name=last.name,
        active=True,
        sent_bytes=4 * rises["sent_words"] if "sent_words" in rises else None,
        received_bytes=4 * rises["received_words"] if "received_words" in rises else None,
        packets=rises["sent_packets"] + rises["received_packets"] if has_packets else None,
        events=risen(_EVENTS),
        link_events=risen(_LINK_EVENTS),
        used=True,
        source=f"{last.file}:{last.line}",
    )


def _compare(series: list[list[Totals]]) -> list[AnySample]:
    """Returns the rises between the first and last reading of each port, and notes on the totals of the others."""
    risen: dict[str, tuple[Totals, dict[str, int]]] = {}
    for same in sorted((same for same in series if len(same) > 1), key=lambda same: same[0].is_extended):
        first, last = _in_order(same[0], same[-1])
        risen[last.port] = last, risen.get(last.port, (last, {}))[1] | _rises(first, last)
    notes = MatchList()
    for last in (same[-1] for same in series if same[-1].port not in risen):
        errors = {name: total for name in _LINK_EVENTS if (total := last.counters.get(name))}
        if sum(errors.values()) >= MANY_ERRORS:
            text = ", ".join(f"{name} {total}" for name, total in errors.items())
            notes.add(tools.OLD_LINK_ERRORS, f"{last.file}:{last.line}", text, port=last.name)
    ports = tuple(_port(last, rises) for last, rises in risen.values())
    return [*([Rdma(ports=ports)] if ports else []), *notes.samples()]


class Perfquery(PromptedOutputReader):
    """Collects each reading of `perfquery`, plain or with `-x`."""

    kind = "perfquery"
    command = "`sudo perfquery -x -C DEVICE` twice, a minute apart under load"
    marks = ("# Port counters: ", "# Port extended counters: ", "SymbolErrorCounter:.", "PortXmitWait:.")
    start = re.compile(rf"{_HEADING}|\b(?:{'|'.join(_COUNTERS)}):\.\.")

    @classmethod
    def needs_another_run(cls, readings: Sequence[Reading]) -> bool:
        return not any(len(same) > 1 and _rises(*_in_order(same[0], same[-1])) for same in _series(readings))

    def parse(self) -> Reading | None:
        readings: list[Totals] = []
        adapter, cut_line = "", self.cut_line
        for number, line in (*((0, line) for line in self.lead), *self.lines()):
            if "perfquery" in line:
                adapters = {found[1] for found in _ADAPTER.finditer(line)}
                # A LID after the options is another port's.
                is_local = not re.search(r"(?<!-P)(?<!--Port)(?<!sleep)(?<!-n) \d+ \d", line)
                adapter = adapters.pop() if len(adapters) == 1 and is_local else ""
            elif len(readings) == MAX_READINGS or not number:
                continue
            elif heading := re.search(_HEADING, line):
                port = f"{heading[2]} port {heading[3]}"
                name = f"{adapter}:{heading[3]}" if adapter else f"{heading[3]} of {heading[2]}"
                readings.append(Totals(port, name, self.name, number, bool(heading[1])))
            elif (counter := _COUNTER.match(line)) and counter[1] in _COUNTERS:
                name = _COUNTERS[counter[1]][0]
                if not readings or name in readings[-1].counters:
                    # With no heading, only the command can tell that two readings are of one port.
                    port = adapter or f"at line {number} of {self.name}"
                    readings.append(Totals(port, port, self.name, number))
                # A total that is cut short would pass for a reset.
                earlier = (one.counters.get(name, 0) for one in readings if one.port == readings[-1].port)
                if number != cut_line or int(counter[2]) >= max(earlier):
                    readings[-1].counters[name] = int(counter[2])
        readings = [one for one in readings if one.counters]
        facts: dict[str, float | str] = {"readings": len(readings), "ports": len({one.port for one in readings})}
        return PerfqueryReading(facts, totals=readings) if readings else None
