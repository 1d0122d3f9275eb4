"""Detects a job that waits on its cgroup's I/O limit, while the device is fine."""

from shlex import quote

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure
from stallwatch.analyzers.queries.disks import waits_of
from stallwatch.analyzers.queries.evidence import time_spent
from stallwatch.analyzers.queries.jobs import NO_JOB, current_jobs, held_recently, label, mostly_sleeps, sees_disk_waits
from stallwatch.analyzers.queries.stacks import DISK_WAITS
from stallwatch.analyzers.window import Window
from stallwatch.config import Share
from stallwatch.samples import Disks, IoLimit, IoLimits, Job
from stallwatch.text import MIB, figure

# A job that works between its bursts uses less than the limit. The limit then has to explain its wait: the wait is
# this many times what the device took, and the limit needs this share of the wait to let those requests through.
BURST_WAIT_RATIO = 3.0
BURST_NEEDED_SHARE = 0.7


class IoThrottleLimits(Limits, frozen=True):
    """Sets when an I/O limit counts as reached."""

    # The share of what the limit allows in an interval that the job must use.
    min_used_share: Share = 0.8


def judge(window: Window, limits: IoThrottleLimits) -> Outcome:
    latest = window.require_latest(IoLimits)
    jobs = [job for job in current_jobs(window) if job.ranks]
    if not jobs:
        return NO_JOB
    findings: dict[tuple[str, str], Finding] = {}
    unsure = None
    for limit in sorted(latest.limits, key=_needed_s):  # of several limits on a device, the tightest is named
        job = next((job for job in jobs if job.id == limit.job), None)
        found = _judge_limit(window, job, limit, limits) if job else None
        if isinstance(found, Finding):
            findings[limit.job, limit.device] = found
        elif found:
            unsure = found
    if findings or unsure:
        return list(findings.values()) or unsure or []
    if latest.unreadable_jobs:
        return CannotTell("the job's I/O limits cannot be read", "mount or copy /sys/fs/cgroup and /proc/PID/cgroup")
    if latest.weighted:
        return CannotTell("a job waits for a disk, and io.cost or io.latency may hold it", "see its cgroup's io.stat")
    if latest.limits and not any(sample.span_s for sample in window.recent(IoLimits)):
        return lacks(window, IoLimits)
    return []


def _needed_s(limit: IoLimit) -> float:
    """Returns the time that the limit needs to let through what was used in the interval."""
    return (limit.used or 0) / limit.per_s


def _limit_in(sample: IoLimits | None, limit: IoLimit) -> IoLimit | None:
    """Returns the same limit as another sample has it."""
    same = (limit.job, limit.limit_file, limit.number, limit.unit)
    others = sample.limits if sample else ()
    return next((one for one in others if (one.job, one.limit_file, one.number, one.unit) == same), None)


def _device_s(window: Window, thread: ThreadInterval, limit: IoLimit) -> float:
    """Returns how long devices took over the rank's requests. A kernel thread issues those that the limit held."""
    waits, sample = waits_of(window, thread), window.at(Disks, thread.clock)
    disks = sample.disks if sample else ()
    disk = next((disk for disk in disks if disk.name == limit.device and disk.requests), None)
    here_s = min(disk.busy_s, disk.latency_s * min(1.0, (limit.requests or 0) / disk.requests)) if disk else 0.0
    return here_s + sum(wait.latency_s for name, wait in waits.items() if name != limit.device)


