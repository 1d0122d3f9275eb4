"""Defines the panels of disks and of the fabric, which is the RDMA ports and the NICs."""

from collections.abc import Iterator

from rich.text import Text

from stallwatch.cli.top.cells import indented, scaled, time_text
from stallwatch.cli.top.colours import YELLOW
from stallwatch.cli.top.panels.panel import Panel, PanelData, only_a_note, remark
from stallwatch.cli.top.panels.table import Cell, Column, Row, Table
from stallwatch.cli.top.sparklines import SPARKLINE_TICKS, latency_ms
from stallwatch.schema.signals import DiskSignal, LatencySignal, PortSignal, RaidSignal
from stallwatch.text import count, printable

NAME = Column("", 10, max_width=20)
IOPS, THROUGHPUT, QUEUE = Column("IOPS"), Column("traffic", 8), Column("queue", optional=2)
MEAN, P50, P99, P999 = Column("mean wait"), Column("wait p50"), Column("p99", 7), Column("p99.9", 7, optional=4)
ISSUER = Column("busiest process", 15, max_width=15, optional=1)
DISK_HISTORY = Column("wait history", 12, max_width=SPARKLINE_TICKS, optional=3)
SENT, RECEIVED = Column("sent", 10), Column("received", 10)
EVENTS = Column("events", 20, max_width=60)
PORT_HISTORY = Column("sent history", 12, max_width=SPARKLINE_TICKS, optional=1)
# The least that fills a history, so that the blips of an idle device stay flat.
FULL_WAIT_MS, FULL_BYTES_PER_S = 5.0, 1e6
_RAID_ACTIONS = {"recover": "rebuilding", "resync": "resyncing", "check": "being checked", "reshape": "reshaping"}


def _ms_text(ms: float | None) -> str:
    return "-" if ms is None else f"{ms:.2f} ms" if ms < 1 else time_text(ms / 1000)


def _busier_side(disk: DiskSignal) -> LatencySignal | None:
    return max(filter(None, (disk.read, disk.write)), key=lambda side: side.mean_ms * side.requests, default=None)


def _disk_row(data: PanelData, disk: DiskSignal) -> Row:
    cells: dict[Column, Cell] = {
        NAME: disk.name,
        IOPS: scaled(disk.iops),
        THROUGHPUT: scaled(disk.bytes_per_s, "B/s"),
        QUEUE: "-" if disk.queue_depth is None else f"{disk.queue_depth:.1f}",
        ISSUER: disk.issuers[0].name.ljust(ISSUER.width) if disk.issuers else " " * ISSUER.width,
        DISK_HISTORY: data.history(("disk", disk.name), FULL_WAIT_MS),
    }
    side = _busier_side(disk)
    if side and side.p50_ms is None:  # there is no histogram
        cells[MEAN] = _ms_text(side.mean_ms)
    else:
        percentiles = (side.p50_ms, side.p99_ms, side.p999_ms) if side else (None, None, None)
        cells |= dict(zip((P50, P99, P999), map(_ms_text, percentiles), strict=True))
    return Row(cells, noun="disk")


def _disks(data: PanelData) -> list[DiskSignal]:
    """Returns the slowest disks first, and loop devices last. The overview has no idle ones: snaps bring dozens."""
    return sorted(
        (
            disk
            for disk in data.signals.disks or ()
            if data.full_screen or disk.iops or not disk.name.startswith("loop")
        ),
        key=lambda disk: (-(latency_ms(disk) or 0), disk.name.startswith("loop"), len(disk.name), disk.name),
    )


def _is_busy(array: RaidSignal) -> bool:
    return bool(array.missing or array.action != "idle")


def _array_text(array: RaidSignal) -> Text:
    parts = [array.level, _RAID_ACTIONS.get(array.action, array.action)]
    parts += [] if array.done_share is None else [f"{array.done_share:.0%} done"]
    parts += [f"{count(array.missing, 'member')} missing"] if array.missing else []
    return Text(printable(", ".join(parts)), YELLOW if _is_busy(array) else "")


def _without_disks(data: PanelData) -> Text:
    return data.missing("disks") if data.signals.disks is None else remark("none has been used")


def _disk_table(data: PanelData) -> Table:
    arrays = [array for array in data.signals.raid or () if data.full_screen or _is_busy(array)]
    rows = [Row({NAME: array.name}, _array_text(array), "array", 0) for array in arrays]
    rows += [_disk_row(data, disk) for disk in _disks(data)] or [Row(note=_without_disks(data))]
    return Table((NAME, IOPS, THROUGHPUT, QUEUE, MEAN, P50, P99, P999, ISSUER, DISK_HISTORY), rows)


