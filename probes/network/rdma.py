"""Reads the ports' state and counters under `/sys/class/infiniband`, and gives `Rdma` samples."""

import os
import re
import time
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from stallwatch.probes.counters import Counters
from stallwatch.probes.host import Host, natural_order
from stallwatch.probes.pacing import EveryOther
from stallwatch.probes.probe import Context, Probe
from stallwatch.samples import DownReason, Rdma, RdmaPort

DEVICES = "/sys/class/infiniband"
LIST_EVERY_READS = 10
FILES_EVERY_READS = 60
LINK_EVERY_READS = 3
# Management datagrams reach an unused port too, at a few a second.
USED_PACKETS = 100
USED_BYTES = USED_PACKETS * 4096
USED_FOR_S = 3600.0
LIFETIME_USED_BYTES = 1 << 30

# On mlx5, `state`, `rate` and each file under counters/ take a command to the firmware, so only these are read.
# Of each group, the first that a port has is used. A byte counter is listed with the bytes in its unit.
SENT_BYTES = {"port_xmit_data": 4, "tx_bytes": 1}
RECEIVED_BYTES = {"port_rcv_data": 4, "rx_bytes": 1}
PACKETS = (("port_xmit_packets", "port_rcv_packets"), ("sent_pkts", "rcvd_pkts"), ("tx_pkts", "rx_pkts"))
EVENTS = frozenset(
    {
        *("port_xmit_wait", "port_xmit_discards"),
        *("np_ecn_marked_roce_packets", "np_cnp_sent", "rp_cnp_handled", "out_of_buffer", "rnr_nak_retry_err"),
        *("packet_seq_err", "out_of_sequence", "local_ack_timeout_err", "roce_adp_retrans"),
        *("rcvd_seq_err", "out_of_seq_request"),  # Soft-RoCE
        *("rx_drops", "retrans_pkts", "retrans_timeout_events"),  # EFA
    }
)
# Narrow counters stop at their highest value, so each is listed with its bits.
LINK_EVENTS = {
    "link_downed": 8,
    "link_error_recovery": 8,
    "local_link_integrity_errors": 4,
    "symbol_error": 16,
    "port_rcv_errors": 16,
}
_BITS = {"port_xmit_wait": 32, "port_xmit_discards": 16, **LINK_EVENTS}
_HIGHEST = {name: 2**bits - 1 for name, bits in _BITS.items()}
_PACKET_NAMES = {name for pair in PACKETS for name in pair}
_WANTED = {*SENT_BYTES, *RECEIVED_BYTES, *_PACKET_NAMES, *EVENTS, *LINK_EVENTS}
_CARD_FILES = ("board_id", "hca_type", "device/device")
IFF_UP = 0x1


@dataclass
class _Port:
    """Holds what the probe remembers of one port between reads."""

    folder: str
    traffic_files: dict[str, str] = field(default_factory=dict)
    """These are read on an unused port too, since they show when it starts to send or tries to."""
    event_files: dict[str, str] = field(default_factory=dict)
    link_files: dict[str, str] = field(default_factory=dict)
    active: bool = True
    state: str = ""
    parent: str | None = None
    rate_gbps: float | None = None
    netdevs: tuple[str, ...] = ()
    kind: str = ""
    device_id: int | None = None
    counters: Counters[str] = field(default_factory=Counters)
    event_counters: Counters[str] = field(default_factory=Counters)
    link_counters: Counters[str] = field(default_factory=Counters)
    used_until: float = -1.0
    reads: int = 0


def port_folders(host: Host) -> dict[str, str]:
    """Returns the sysfs folder of each RDMA port, by a name such as `mlx5_0:1`."""
    return {
        f"{device}:{port}": f"{DEVICES}/{device}/ports/{port}"
        for device in sorted(host.names(DEVICES), key=natural_order)
        for port in host.numbered(f"{DEVICES}/{device}/ports")
    }


def netdevs_of(host: Host, folder: str) -> tuple[str, ...]:
    """Returns the Ethernet interfaces whose pause frames can stall a port. For a bond, these are its members."""
    if host.text(f"{folder}/link_layer") == "InfiniBand":
        return ()
    first = host.text(f"{folder}/gid_attrs/ndevs/0")
    if not first:
        return tuple(sorted(host.names(f"{folder.rpartition('/ports/')[0]}/device/net")))
    return tuple((host.text(f"/sys/class/net/{first}/bonding/slaves") or first).split())


def rdma_netdevs(host: Host) -> set[str]:
    """Returns the Ethernet interfaces under all RDMA ports."""
    return {name for folder in port_folders(host).values() for name in netdevs_of(host, folder)}


def _parent_is_up(host: Host, folder: str) -> bool | None:
    """Tells whether the physical port under a virtual function's port is up, or None if it cannot be seen."""
    device, _, number = folder.rpartition("/ports/")
    parent = f"{device}/device/physfn"
    for name in host.names(f"{parent}/infiniband"):
        if state := host.text(f"{parent}/infiniband/{name}/ports/{number}/state"):
            return "ACTIVE" in state
    # A member of a bond has no RDMA device of its own.
    states = {host.text(f"{parent}/net/{name}/operstate") for name in host.names(f"{parent}/net")} - {None, "unknown"}
    return "up" in states if states else None


def _down_because(host: Host, port: _Port) -> DownReason | None:
    """Returns what the node shows of why a port is not active, or None if that is only a lost link."""
    if port.parent:
        parent_is_up = _parent_is_up(host, port.folder)
        return "parent unseen" if parent_is_up is None else "released" if parent_is_up else None
    if "INIT" in port.state or "ARMED" in port.state:  # in both, the physical link is up
        return "no subnet manager"
    flags = [host.hex(f"/sys/class/net/{name}/flags") for name in port.netdevs]
    return "set down" if flags and all(one is not None and not one & IFF_UP for one in flags) else None


