"""Detects a job that waits for a device which is slow for its class, its siblings or its own baseline."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact
from stallwatch.analyzers.cases import iommu_contention
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure
from stallwatch.analyzers.queries.disks import (
    GOOD_OVER_POOR,
    RATINGS,
    allowed_s,
    load_of,
    may_be_crowded,
    may_feed_a_job,
    may_wait_for_iommu,
    waits_of,
)
from stallwatch.analyzers.queries.evidence import time_spent
from stallwatch.analyzers.queries.jobs import current_jobs, measured_jobs, require_jobs, sees_disk_waits
from stallwatch.analyzers.queries.queues import crowding
from stallwatch.analyzers.queries.stacks import DISK_WAITS
from stallwatch.analyzers.window import Window
from stallwatch.config import Count, Positive
from stallwatch.samples import Disk, Disks, Job
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import figure
from stallwatch.util.histogram import quantile_s

MIN_REQUESTS = 10


class LatencyLimits(Limits, frozen=True):
    """Sets how slow a device must be, and how long slow writes must last."""

    # It multiplies the latency that a class of device is allowed. Raise it for storage that is slow by design.
    class_factor: Positive = 1.0
    # How many times slower than its siblings, or than its own baseline, it must be under a similar load.
    min_slowdown: Positive = 5.0
    # Slow writes must go on for this many intervals: a checkpoint ends sooner.
    write_intervals: Count = 15


class Slowness(NamedTuple):
    """Holds a slow device's mean latency, the latency to expect, and what that expectation comes from."""

    mean_s: float
    healthy_s: float
    against: str
    writing: bool


def judge(window: Window, limits: LatencyLimits) -> Outcome:
    samples = window.require_recent(Disks)
    jobs = measured_jobs(window)
    traced = [job for job in jobs if sees_disk_waits(job)] if isinstance(jobs, list) else []
    findings, unsure, latest = [], None, samples[-1]
    for disk in latest.disks:
        slow = _slowness(latest, disk, limits)
        if slow is None:
            if not disk.requests and disk.busy_s > (latest.span_s or 1) / 2:
                reason = f"{disk.name} is busy, but completes no read or write"
                unsure = CannotTell(reason, "look for timeouts in dmesg")
            continue
        if not (disk.issuers or window.snapshots) and may_be_crowded(window, latest, disk):
            unsure = CannotTell(f"{disk.name} is slow, perhaps from the I/O of others", "look with eBPF, as root")
            continue
        if may_wait_for_iommu(latest, disk) and (advice := _to_clear_the_iommu(window)):
            unsure = CannotTell(f"{disk.name} is slow, perhaps from the IOMMU", advice)
            continue
        found = _stalls(window, traced, disk, slow, limits, lasting=True)
        found = found or _risks(window, disk, slow, limits, lasting=True)
        findings += found
        if not found and (_stalls(window, traced, disk, slow, limits) or _risks(window, disk, slow, limits)):
            enough_s = (limits.write_intervals + 2) * window.interval_s
            unsure = CannotTell(f"writes to {disk.name} are slow, as in a checkpoint", f"watch for {enough_s:.0f} s")
    return findings or unsure or _if_none_slow(window, samples)


def _to_clear_the_iommu(window: Window) -> str | None:
    """Returns what would show whether a strict IOMMU holds requests up, or None if that is known."""
    if iommu_contention.is_being_timed(window):
        return "watch for a few seconds more"
    unseen = None if window.snapshots else iommu_contention.unseen_wait(window)
    return unseen.enable if unseen else None