def _disk_summary(data: PanelData) -> Text:
    if array := next(filter(_is_busy, data.signals.raid or ()), None):
        return Text.assemble((f"{printable(array.name)}: ", YELLOW), _array_text(array))
    if not (disks := _disks(data)):
        return _without_disks(data)
    slowest, number = disks[0], count(len(disks), "disk")
    if (worst_ms := latency_ms(slowest)) is None:
        return Text(f"{number}, idle")
    figures = f"{scaled(slowest.iops)} IOPS, {scaled(slowest.bytes_per_s, 'B/s')}, waits of {_ms_text(worst_ms)}"
    return Text(f"{f'slowest of {len(disks)}: ' if disks[1:] else ''}{printable(slowest.name)}, {figures}")


def _disk_page(data: PanelData) -> Iterator[Text]:
    for disk in (disk for disk in _disks(data) if disk.issuers):
        yield from (Text(), Text(printable(f"Who uses {disk.name}"), "bold"))
        for one in disk.issuers:
            issued = f"{count(one.requests, 'request')}, {scaled(one.size_bytes, 'B')}"
            yield from indented(f"{one.name} (PID {one.pid}): {issued}", data.width)
    if data.signals.raid is None:
        yield from (Text(), data.missing("raid", "RAID"))


def _ports(data: PanelData) -> list[PortSignal]:
    ports = (*(data.signals.rdma or ()), *(data.signals.nics or ()))
    return sorted(ports, key=lambda port: (not port.events, not port.active))


def _bits(bytes_per_s: float | None) -> str:
    return scaled(bytes_per_s and 8 * bytes_per_s, "bit/s")


def _events_text(port: PortSignal) -> Text:
    return Text(printable(", ".join(f"{name} +{rise}" for name, rise in (port.events or {}).items())), YELLOW)


def _port_row(data: PanelData, port: PortSignal) -> Row:
    cells: dict[Column, Cell] = {NAME: port.name, SENT: "down"}
    if port.active:
        cells |= {SENT: _bits(port.sent_bytes_per_s), RECEIVED: _bits(port.received_bytes_per_s)}
        cells[PORT_HISTORY] = data.history(("port", port.name), FULL_BYTES_PER_S)
    if port.events:
        cells[EVENTS] = _events_text(port)
    return Row(cells, noun="port", optional=0 if port.events else 1)


def _without_ports(data: PanelData) -> Text:
    return remark(data.signals.missing.get("rdma", "no RDMA port or NIC"))


def _fabric_table(data: PanelData) -> Table:
    rows = [_port_row(data, port) for port in _ports(data)]
    return Table((NAME, SENT, RECEIVED, EVENTS, PORT_HISTORY), rows) if rows else only_a_note(_without_ports(data))


def _fabric_summary(data: PanelData) -> Text:
    if not (ports := _ports(data)):
        return _without_ports(data)
    if ports[0].events:
        return Text.assemble((f"{printable(ports[0].name)}: ", YELLOW), _events_text(ports[0]))
    up = (
        f"{sum(port.active for port in ports)} of {len(ports)} ports up"
        if ports[1:]
        else "1 port up"
        if ports[0].active
        else "1 port down"
    )
    busiest = max(ports, key=lambda port: (port.sent_bytes_per_s or 0) + (port.received_bytes_per_s or 0))
    rates = f"sends {_bits(busiest.sent_bytes_per_s)}, receives {_bits(busiest.received_bytes_per_s)}"
    return Text(up if busiest.sent_bytes_per_s is None else f"{up}; {printable(busiest.name)} {rates}")


def _fabric_page(data: PanelData) -> Iterator[Text]:
    for port in (port for port in _ports(data) if port.events):
        yield Text()
        yield from indented(f"{port.name}: {_events_text(port).plain}", data.width, 0)
    if data.signals.rdma is None and _ports(data):
        yield data.missing("rdma", "RDMA")
    if data.signals.nics is None:
        yield data.missing("nics", "NICs")


DISKS = Panel("d", "Disks", _disk_table, _disk_summary, _disk_page)
FABRIC = Panel("r", "Fabric", _fabric_table, _fabric_summary, _fabric_page)