class RdmaProbe(Probe):
    """Reports each RDMA port's state and traffic, and its counters of congestion, loss and link faults."""

    name = "rdma"
    yields = Rdma

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._ports: dict[str, _Port] = {}
        self._reads, self._every_other = 0, EveryOther()

    def read(self, span_s: float | None) -> Rdma | None:
        live = self.host.live
        if live and self._every_other.skips(len(self._ports), span_s):
            return None
        if self._reads % LIST_EVERY_READS == 0 or not live:
            self._ports = {name: self._describe_port(name, folder) for name, folder in port_folders(self.host).items()}
        self._reads += 1
        if not self._ports:
            raise self.lacking("RDMA ports", DEVICES)
        ports = tuple(self._read_port(name, port) for name, port in self._ports.items())
        return Rdma(source=DEVICES, span_s=self._every_other.span_s, ports=ports)

    def _describe_port(self, name: str, folder: str) -> _Port:
        """Returns the port with its counter files. Those of an active port are listed again only rarely."""
        host, device = self.host, folder.rpartition("/ports/")[0]
        port = self._ports.get(name) or _Port(folder)
        if host.live and port.reads and port.active and self._reads % FILES_EVERY_READS:
            return port
        # EFA keeps some counters on the device.
        folders = (f"{device}/hw_counters", f"{folder}/hw_counters", f"{folder}/counters")
        files = {entry: f"{path}/{entry}" for path in folders for entry in host.names(path) if entry in _WANTED}
        traffic = files.keys() & {*SENT_BYTES, *RECEIVED_BYTES, "port_xmit_wait"} or files.keys() & _PACKET_NAMES
        port.traffic_files = {entry: files.pop(entry) for entry in traffic}
        port.link_files = {entry: files.pop(entry) for entry in LINK_EVENTS if entry in files}
        port.event_files, port.netdevs = files, netdevs_of(host, folder)
        if not port.kind:
            port.device_id = host.hex(f"{device}/device/device")
            if host.exists(parent := f"{device}/device/physfn") or host.link(parent):
                port.parent = os.path.basename(host.link(parent) or parent)
            card = next(filter(None, (host.text(f"{device}/{file}") for file in _CARD_FILES)), None)
            port.kind = f"{host.text(f'{folder}/link_layer') or ''} {card or re.sub(r'[0-9:]+$', '', name)}".strip()
        return port

    def _totals(self, files: Mapping[str, str]) -> dict[str, int | None]:
        """Returns the counters in these files, without those that have stopped at their highest value."""
        number = self.host.number
        return {name: n for name, file in files.items() if (n := number(file, hot=True)) != _HIGHEST.get(name)}

    def _read_link(self, port: _Port) -> None:
        state = self.host.text(f"{port.folder}/state", hot=True)
        rate = re.match(r"\d{1,9}(\.\d+)?", self.host.text(f"{port.folder}/rate", hot=True) or "")
        port.state = state or ""
        port.active, port.rate_gbps = state is None or "ACTIVE" in state, float(rate[0]) if rate else None

    def _read_port(self, name: str, port: _Port) -> RdmaPort:
        live, now = self.host.live, time.monotonic()
        reads_all, link_due = not (live and port.reads), not live or port.reads % LINK_EVERY_READS == 0
        port.reads += 1
        totals = self._totals(port.traffic_files)
        rises = port.counters.advance(totals)
        sent, received = _bytes(rises, SENT_BYTES), _bytes(rises, RECEIVED_BYTES)
        # No packet is smaller than 16 bytes.
        moved_bytes = (sent or 0) + (received or 0)
        has_traffic = moved_bytes >= 16 * USED_PACKETS or (_packets(rises) or 0) >= USED_PACKETS
        if link_due or not port.active or (now < port.used_until and not has_traffic):
            self._read_link(port)
        watched = reads_all or has_traffic or now < port.used_until
        rises |= port.event_counters.advance(self._totals(port.event_files) if watched else {})
        if not port.active:
            rises, sent, received, moved_bytes = {}, None, None, 0
        packets = _packets(rises)
        busy = (packets or 0) >= USED_PACKETS or moved_bytes >= USED_BYTES
        if busy or (not live and port.active and (_bytes(totals, SENT_BYTES) or 0) >= LIFETIME_USED_BYTES):
            port.used_until = now + USED_FOR_S
        link_rises = port.link_counters.advance(self._totals(port.link_files) if watched else {}) if link_due else None
        used = now < port.used_until
        return RdmaPort(
            name=name,
            active=port.active,
            rate_gbps=port.rate_gbps,
            netdevs=port.netdevs,
            sent_bytes=sent,
            received_bytes=received,
            packets=packets,
            events=_risen(rises, EVENTS),
            link_events=_risen(link_rises or {}, LINK_EVENTS.keys()),
            used=used,
            kind=port.kind,
            device_id=port.device_id,
            parent=port.parent,
            down_because=_down_because(self.host, port) if used and not port.active else None,
        )


def _packets(rises: Mapping[str, int]) -> int | None:
    return next((rises[out] + rises.get(got, 0) for out, got in PACKETS if out in rises), None)


def _bytes(counts: Mapping[str, int | None], units: Mapping[str, int]) -> int | None:
    return next((count * size for name, size in units.items() if (count := counts.get(name)) is not None), None)


def _risen(rises: Mapping[str, int], names: Set[str]) -> dict[str, int] | None:
    """Returns those of the named counters that rose, or None if none of them could be compared."""
    if names.isdisjoint(rises):
        return None
    return dict(sorted((name, rise) for name, rise in rises.items() if rise and name in names))
