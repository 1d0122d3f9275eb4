"""Tells what to expect of a disk, and which disks a rank waited for."""

from typing import NamedTuple

from stallwatch.analyzers.loss import ThreadInterval
from stallwatch.analyzers.queries.jobs import current_jobs, mostly_sleeps, sees_disk_waits
from stallwatch.analyzers.window import Window
from stallwatch.samples import Disk, DiskClass, Disks


class Rating(NamedTuple):
    """Holds the latency of a good device of a class, and what even a poor but healthy one manages."""

    noun: str
    good_s: float
    poor_s: float
    poor_bytes_per_s: float
    poor_iops: float


RATINGS: dict[DiskClass, Rating] = {
    "nvme": Rating("an NVMe drive", 0.0001, 0.002, 300e6, 10_000),
    "ssd": Rating("an SSD", 0.0002, 0.004, 100e6, 3_000),
    "virtual": Rating("a virtual disk", 0.0005, 0.008, 50e6, 1_000),
    "hdd": Rating("a hard disk", 0.008, 0.025, 40e6, 60),
}
# A good device's throughput, over a poor one's.
GOOD_OVER_POOR = 4
# Writes include the flushes that make them durable.
WRITE_ALLOWANCE = 4
# A disk matters to a job whose requests are outstanding for this share of the time.
MIN_USE_SHARE = 0.2
MIN_IO_BYTES = 1 << 18
# Even a contended IOMMU lets a disk complete more requests a second than this.
MIN_IOMMU_BOUND_IOPS = 1000


class Load(NamedTuple):
    """Describes a disk's requests in one interval."""

    mean_s: float
    queue_s: float
    """What a poor device would take to work off the queue that it had while it was busy."""
    writing: bool


def load_of(disk: Disk, span_s: float | None) -> Load | None:
    """Returns a disk's load in one interval, or None if it completed no timed request."""
    if not disk.requests or not disk.latency_s:
        return None
    rating, busy_s = RATINGS[disk.kind], disk.busy_s or span_s
    depth = max(1.0, disk.latency_s / busy_s) if busy_s else 1.0
    each_s = max(disk.size_bytes / disk.requests / rating.poor_bytes_per_s, 1 / rating.poor_iops)
    return Load(disk.latency_s / disk.requests, depth * each_s, disk.writes.latency_s > disk.reads.latency_s)


def allowed_s(disk: Disk, load: Load) -> float:
    """Returns the highest latency of a healthy device of the disk's class under this load."""
    return RATINGS[disk.kind].poor_s * (WRITE_ALLOWANCE if load.writing else 1) + load.queue_s


def may_wait_for_iommu(sample: Disks, disk: Disk) -> bool:
    """Tells whether a slow IOMMU could explain a disk's latency: in strict mode, a request ends once it is unmapped."""
    return disk.requests >= MIN_IOMMU_BOUND_IOPS * (sample.span_s or 1)


class Wait(NamedTuple):
    """Holds a rank's wait for one disk, and the requests behind it."""

    disk: Disk
    wait_s: float
    requests: int
    size_bytes: int
    latency_s: float


def waits_of(window: Window, interval: ThreadInterval) -> dict[str, Wait]:
    """Shares the ledger's disk wait among the disks, by the latency of the requests that the rank issued to each."""
    sample = window.at(Disks, interval.clock) if interval.ledger.disk_s else None
    if sample is None:
        return {}
    totals = {
        disk.name: Wait(disk, 0.0, issuer.requests, issuer.size_bytes, issuer.latency_s)
        for disk in sample.disks
        for issuer in disk.issuers
        if issuer.pid == interval.rank.pid and issuer.latency_s
    }
    whole_s = sum(wait.latency_s for wait in totals.values())
    disk_s = interval.ledger.disk_s or 0.0
    return {name: wait._replace(wait_s=disk_s * wait.latency_s / whole_s) for name, wait in totals.items()}


def may_feed_a_job(window: Window, sample: Disks, disk: Disk) -> bool:
    """Tells whether a job may wait for this disk unseen by its ledger: through data loaders, or with no eBPF."""
    least_s, jobs = MIN_USE_SHARE * (sample.span_s or 0), current_jobs(window)
    if not any(map(sees_disk_waits, jobs)):
        in_use = disk.latency_s >= least_s
        return in_use and (window.snapshots or any(job.io_bytes for job in jobs))
    sleepers = {pid for job in jobs if mostly_sleeps(job) for pid in job.pids}
    own_waits_s = sum(
        rank.ledger.disk_s or 0 for job in jobs for rank in job.ranks if rank.ledger and rank.pid in sleepers
    )
    return bool(sleepers) and sum(one.latency_s for one in disk.issuers if one.pid in sleepers) - own_waits_s >= least_s


def may_be_crowded(window: Window, sample: Disks, disk: Disk, own_share: float = 0.5) -> bool:
    """Tells, where the issuers are unknown, whether a job does I/O, but less than `own_share` of a busy disk's."""
    jobs = current_jobs(window)
    if sample.traced or disk.latency_s < MIN_USE_SHARE * (sample.span_s or 0):
        return False
    waiting = any(rank.ledger and rank.ledger.disk_s for job in jobs for rank in job.ranks)
    return waiting or any(0 < (job.io_bytes or 0) < own_share * disk.size_bytes for job in jobs)


def leads_the_io(window: Window, interval: ThreadInterval) -> bool:
    """Tells whether the node's disk I/O is mostly the job's, and enough to keep the kernel's helpers busy."""
    sample, job = window.at(Disks, interval.clock), interval.job
    if not sample or not sample.traced:
        others = max((disk.size_bytes for disk in sample.disks), default=0) / 2 if sample else 0
        return (job.io_bytes or 0) >= max(others, MIN_IO_BYTES)
    return window.per_sample(sample, ("leads", job.pids), lambda: _issues_most(sample, set(job.pids)))


def _issues_most(sample: Disks, pids: set[int]) -> bool:
    moved = [(one.pid, one.size_bytes) for disk in sample.disks for one in disk.issuers if not one.in_kernel]
    moved += [(writer.pid, writer.size_bytes) for writer in sample.writers]
    return sum(size for pid, size in moved if pid in pids) >= max(sum(size for _, size in moved) / 2, MIN_IO_BYTES)
