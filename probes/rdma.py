"""RDMA ports: their traffic, and the counters of congestion and loss."""

import re
from dataclasses import dataclass, field

from stallwatch.probes.counters import Counters
from stallwatch.probes.host import Host, natural_order
from stallwatch.probes.probe import Context, Probe
from stallwatch.samples import Rdma, RdmaPort

DEVICES = "/sys/class/infiniband"
LIST_EVERY_READS = 10

# Each read under counters/ is a query to the device, so only these are read. The first that a port has is used.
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
_WANTED = {*SENT_BYTES, *RECEIVED_BYTES, *(name for pair in PACKETS for name in pair), *EVENTS}
# Narrow counters stop at their highest value.
_SATURATED = {"port_xmit_wait": 2**32 - 1, "port_xmit_discards": 2**16 - 1}


@dataclass
class _Port:
    folder: str
    files: dict[str, str]
    netdevs: tuple[str, ...]
    counters: Counters[str] = field(default_factory=Counters)


def port_folders(host: Host) -> dict[str, str]:
    return {
        f"{device}:{port}": f"{DEVICES}/{device}/ports/{port}"
        for device in sorted(host.names(DEVICES), key=natural_order)
        for port in host.numbered(f"{DEVICES}/{device}/ports")
    }


def netdevs_of(host: Host, folder: str) -> tuple[str, ...]:
    """The Ethernet interfaces whose pause frames hold up a port; a bond's are its members."""
    if host.text(f"{folder}/link_layer") == "InfiniBand":
        return ()
    first = host.text(f"{folder}/gid_attrs/ndevs/0")
    if not first:
        return tuple(sorted(host.names(f"{folder.rpartition('/ports/')[0]}/device/net")))
    return tuple((host.text(f"/sys/class/net/{first}/bonding/slaves") or first).split())


class RdmaProbe(Probe):
    name = "rdma"
    yields = Rdma

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._ports: dict[str, _Port] = {}
        self._reads = 0

    def read(self, span_s: float | None) -> Rdma:
        if self._reads % LIST_EVERY_READS == 0 or not self.host.live:
            self._ports = {name: self._list(name, folder) for name, folder in port_folders(self.host).items()}
        self._reads += 1
        if not self._ports:
            raise self.lacking("RDMA ports", DEVICES)
        return Rdma(source=DEVICES, ports=tuple(self._read_port(name, port) for name, port in self._ports.items()))

    def _list(self, name: str, folder: str) -> _Port:
        # EFA keeps some of its counters on the device.
        sets = (f"{folder.rpartition('/ports/')[0]}/hw_counters", f"{folder}/hw_counters", f"{folder}/counters")
        files = {entry: f"{path}/{entry}" for path in sets for entry in self.host.names(path) if entry in _WANTED}
        counters = self._ports[name].counters if name in self._ports else Counters()
        return _Port(folder, files, netdevs_of(self.host, folder), counters)

    def _read_port(self, name: str, port: _Port) -> RdmaPort:
        host = self.host
        state = host.text(f"{port.folder}/state", hot=True)
        active = state is None or "ACTIVE" in state
        totals = {counter: host.number(path, hot=True) for counter, path in port.files.items()} if active else {}
        rises = port.counters.advance({key: n for key, n in totals.items() if n != _SATURATED.get(key)})
        rate = re.match(r"\d{1,9}(\.\d+)?", host.text(f"{port.folder}/rate", hot=True) or "")
        events = {counter: rise for counter, rise in sorted(rises.items()) if counter in EVENTS}
        return RdmaPort(
            name=name,
            active=active,
            rate_gbps=float(rate[0]) if rate else None,
            netdevs=port.netdevs,
            sent_bytes=next((rises[key] * size for key, size in SENT_BYTES.items() if key in rises), None),
            received_bytes=next((rises[key] * size for key, size in RECEIVED_BYTES.items() if key in rises), None),
            packets=next((rises[sent] + rises.get(got, 0) for sent, got in PACKETS if sent in rises), None),
            events={counter: rise for counter, rise in events.items() if rise} if events else None,
        )
