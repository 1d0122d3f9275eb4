"""Tells when a glimpse of each tick's requests is enough. In a flood, even empty BPF programs would slow the I/O."""

from collections import Counter
from collections.abc import Sequence

from stallwatch.samples import Disk, Job

GLIMPSE_SHARE = 0.1
# Requests in a second: of the whole node, and of each disk and each waiting process that a glimpse must show.
FLOOD_PER_S, VISIBLE_PER_S = 10_000, 1000
# Of the time. A disk that is used less, or a thread that waits less, can cause no verdict.
BUSY_SHARE, WAITING_SHARE = 0.05, 0.01
# A slower request would often outlast the glimpse.
SLOWEST_MEAN_S = 0.002
# The kernel starts a request's clock a little before we do.
HEAD_START_S = 0.0001
WHOLE_TICKS = 60


class DutyCycle:
    def __init__(self) -> None:
        self.glimpsing = False
        self._whole_ticks = 0

    def review(self, disks: Sequence[Disk], jobs: Sequence[Job], span_s: float) -> None:
        """After a glimpse that missed something, such as a job that reads in bursts, all is traced for a while."""
        flooded = sum(disk.requests for disk in disks) >= FLOOD_PER_S * span_s > 0
        enough = flooded and all(_shows(disk, span_s) for disk in disks) and _shows_who_waits(disks, jobs, span_s)
        missed = self.glimpsing and flooded and not enough
        self._whole_ticks = WHOLE_TICKS if missed else max(0, self._whole_ticks - 1)
        self.glimpsing = enough and not self._whole_ticks


def _shows(disk: Disk, span_s: float) -> bool:
    if disk.latency_s < BUSY_SHARE * span_s:
        return True
    seen = sum(one.requests for one in disk.issuers)
    if min(seen, disk.requests) < VISIBLE_PER_S * span_s:
        return False
    seen_mean_s = sum(one.latency_s for one in disk.issuers) / seen
    return disk.latency_s / disk.requests <= min(SLOWEST_MEAN_S, 2 * seen_mean_s + HEAD_START_S)


def _shows_who_waits(disks: Sequence[Disk], jobs: Sequence[Job], span_s: float) -> bool:
    requests = Counter[int]()
    for one in (one for disk in disks for one in disk.issuers):
        requests[one.pid] += one.requests
    return all(
        requests[thread.pid] >= VISIBLE_PER_S * span_s
        for job in jobs
        for thread in job.threads
        if thread.ledger and (thread.ledger.disk_s or 0.0) >= WAITING_SHARE * thread.ledger.wall_s
    )
