"""Tells how long a job's GPUs had nothing to do. Their work is queued, so no delay on the host costs more.

NVML's utilisation tells where it is the job's own. Elsewhere the latest burst of probes on the ranks' launches does.
"""

from collections.abc import Callable
from math import sqrt
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch.analyzers.gpu_waits import only_waits
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, Profile, Queues, Rank, RankQueue
from stallwatch.samples.devices import Gpu, Gpus, Slice

# A delay that a burst saw varies from tick to tick by this part of it, and by so many standard errors of sampling.
VARIATION, STANDARD_ERRORS = 0.25, 3.0


def busy_share(gpu: Gpu | None, job: Job) -> float | None:
    """Returns the share of the time in which a GPU did the job's work, if its readings tell."""
    if gpu is None or not gpu.serves_only(job.pids):
        return None
    if only_waits(gpu):
        return gpu.sm_active or 0.0
    return max((share for share in (gpu.utilisation, gpu.sm_active) if share is not None), default=None)


def own_slice(gpu: Gpu, job: Job) -> Gpu:
    """Returns the readings of the job's own MIG slice, since those of the whole card include all its users."""
    if gpu.slices is None:
        return gpu
    own = [part for part in gpu.slices if set(part.pids) & set(job.pids)]
    part = max(own, key=lambda part: part.sm_active or 0.0, default=Slice(name=""))
    sizes = {"memory_bytes": part.memory_bytes, "used_bytes": part.used_bytes}
    return replace(gpu, utilisation=None, sm_active=part.sm_active, memory_active=None, power_w=None, **sizes)


def _for_the_job(job: Job, shares: list[float]) -> float:
    """Combines idle shares. In lockstep, the GPUs that wait for a late one look busy."""
    return max(shares) if job.lockstep else sum(shares) / len(shares)


def _idle_share(window: Window, job: Job, clock: float, busy: Callable[[Gpu], float | None]) -> float | None:
    sample = window.at(Gpus, clock)
    by_address = {gpu.address: gpu for gpu in sample.gpus} if sample else {}
    gpus = [by_address.get(address) for rank in job.ranks for address in rank.accelerators]
    idle = [1 - share for gpu in gpus if gpu and (share := busy(gpu)) is not None]
    return _for_the_job(job, idle) if idle and len(idle) == len(gpus) else None


def read_idle_share(window: Window, job: Job, clock: float) -> float | None:
    """Returns the idle share of the job's GPUs by their own readings, if those tell for all of them."""
    return _idle_share(window, job, clock, lambda gpu: busy_share(gpu, job))


def queue_of(window: Window, rank: Rank) -> RankQueue | None:
    """Returns what the bursts have shown of a rank, if it is probed."""
    sample = window.latest(Queues)
    by_pid = window.per_tick("queues", lambda: {one.pid: one for one in sample.ranks} if sample else {})
    return by_pid.get(rank.pid)


def awaits_burst(window: Window, job: Job, lost_since: float | None = None) -> bool:
    """Tells whether a burst is about to show how the job feeds its GPUs now, or will once a new loss is reported."""
    queues = [queue for rank in job.ranks if (queue := queue_of(window, rank))]
    answering = (queue.feeding for queue in queues if queue.on_call and queue.feeding)
    is_outdated = lost_since is not None and any(feeding.end < lost_since for feeding in answering)
    return is_outdated or any(queue.pending for queue in queues)


class Overlap(NamedTuple):
    """Sums the latest bursts of a job's ranks: how idle its GPUs were, while the host was delayed by how much."""

    began: float
    idle: float
    delayed: float


def overlap_of(window: Window, job: Job) -> Overlap | None:
    """Returns what the latest bursts showed, if they tell the idle share of each of the job's GPUs."""
    queues = [queue_of(window, rank) for rank in job.ranks if rank.accelerators]
    feedings = [queue.feeding for queue in queues if queue and queue.feeding]
    idle = [feeding.idle for feeding in feedings if feeding.idle is not None]
    if not idle or len(idle) < len(queues):
        return None
    began = min(feeding.end - feeding.span_s for feeding in feedings)
    return Overlap(began, _for_the_job(job, idle), _for_the_job(job, [feeding.paused for feeding in feedings]))


def _most_beside(window: Window, overlap: Overlap, clock: float, lost_share: float) -> float:
    """Returns the most that a delay costs. What goes beyond the delays during the burst is not known to be hidden."""
    profile = window.at(Profile, clock)
    samples = profile.hz * (profile.span_s or 0.0) if profile else 0.0
    error = sqrt(overlap.delayed * (1 - overlap.delayed) / samples) if samples else 0.0
    is_alike = lost_share <= overlap.delayed + max(VARIATION * overlap.delayed, STANDARD_ERRORS * error)
    return overlap.idle if is_alike else overlap.idle + lost_share - overlap.delayed


def most_lost_share(window: Window, job: Job, clock: float, lost_share: float, overlap: Overlap | None) -> float:
    """Returns the most of an interval that the job can lose, when its host is delayed for `lost_share` of it."""
    if (idle := read_idle_share(window, job, clock)) is not None:
        return idle
    by_bursts = _most_beside(window, overlap, clock, lost_share) if overlap else 1.0
    # The SMs of a MIG slice are active only while it has work.
    by_slices = _idle_share(window, job, clock, lambda gpu: own_slice(gpu, job).sm_active if gpu.slices else None)
    return min(by_bursts, 1.0 if by_slices is None else by_slices)


def most_idle_share(window: Window, job: Job, clock: float) -> float:
    """Returns the most that the job's GPUs can have idled in an interval, going by how long its ranks were stopped."""
    overlap = overlap_of(window, job)
    stopped = max(rank.stopped_share for rank in job.ranks) if overlap else 1.0
    return min(1.0, most_lost_share(window, job, clock, stopped, overlap))
