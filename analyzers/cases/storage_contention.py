"""Detects other processes that fill the queue of a job's block device."""

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure
from stallwatch.analyzers.queries.disks import MIN_USE_SHARE, may_be_crowded, may_feed_a_job, waits_of
from stallwatch.analyzers.queries.jobs import label, require_jobs, sees_disk_waits
from stallwatch.analyzers.queries.queues import Crowding, crowding
from stallwatch.analyzers.queries.stacks import DISK_WAITS
from stallwatch.analyzers.window import Window
from stallwatch.config import Positive
from stallwatch.samples import Disks, Job
from stallwatch.text import figure

NAMED_NEIGHBOURS = 3


class QueueLimits(Limits, frozen=True):
    """Sets how much others must slow the job's requests."""

    # How many times longer the job's requests take than they would alone.
    min_slowdown: Positive = 3.0


def judge(window: Window, limits: QueueLimits) -> Outcome:
    samples = window.require_recent(Disks)
    jobs = require_jobs(window)
    latest = samples[-1]
    if not latest.traced:
        in_use = any(disk.latency_s >= MIN_USE_SHARE * (latest.span_s or 0) for disk in latest.disks)
        unknown = in_use and any(job.io_bytes is None and not sees_disk_waits(job) for job in jobs)
        if unknown or any(may_be_crowded(window, sample, disk, 0.8) for sample in samples for disk in sample.disks):
            return CannotTell("a disk is busy, and who issues its requests is unknown", "look with eBPF, as root")
        return []
    shared = [disk.name for disk in latest.disks if len(disk.issuers) > 1]
    return [finding for job in jobs for name in shared if (finding := _judge_disk(window, job, name, limits))]


def _judge_disk(window: Window, job: Job, name: str, limits: QueueLimits) -> Finding | None:
    def crowd_in(sample: Disks | None, past_job: Job) -> Crowding | None:
        disk = next((disk for disk in sample.disks if disk.name == name), None) if sample else None
        return crowding(sample, disk, past_job.pids, limits.min_slowdown) if sample and disk else None

    def lost_s(thread: ThreadInterval) -> float:
        wait = waits_of(window, thread).get(name)
        crowd = crowd_in(window.at(Disks, thread.clock), thread.job) if wait else None
        return wait.wait_s * crowd.share if wait and crowd else 0.0

    crowd = crowd_in(window.latest(Disks), job)
    if crowd is None:
        return None
    loss = measure(window, job, lost_s)
    may_delay_job = (
        crowd_in(sample, job) and any(may_feed_a_job(window, sample, d) for d in sample.disks if d.name == name)
        for sample in window.recent(Disks)
    )
    return _finding(job, name, crowd, loss) if loss or all(may_delay_job) else None


def _finding(job: Job, disk: str, crowd: Crowding, loss: Loss | None) -> Finding:
    worst, source = crowd.neighbours[0], "block_rq_complete"
    named = [one for one in crowd.neighbours[:NAMED_NEIGHBOURS] if one is worst or one.work_share >= 0.1]
    who = " and ".join(dict.fromkeys(f"{one.name} (PID {one.pid})" for one in named))
    state = f"behind {who}: {figure(1000 * crowd.mean_s)} ms a request, against {figure(1000 * crowd.alone_s)} ms alone"
    return Finding(
        subject=disk,
        owner="node",
        job=job,
        loss=loss,
        culprit=worst.name,
        what=f"waiting for {disk} {state}" if loss else f"{label(job)} queues on {disk} {state}",
        evidence=(
            fact("mean latency of the job's requests", 1000 * crowd.mean_s, "ms", source),
            fact("expected alone", 1000 * crowd.alone_s, "ms", source),
            fact("requests of others in flight", sum(one.depth for one in crowd.neighbours), "", source),
            *(fact(f"load from {one.name} (PID {one.pid})", 100 * one.work_share, "%", source) for one in named),
        ),
        remedy=f"Move {worst.name} (PID {worst.pid}) to another device or another time. Or give it less of this one,"
        f" which slows it: IOReadBandwidthMax= and IOWriteBandwidthMax= for /dev/{disk} on its unit; IOWeight= and"
        " `ionice` work only with the bfq scheduler or io.cost.",
        verify=f"The aqu-sz and await columns of `iostat -x {disk} 1` fall.",
        symptoms=(("storage-latency", disk),) if crowd.device_is_fine else (),
    )


CASE = Case(
    "storage-contention",
    QueueLimits,
    judge,
    Page(
        title="Others fill the queue of the job's disk",
        raised="Processes outside the job cause most of a device's load and keep its queue filled, so that the job's"
        " requests take at least three times as long as they would alone. The verdict names those processes. The"
        " kernel's writeback is blamed on the processes that are dirtying pages at the time.",
        quiet="The other processes use a different device, or put little load on this one. Nothing is raised if the"
        " job's own workers fill the queue, or if the job does not wait for the device.",
        cost="The job's wait for that disk, minus what its requests would take alone. If the BPF programs are loaded"
        " with bcc, it is a risk.",
        fix="Move the other process to another disk, or limit its I/O.",
        proof="lab",
        proof_detail="Other readers and a writer beside the job, on a loop device and on an emulated NVMe drive.",
    ),
    lowers=("storage",),
    off_cpu_frames=DISK_WAITS,
    culprit_kind="process",
    replicas_help=False,
    cause=lambda one: f"competition for disk {one.subject} from {one.culprit or 'other processes'}",
)
