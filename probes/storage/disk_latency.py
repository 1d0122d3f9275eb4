"""Reads the maps of `block.bpf.c`: each disk's latency histograms, and who issued its requests."""

import threading
from functools import lru_cache
from typing import NamedTuple

from stallwatch.probes.bpf.loader import load
from stallwatch.probes.bpf.program import c_text
from stallwatch.probes.devices.disk_names import namespace_of
from stallwatch.probes.probe import Context


class Traced(NamedTuple):
    reads: dict[int, int]
    writes: dict[int, int]
    issuers: list[tuple[int, str, int, int, int]]
    """Each with its PID, name, requests, bytes, and nanoseconds of latency."""

    def scaled(self, reads: int, writes: int) -> "Traced":
        """From a glimpse to the tick, in which the disk counted these requests."""

        def to(total: int, histogram: dict[int, int]) -> dict[int, int]:
            seen = sum(histogram.values())
            return {bucket: count for bucket, part in histogram.items() if (count := round(part * total / seen))}

        factor = (reads + writes) / max(1, sum(issuer[2] for issuer in self.issuers))
        issuers = [
            (pid, name, count, size_bytes * count // requests, latency_ns * count // requests)
            for pid, name, requests, size_bytes, latency_ns in self.issuers
            if (count := round(factor * requests))
        ]
        return Traced(to(reads, self.reads), to(writes, self.writes), issuers)


@lru_cache(maxsize=1024)
def _disk_name(raw: bytes) -> str:
    return namespace_of(c_text(raw))


class DiskLatency:
    def __init__(self, context: Context, disks: int) -> None:
        sizes = {"buckets": max(1024, 128 * min(disks, 128)), "issuers": max(1024, 64 * min(disks, 128))}
        self.program = load(context, "block", sizes)
        self._buckets = self.program.map("buckets", "QII", "Q32s")
        self._issuers = self.program.map("issuers", "QQ", "3Q16s")
        self._timer: threading.Timer | None = None
        self._attach()

    def _attach(self) -> None:
        self.program.attach("on_complete")
        self.program.attach("on_issue_old", "on_issue")
        self.program.attach("on_insert_old", "on_insert")

    def trace(self, for_s: float | None) -> None:
        """From now on, or only for so long."""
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

    def drain(self) -> dict[str, Traced]:
        disks: dict[str, Traced] = {}
        by_address: dict[int, Traced] = {}
        for (disk, is_write, bucket), (requests, raw_name) in self._buckets.items(drain=True):
            if (traced := by_address.get(disk)) is None:
                traced = by_address[disk] = disks.setdefault(_disk_name(raw_name), Traced({}, {}, []))
            histogram = traced.writes if is_write else traced.reads
            histogram[bucket] = histogram.get(bucket, 0) + requests
        for (disk, pid), (requests, size_bytes, latency_ns, comm) in self._issuers.items(drain=True):
            if disk in by_address and requests:
                by_address[disk].issuers.append((pid, c_text(comm), requests, size_bytes, latency_ns))
        return disks
