"""Gives the `Disks` sample: each block device's throughput, latency histograms and issuers.

It reads `/proc/diskstats`, and the tracepoints `block_rq_{insert,issue,complete}` through `block.bpf.c`.
"""

from collections import defaultdict
from collections.abc import Mapping
from operator import sub

from stallwatch.probes.bpf.program import c_text
from stallwatch.probes.devices.disk_names import classify_disk, namespace_of, takes_requests
from stallwatch.probes.files.procfs.diskstats import DiskTotals, parse_diskstats
from stallwatch.probes.host import natural_order
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.probes.storage.disk_issuers import IssuerFinder
from stallwatch.probes.storage.disk_latency import DiskLatency, DiskTrace
from stallwatch.probes.storage.duty_cycle import WINDOW_SHARE, DutyCycle
from stallwatch.probes.storage.latency_baseline import LatencyBaseline
from stallwatch.samples import Disk, DiskClass, Disks, Issuer, Jobs, Transfers

SECTOR_BYTES = 512
_SAMPLING_LIMIT = Unavailable(f"a flood of fast requests: histograms and issuers come from {WINDOW_SHARE:.0%} of them")
_NO_TRANSFERS = Transfers()


def _transfers(requests: int, sectors: int, latency_ms: int, histogram: dict[int, int]) -> Transfers:
    if not (requests or sectors or latency_ms or histogram):
        return _NO_TRANSFERS
    return Transfers(
        requests=requests, size_bytes=sectors * SECTOR_BYTES, latency_s=latency_ms / 1000, histogram=histogram
    )


class BlockProbe(Probe):
    """Reports what each disk did in a tick. Without BPF, it has no histograms or issuers."""

    name = "block"
    yields = Disks
    needs = (Jobs,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last: dict[str, DiskTotals] | None = None
        self._devices: tuple[str, ...] = ()
        self._members: dict[str, list[str]] = {}
        self._known: dict[str, tuple[DiskClass, str, LatencyBaseline]] = {}
        self._issuers, self._duty_cycle = IssuerFinder(context), DutyCycle()
        self._latency: DiskLatency | None = None
        try:
            self._latency = DiskLatency(context, len(self.host.names("/sys/block")))
            self.loader = self._latency.program.loader
        except Unavailable as error:
            self.loader, self.limit = "procfs", Unavailable(f"no histograms or issuers: {error.reason}", error.enable)

    def read(self, span_s: float | None) -> Disks | None:
        text = self.host.text("/proc/diskstats", hot=True)
        now = parse_diskstats(text or "")
        if text is None or (text and not now):
            raise Unavailable("no disks in /proc/diskstats", "mount or copy /proc/diskstats")
        traced = self._latency.drain() if self._latency else {}
        self.dropped = self._latency.program.dropped() if self._latency else 0
        last, self._last = self._last, now
        if last is None:
            return None
        if tuple(now) != self._devices:
            self._list_disks(now)
        disks, idle = [], []
        for name, members in self._members.items():
            found = [tuple(map(sub, now[one], last[one])) for one in members if last.get(one, now[one]) != now[one]]
            if not found:
                if any(now[one].reads or now[one].writes for one in members if one in last):
                    idle.append(name)
                continue
            rises = found[0] if len(found) == 1 else tuple(map(sum, zip(*found, strict=True)))
            if min(rises) >= 0:  # else a counter wrapped
                disks.append(
                    self._disk(name, DiskTotals._make(rises), traced.get(name) or DiskTrace({}, {}, []), span_s)
                )
        source = "block_rq_complete" if self._latency else "/proc/diskstats"
        writers = self._issuers.writers(disks)
        if self._latency and span_s:
            self._duty_cycle.update(disks, self.jobs, span_s)
            self._latency.trace(WINDOW_SHARE * span_s if self._duty_cycle.sampling else None)
            self.limit = _SAMPLING_LIMIT if self._duty_cycle.sampling else None
        return Disks(source=source, disks=tuple(disks), idle=tuple(idle), traced=bool(self._latency), writers=writers)

    def close(self) -> None:
        if self._latency:
            self._latency.close()

    def _list_disks(self, totals: Mapping[str, DiskTotals]) -> None:
        """Groups the devices into disks. The paths to one NVMe namespace count as one disk."""
        members: defaultdict[str, list[str]] = defaultdict(list)
        for name in sorted(filter(takes_requests, totals), key=natural_order):
            members[namespace_of(name)].append(name)
        # A multipath namespace may count the same requests as its paths do.
        self._members = {name: [path for path in found if path != name] or found for name, found in members.items()}
        self._known = {name: known for name, known in self._known.items() if name in members}
        self._devices = tuple(totals)

    def _disk(self, name: str, rises: DiskTotals, traced: DiskTrace, span_s: float | None) -> Disk:
        if name not in self._known:
            self._known[name] = (*classify_disk(self.host, name), LatencyBaseline())
        kind, model, baseline = self._known[name]
        traced = traced.scaled(rises.reads, rises.writes) if self._duty_cycle.sampling else traced
        reads = _transfers(rises.reads, rises.read_sectors, rises.read_ms, traced.reads)
        writes = _transfers(rises.writes, rises.write_sectors, rises.write_ms, traced.writes)
        return Disk(
            name=name,
            kind=kind,
            model=model,
            reads=reads,
            writes=writes,
            busy_s=rises.busy_ms / 1000,
            issuers=tuple(
                Issuer(
                    pid=pid,
                    name=(comm := c_text(total.comm)),
                    requests=total.requests,
                    size_bytes=total.size_bytes,
                    latency_s=round(total.latency_ns / 1e9, 6),
                    in_kernel=self._issuers.in_kernel(pid, comm),
                    alone_s=baseline.alone_s(total.size_bytes // total.requests),
                )
                for pid, total in traced.issuers
            ),
            usual_read_s=baseline.learn(reads, writes, span_s),
        )