def _if_none_slow(window: Window, samples: Sequence[Disks]) -> Outcome:
    """Returns the outcome when no slow disk was seen. That rules the case out only if one could have been seen."""

    def unexplained_s(thread: ThreadInterval) -> float:
        return 0.0 if waits_of(window, thread) else thread.ledger.disk_s or 0.0

    if not window.snapshots:
        jobs = require_jobs(window)
        if any(measure(window, job, unexplained_s) for job in jobs):
            return CannotTell(
                "a job waits for I/O, but no disk completed a request of its own",
                "look for a stuck disk, a network file system or slow write-back: cat /proc/PID/stack",
            )
        if not any(sees_disk_waits(job) or job.io_bytes is not None for job in jobs):
            return CannotTell("the job's I/O cannot be read", "run as root, or as the job's user")
        if not any(sees_disk_waits(job) or job.io_bytes for job in jobs):
            return CannotTell("the job does no block I/O", "look again under load", idle=True)
    in_use = any(sample.disks for sample in samples)
    return [] if in_use else CannotTell("no disk is in use", "look again under load", idle=True)


def _slowness(sample: Disks, disk: Disk, limits: LatencyLimits) -> Slowness | None:
    """Returns how slow a disk is against its baseline, its siblings or its class, or None if it is not slow."""
    load, rating = load_of(disk, sample.span_s), RATINGS[disk.kind]
    # Under half of a poor device's latency, no ratio is worth a verdict.
    if load is None or load.mean_s < limits.class_factor * rating.poor_s / 2:
        return None
    if disk.usual_read_s and not load.writing and load.mean_s >= limits.min_slowdown * disk.usual_read_s:
        return Slowness(load.mean_s, disk.usual_read_s, "its own past", False)
    siblings_s = [
        sibling.mean_s
        for other in sample.disks
        if other is not disk and (other.kind, other.model) == (disk.kind, disk.model)
        if (disk.model or disk.kind != "virtual") and other.requests >= MIN_REQUESTS
        if (sibling := load_of(other, sample.span_s)) and sibling.writing == load.writing
        if sibling.queue_s >= load.queue_s / 2
    ]
    if siblings_s and load.mean_s >= limits.min_slowdown * median(siblings_s):
        return Slowness(load.mean_s, median(siblings_s), "its siblings", load.writing)
    if load.mean_s > limits.class_factor * allowed_s(disk, load):
        return Slowness(load.mean_s, rating.good_s + load.queue_s / GOOD_OVER_POOR, rating.noun, load.writing)
    return None


def _is_only_crowded(sample: Disks, disk: Disk, job: Job) -> bool:
    crowd = crowding(sample, disk, job.pids)
    return bool(crowd and crowd.device_is_fine)


def _stalls(
    window: Window, jobs: list[Job], disk: Disk, slow: Slowness, limits: LatencyLimits, *, lasting: bool = False
) -> list[Finding]:
    """Returns a finding for each job that waits for the disk. With `lasting`, writes must outlast a checkpoint."""

    def lost_s(thread: ThreadInterval) -> float:
        wait, sample = waits_of(window, thread).get(disk.name), window.at(Disks, thread.clock)
        past = _slowness(sample, wait.disk, limits) if wait and sample else None
        if wait and sample and _is_only_crowded(sample, wait.disk, thread.job):
            return 0.0
        # A wait longer than its own requests took is not for this device: an I/O limit, a network file system.
        return min(wait.wait_s, wait.latency_s) * (1 - past.healthy_s / past.mean_s) if wait and past else 0.0

    intervals = limits.write_intervals if lasting and slow.writing else 0
    losses = ((job, measure(window, job, lost_s, intervals=intervals)) for job in jobs)
    return [_finding(window, disk, slow, job, loss) for job, loss in losses if loss]


def _risks(
    window: Window, disk: Disk, slow: Slowness, limits: LatencyLimits, *, lasting: bool = False
) -> list[Finding]:
    """Returns a finding with no loss, if the disk stays slow while a job may be waiting for it."""

    def slow_in(sample: Disks) -> bool:
        past = next((other for other in sample.disks if other.name == disk.name), None)
        if past is None or not may_feed_a_job(window, sample, past) or not _slowness(sample, past, limits):
            return False
        if any(_is_only_crowded(sample, past, job) for job in current_jobs(window)):
            return False
        return past.requests >= MIN_REQUESTS or past.busy_s > (sample.span_s or 1) / 2

    needed_s = limits.write_intervals * window.interval_s if lasting and slow.writing else 0
    stretch = window.last(Disks, needed_s) if needed_s else window.recent(Disks)
    long_enough = sum(sample.span_s or 0 for sample in stretch) >= needed_s - window.interval_s / 2
    return [_finding(window, disk, slow, None, None)] if long_enough and all(map(slow_in, stretch)) else []


