"""Reads the maps of `block.bpf.c`: each disk's latency histograms, and who issued its requests."""

import threading
from functools import lru_cache
from typing import NamedTuple

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.loader import load
from stallwatch.probes.bpf.program import c_text
from stallwatch.probes.devices.disk_names import namespace_of
from stallwatch.probes.probe import Context


class DiskTrace(NamedTuple):
    """Holds what BPF saw of one disk: its read and write histograms, as counts by bucket, and its issuers."""

    reads: dict[int, int]
    writes: dict[int, int]
    issuers: list[tuple[int, maps.IssuerTotal]]
    """Each PID with the sums of its requests."""

    def scaled(self, reads: int, writes: int) -> "DiskTrace":
        """Scales a sampling window up to the whole tick, in which the disk counted these requests."""

        def scale(total: int, histogram: dict[int, int]) -> dict[int, int]:
            seen = sum(histogram.values())
            return {bucket: count for bucket, part in histogram.items() if (count := round(part * total / seen))}

        factor = (reads + writes) / max(1, sum(total.requests for _, total in self.issuers))
        issuers = []
        for pid, seen in self.issuers:
            if count := round(factor * seen.requests):
                size_bytes, latency_ns = (part * count // seen.requests for part in (seen.size_bytes, seen.latency_ns))
                issuers.append((pid, maps.IssuerTotal(count, size_bytes, latency_ns, seen.comm)))
        return DiskTrace(scale(reads, self.reads), scale(writes, self.writes), issuers)


@lru_cache(maxsize=1024)
def _disk_name(raw: bytes) -> str:
    return namespace_of(c_text(raw))


class DiskLatency:
    """Loads and attaches `block.bpf.c`, and drains its maps."""

    def __init__(self, context: Context, disks: int) -> None:
        sizes = {"buckets": max(1024, 128 * min(disks, 128)), "issuers": max(1024, 64 * min(disks, 128))}
        self.program = load(context, "block", sizes)
        self._buckets, self._issuers = self.program.map(maps.BUCKETS), self.program.map(maps.ISSUERS)
        self._timer: threading.Timer | None = None
        self._attach()

    def _attach(self) -> None:
        self.program.attach("on_complete")
        self.program.attach("on_issue_old", "on_issue")
        self.program.attach("on_insert_old", "on_insert")

    def trace(self, for_s: float | None) -> None:
        """Makes sure that tracing is on. With `for_s`, a timer turns it off after that time."""
        if self._stop_timer():
            self.program.detach()
            self._attach()
        if for_s:
            self._timer = threading.Timer(for_s, self.program.detach)
            self._timer.daemon = True
            self._timer.start()

    def _stop_timer(self) -> bool:
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()
            timer.join()
        return bool(timer)

    def close(self) -> None:
        self._stop_timer()
        self.program.close()

    def drain(self) -> dict[str, DiskTrace]:
        """Returns what was traced since the last drain, by disk name."""
        disks: dict[str, DiskTrace] = {}
        by_address: dict[int, DiskTrace] = {}
        for bucket, counted in self._buckets.items(drain=True):
            if (traced := by_address.get(bucket.disk)) is None:
                traced = by_address[bucket.disk] = disks.setdefault(
                    _disk_name(counted.disk_name), DiskTrace({}, {}, [])
                )
            histogram = traced.writes if bucket.is_write else traced.reads
            histogram[bucket.index] = histogram.get(bucket.index, 0) + counted.requests
        for issuer, total in self._issuers.items(drain=True):
            if issuer.disk in by_address and total.requests:
                by_address[issuer.disk].issuers.append((issuer.tgid, total))
        return disks
