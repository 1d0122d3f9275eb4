"""Reads the maps of `block.bpf.c`: each disk's latency histograms, and who issued its requests."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from stallwatch.probes.bpf.loader import load
from stallwatch.probes.bpf.program import c_text
from stallwatch.probes.disk_names import namespace_of
from stallwatch.probes.probe import Context
from stallwatch.samples import Issuer


@dataclass
class Traced:
    histograms: tuple[Counter[int], Counter[int]] = field(default_factory=lambda: (Counter(), Counter()))
    """Of reads, and of writes."""
    issuers: list[Issuer] = field(default_factory=list)


class DiskLatency:
    def __init__(self, context: Context, disks: int) -> None:
        entries = 2048 + 256 * min(disks, 64)
        self.program = load(context, "block", {"buckets": entries, "issuers": entries})
        self._buckets = self.program.map("buckets", "QII", "Q32s")
        self._issuers = self.program.map("issuers", "QQ", "3Q16s")
        self.program.attach("on_complete")
        self.program.attach("on_issue_old", "on_issue")
        self.program.attach("on_insert_old", "on_insert")

    def drain(self) -> dict[str, Traced]:
        disks: defaultdict[str, Traced] = defaultdict(Traced)
        names = {}
        for (disk, operation, bucket), (requests, raw_name) in self._buckets.items(drain=True):
            if disk not in names:
                names[disk] = namespace_of(c_text(raw_name))
            disks[names[disk]].histograms[operation][bucket] += requests
        for (disk, pid), (requests, size_bytes, latency_ns, comm) in self._issuers.items(drain=True):
            if disk in names and requests:
                disks[names[disk]].issuers.append(
                    Issuer(
                        pid=pid, name=c_text(comm), requests=requests, size_bytes=size_bytes, latency_s=latency_ns / 1e9
                    )
                )
        return dict(disks)
