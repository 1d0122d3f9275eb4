"""Decides when block tracing runs for only a sampling window at the start of each tick.

At a high request rate, even an empty BPF program adds overhead to the I/O.
"""

from collections import Counter
from collections.abc import Sequence

from stallwatch.samples import Disk, Job

WINDOW_SHARE = 0.1
# Sampling needs FLOOD_PER_S requests a second on the whole node, and VISIBLE_PER_S from each busy disk and each waiting
# process.
FLOOD_PER_S, VISIBLE_PER_S = 10_000, 1000
# A disk that is busy, or a thread that waits, for less than this share of the time can cause no verdict.
BUSY_SHARE, WAITING_SHARE = 0.05, 0.01
# A slower request would often outlast the sampling window.
SLOWEST_MEAN_S = 0.002
# The kernel starts a request's clock a little before we do.
HEAD_START_S = 0.0001
FULL_TRACE_TICKS = 60


class DutyCycle:
    """Switches between full tracing and sampling, by what each tick showed."""

    def __init__(self) -> None:
        self.sampling = False
        self._full_ticks_left = 0

    def update(self, disks: Sequence[Disk], jobs: Sequence[Job], span_s: float) -> None:
        """Sets `sampling` for the next tick.

        If a sampling window missed something, such as a job that reads in bursts, full tracing resumes for a while.
        """
        flooded = sum(disk.requests for disk in disks) >= FLOOD_PER_S * span_s > 0
        enough = flooded and all(_covers_disk(disk, span_s) for disk in disks) and _covers_waiters(disks, jobs, span_s)
        missed = self.sampling and flooded and not enough
        self._full_ticks_left = FULL_TRACE_TICKS if missed else max(0, self._full_ticks_left - 1)
        self.sampling = enough and not self._full_ticks_left


def _covers_disk(disk: Disk, span_s: float) -> bool:
    """Returns whether a sampling window represents a disk well enough, or the disk is too idle to matter."""
    if disk.latency_s < BUSY_SHARE * span_s:
        return True
    seen = sum(one.requests for one in disk.issuers)
    if min(seen, disk.requests) < VISIBLE_PER_S * span_s:
        return False
    seen_mean_s = sum(one.latency_s for one in disk.issuers) / seen
    return disk.latency_s / disk.requests <= min(SLOWEST_MEAN_S, 2 * seen_mean_s + HEAD_START_S)


def _covers_waiters(disks: Sequence[Disk], jobs: Sequence[Job], span_s: float) -> bool:
    """Returns whether each process that waits for a disk issues enough requests to show in a sampling window."""
    requests = Counter[int]()
    for one in (one for disk in disks for one in disk.issuers):
        requests[one.pid] += one.requests
    return all(
        requests[thread.pid] >= VISIBLE_PER_S * span_s
        for job in jobs
        for thread in job.threads
        if thread.ledger and (thread.ledger.disk_s or 0.0) >= WAITING_SHARE * thread.ledger.wall_s
    )
