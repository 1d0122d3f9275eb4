"""Reads `/proc/net/dev` and, for interfaces that carry RDMA, the driver's statistics, and gives `Nics` samples."""

from stallwatch.errors import reason
from stallwatch.probes.counters import Counters
from stallwatch.probes.files.devices.ethtool import nic_of, wanted_counters
from stallwatch.probes.files.procfs.net_dev import NetTotals, parse_net_dev
from stallwatch.probes.host import natural_order
from stallwatch.probes.network.driver_statistics import DriverStatistics
from stallwatch.probes.network.rdma import rdma_netdevs
from stallwatch.probes.pacing import EveryOther
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.samples import Nic, Nics

LIST_EVERY_READS = 15


class NicProbe(Probe):
    """Reports the traffic of each physical or RDMA interface, and the pause and link counters of the latter."""

    name = "nic"
    yields = Nics
    loader = "procfs"
    ticks = 2  # a driver hands over all its counters at once, and there are thousands
    deadline_s = 1.0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._names: list[str] = []
        self._ethtool: dict[str, DriverStatistics] = {}
        self._counters: dict[str, Counters[str]] = {}
        self._reads, self._every_other = 0, EveryOther()
        self._list_interfaces(list(self._rows()))

    def read(self, span_s: float | None) -> Nics | None:
        if self.host.live and self._every_other.skips(len(self._ethtool), span_s):
            return None
        rows = self._rows()
        self._reads += 1
        if self._reads % LIST_EVERY_READS == 0:
            self._list_interfaces(list(rows))
        nics = tuple(self._nic(name, rows[name]) for name in self._names if name in rows)
        return Nics(source="ethtool", span_s=self._every_other.span_s, nics=nics)

    def _rows(self) -> dict[str, NetTotals]:
        text = self.host.text("/proc/net/dev", hot=True)
        if text is None:
            raise Unavailable("no /proc/net/dev", "mount or copy it")
        return parse_net_dev(text)

    def _list_interfaces(self, names: list[str]) -> None:
        """Chooses the interfaces to report. pyroute2 is loaded only if one of them carries RDMA."""
        host = self.host
        rdma = rdma_netdevs(host) & set(names)
        physical = {name for name in names if host.exists(f"/sys/class/net/{name}/device")}
        self._names = sorted(rdma | physical, key=natural_order)
        self._counters = {name: self._counters.get(name) or Counters() for name in self._names}
        self._ethtool = {
            name: self._ethtool.get(name) or DriverStatistics(name, lambda counter: wanted_counters({counter: 0}))
            for name in (rdma if host.live else ())
        }
        self.loader, self.limit = "procfs, ethtool" if self._ethtool else "procfs", None

    def _statistics(self, name: str) -> dict[str, int]:
        try:
            return self._ethtool[name].read() if name in self._ethtool else {}
        except OSError as error:
            self.limit = Unavailable(f"no driver statistics for {name}: {reason(error)}")
            return {}

    def _nic(self, name: str, row: NetTotals) -> Nic:
        totals = {"received": row.received_bytes, "sent": row.sent_bytes, "drops": row.drops}
        return nic_of(name, self._counters[name].advance(totals | wanted_counters(self._statistics(name))))
