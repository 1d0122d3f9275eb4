"""Tells whether a job's disk requests are slow because they queue behind those of others."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from stallwatch.analyzers.queries.disks import GOOD_OVER_POOR, RATINGS, WRITE_ALLOWANCE
from stallwatch.samples import Disk, Disks, Issuer

# Others fill a queue if they have a request in it for this share of the time, and bring this much of its work.
MIN_DEPTH = 0.8
MIN_WORK_SHARE = 0.6


class Neighbour(NamedTuple):
    """Describes another process that uses the same disk as the job."""

    pid: int
    name: str
    work_share: float
    depth: float


class Crowding(NamedTuple):
    """Describes how other processes slow a job's requests to one disk."""

    neighbours: list[Neighbour]
    """The heaviest first."""
    mean_s: float
    alone_s: float
    """What one of the job's requests would take without them."""
    device_is_fine: bool

    @property
    def share(self) -> float:
        """Returns the share of the job's wait that they cause. A job with many requests also queues behind itself."""
        return min(1 - self.alone_s / self.mean_s, sum(one.work_share for one in self.neighbours))


def _work_s(disk: Disk, issuers: Sequence[Issuer]) -> float:
    """Returns how long a poor device of the disk's class would be busy with the issuers' requests."""
    rating = RATINGS[disk.kind]
    return sum(one.requests / rating.poor_iops + one.size_bytes / rating.poor_bytes_per_s for one in issuers)


def _neighbours(sample: Disks, disk: Disk, pids: Collection[int]) -> list[Neighbour]:
    """Returns the disk's users outside `pids`, heaviest first.

    The kernel writes dirty pages back in its own name, so those requests go to whoever dirties pages.
    """
    whole_s, span_s = _work_s(disk, disk.issuers), sample.span_s or 1

    def neighbour(pid: int, name: str, issuers: Sequence[Issuer], part: float = 1.0) -> Neighbour:
        depth = sum(one.latency_s for one in issuers) / span_s
        return Neighbour(pid, name, part * _work_s(disk, issuers) / whole_s, part * depth)

    found = [neighbour(one.pid, one.name, [one]) for one in disk.issuers if not one.in_kernel]
    by_kernel = [one for one in disk.issuers if one.in_kernel]
    if kernel_bytes := sum(one.size_bytes for one in by_kernel):
        # What was dirtied earlier, as by a checkpoint, is nobody's.
        dirtied = max(sum(writer.size_bytes for writer in sample.writers), kernel_bytes / 2)
        written_back = min(1.0, disk.writes.size_bytes / kernel_bytes)
        found += [neighbour(w.pid, w.name, by_kernel, written_back * w.size_bytes / dirtied) for w in sample.writers]
    return sorted((one for one in found if one.pid not in pids), key=lambda one: -one.work_share)


def crowding(sample: Disks, disk: Disk, pids: Collection[int], min_slowdown: float = 3.0) -> Crowding | None:
    """Returns how others slow the requests of `pids`, or None unless they do so by `min_slowdown` or more."""
    own = [one for one in disk.issuers if one.pid in pids]
    requests, rating = sum(one.requests for one in own), RATINGS[disk.kind]
    others = _neighbours(sample, disk, pids) if requests and len(own) < len(disk.issuers) else []
    if sum(one.depth for one in others) < MIN_DEPTH or sum(one.work_share for one in others) < MIN_WORK_SHARE:
        return None
    mean_s, each_s = sum(one.latency_s for one in own) / requests, _work_s(disk, own) / requests
    # Its part of the device's busy time. A device that serves many at once takes longer for each than this.
    served_s = disk.busy_s * each_s / _work_s(disk, disk.issuers)
    known_s = max((one.alone_s or 0.0 for one in own), default=0.0)
    alone_s = known_s or max(served_s, rating.good_s + each_s / GOOD_OVER_POOR)
    # With no baseline to go by, a latency that is usual for the class proves nothing.
    if mean_s < min_slowdown * alone_s or (not known_s and mean_s < rating.poor_s / 2):
        return None
    allowed_s = rating.poor_s * (WRITE_ALLOWANCE if disk.writes.latency_s > disk.reads.latency_s else 1) + each_s
    return Crowding(others, mean_s, alone_s, served_s <= allowed_s)