def _judge_limit(window: Window, job: Job, limit: IoLimit, limits: IoThrottleLimits) -> Finding | CannotTell | None:
    def is_reached(sample: IoLimits) -> bool:
        reading = _limit_in(sample, limit)
        return bool(reading and sample.span_s and _needed_s(reading) >= limits.min_used_share * sample.span_s)

    def lost_s(thread: ThreadInterval) -> float:
        sample = window.at(IoLimits, thread.clock)
        if not sample or not thread.ledger.disk_s or not (reading := _limit_in(sample, limit)):
            return 0.0
        device_s = _device_s(window, thread, reading)
        held_s = thread.ledger.disk_s - device_s
        in_bursts = held_s >= BURST_WAIT_RATIO * device_s and _needed_s(reading) >= BURST_NEEDED_SHARE * held_s
        return max(0.0, held_s) if is_reached(sample) or in_bursts else 0.0

    if loss := measure(window, job, lost_s):
        return _finding(window, job, limit, loss)
    recent, has_disk_waits = window.recent(IoLimits), sees_disk_waits(job)
    # With no I/O of its own, it is a neighbour under the same limit that uses it up.
    if not recent or (not held_recently(window, job, mostly_sleeps) if has_disk_waits else job.io_bytes == 0):
        return None
    if all(map(is_reached, recent)) and not any(_lies_below_a_busy_disk(window, one, limit) for one in recent):
        return _finding(window, job, limit, None)
    if not has_disk_waits and _needed_s(limit) >= BURST_NEEDED_SHARE * window.min_loss_share * (recent[-1].span_s or 1):
        asleep_s = max((rank.ledger.other_s for rank in job.ranks if rank.ledger), default=0.0)
        if asleep_s >= window.min_loss_share * (recent[-1].span_s or 1):
            return CannotTell("the job sleeps under an I/O limit, and for what is unknown", "look with eBPF, as root")
    return None


def _lies_below_a_busy_disk(window: Window, limits: IoLimits, limit: IoLimit) -> bool:
    """Tells whether a busy device, such as a loop device, passes these requests on. The job may wait for that one."""
    sample, requests = window.at(Disks, limits.clock), (_limit_in(limits, limit) or limit).requests or 0
    others = [disk for disk in sample.disks if disk.name != limit.device] if sample else []
    half_s = ((sample and sample.span_s) or 1) / 2
    return any(d.latency_s > half_s and abs(d.requests - requests) <= d.requests / 10 for d in others)


def _finding(window: Window, job: Job, limit: IoLimit, loss: Loss | None) -> Finding:
    side, span_s = "read" if limit.unit[0] == "r" else "write", window.last(IoLimits, 0)[0].span_s or 1
    scale, unit = (1, f"{side}s/s") if limit.unit.endswith("iops") else (MIB, f"MiB/s {side}")
    evidence = [
        fact("limit", limit.per_s / scale, unit, limit.limit_file),
        fact("used", (limit.used or 0) / span_s / scale, unit, limit.limit_file.rpartition("/")[0]),
    ]
    if loss:
        evidence.append(time_spent(window, loss, "waiting for a disk", lambda thread: thread.ledger.disk_s))
    named = f"the limit of {figure(limit.per_s / scale)} {unit} on {limit.device}, set on cgroup {limit.cgroup}"
    lifted = f"{limit.unit}=max" if limit.limit_file.endswith("io.max") else "0"
    return Finding(
        key=limit.number,
        subject=limit.device,
        owner="job",
        job=job,
        loss=loss,
        culprit=limit.cgroup,
        what=f"to {named}" if loss else f"{label(job)} runs into {named}",
        evidence=tuple(evidence),
        remedy=f"Raise the limit, or lift it: `echo {limit.number} {lifted} > {quote(limit.limit_file)}`. The job then"
        " takes more of the device from its neighbours. Change it too where it comes from (IOReadIOPSMax= and its"
        " like, --device-read-bps).",
        verify="The job's wait for a disk falls in `stallwatch top`.",
    )


CASE = Case(
    "io-throttle",
    IoThrottleLimits,
    judge,
    Page(
        title="The job runs into its I/O limit",
        raised="A job reaches a cgroup limit on I/O requests or bytes, and a rank's training thread waits longer than"
        " the device itself takes. Under cgroup v2, the limit is io.max of the job's cgroup or a parent. Under v1, it"
        " is blkio.throttle of the job's own cgroup.",
        quiet="The limit is not reached or applies to another device, or the device's own latency explains the wait."
        " If a job waits for a disk under io.latency or io.cost, the case is unchecked.",
        cost="The thread's wait for the disk, minus the time that the device took. Without eBPF, it is a risk.",
        fix="Raise the limit.",
        proof="lab",
        proof_detail="Readers and a writer under limits on requests and on bytes, with cgroup v1 and v2.",
    ),
    tenant_safe=True,
    lowers=("storage",),
    off_cpu_frames=DISK_WAITS,
    cause=lambda one: (
        f"the I/O limit of cgroup {one.culprit} on {one.subject}" if one.culprit else f"an I/O limit on {one.subject}"
    ),
)