def _latency_evidence(disk: Disk, writing: bool) -> list[Evidence]:
    side, done = ("write", disk.writes) if writing else ("read", disk.reads)
    if not done.histogram:
        return [fact(f"mean {side} latency", 1000 * done.latency_s / max(1, done.requests), "ms", "/proc/diskstats")]
    quantiles_s = {name: quantile_s(done.histogram, share) or 0.0 for name, share in (("p50", 0.5), ("p99", 0.99))}
    return [fact(f"{side} latency {name}", 1000 * s, "ms", "block_rq_complete") for name, s in quantiles_s.items()]


def _finding(window: Window, disk: Disk, slow: Slowness, job: Job | None, loss: Loss | None) -> Finding:
    evidence = _latency_evidence(disk, slow.writing)
    evidence.append(fact(f"expected from {slow.against}", 1000 * slow.healthy_s, "ms", "/proc/diskstats"))
    if loss:
        evidence.append(time_spent(window, loss, "waiting for a disk", lambda thread: thread.ledger.disk_s))
    now_ms, healthy_ms = figure(1000 * slow.mean_s), figure(1000 * slow.healthy_s)
    state = f"takes {now_ms} ms a request, against {healthy_ms} ms for {slow.against}"
    if disk.kind == "virtual":
        remedy = "Check the volume's IOPS and throughput limits, its burst credits and the storage behind it."
    else:
        tool = "nvme smart-log" if disk.kind == "nvme" else "smartctl -a"
        remedy = f"Check it for heat, wear and errors: `{tool} /dev/{disk.name}`, and look for resets in `dmesg`."
    return Finding(
        subject=disk.name,
        owner="shared" if disk.kind == "virtual" else "node",
        job=job,
        loss=loss,
        culprit=disk.name,
        what=f"waiting for {disk.name}, which {state}" if loss else f"{disk.name} {state}",
        evidence=tuple(evidence),
        remedy=f"{remedy} Until it is mended, move the job's data to another device.",
        verify=f"The await columns of `iostat -x {disk.name} 1` fall under the same load.",
    )


CASE = Case(
    "storage-latency",
    LatencyLimits,
    judge,
    Page(
        title="The job waits for a slow disk",
        raised="A rank's training thread waits for its own requests to a slow device. A device is slow if its latency"
        " is too high for its kind, such as NVMe. It is also slow if its latency is five times its own baseline, or"
        " five times that of the node's other drives of the same model. Each comparison allows for request size and"
        " queue depth."
        "\nIn a kernel log, it is raised for a task that hangs on a local drive.",
        quiet="The device is busy but fast, or the job does not wait for it. During a short burst of slow writes, such"
        " as a checkpoint, the case is unchecked."
        "\nA wait for a cgroup's I/O limit is reported as `io-throttle`, and a wait behind other processes' requests"
        " as `storage-contention`. A busy drive behind a slow IOMMU is reported as `iommu-contention`.",
        cost="The job's wait for that disk, minus what a healthy device would have taken. Without eBPF, it is a risk.",
        fix="Repair or replace the device, or move the data.",
        proof="lab",
        proof_detail="An emulated NVMe drive that becomes slow or is slow from the start, and a slowed loop device."
        " The comparison with other drives is simulated.",
    ),
    lowers=("storage",),
    explains_wait="disk",
    off_cpu_frames=DISK_WAITS,
    replicas_help=False,
    cause=lambda one: f"a slow disk ({one.subject})",
)
