"""Answers the cases' questions about jobs."""

from collections.abc import Callable, Collection

from stallwatch.analyzers.case import CannotTell, NotApplicable, Unjudgeable, lacks
from stallwatch.analyzers.in_flight import is_server
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure, recent_intervals
from stallwatch.analyzers.window import Window
from stallwatch.samples import CpuLoad, Job, Jobs, Rank
from stallwatch.util.cpulist import parse_cpulist

NO_JOB = CannotTell("no job is running", "start one, or name one with --pid or --cgroup", idle=True)
IDLE_JOB = CannotTell("the job only sleeps", "look again under load", idle=True)
AT_WORK_SHARE = 0.005


def current_jobs(window: Window) -> tuple[Job, ...]:
    latest = window.latest(Jobs)
    return latest.jobs if latest else ()


def ledger_source(window: Window) -> str:
    latest = window.latest(Jobs)
    return latest.source if latest else ""


def measured_jobs(window: Window, only: Collection[str] = ()) -> list[Job] | CannotTell | NotApplicable:
    """Returns the jobs whose ledgers are long enough to judge, or why there are none."""
    return window.per_tick(("measured", *only), lambda: _measured_jobs(window, only))


def require_jobs(window: Window) -> list[Job]:
    """Returns the jobs whose ledgers are long enough to judge, or ends the case with why there are none."""
    if not isinstance(jobs := measured_jobs(window), list):
        raise Unjudgeable(jobs)
    return jobs


def without_servers(window: Window, jobs: Collection[Job]) -> list[Job]:
    """Returns the jobs that are no servers, for a case of training. If all are, it ends the case."""
    others = [job for job in jobs if not is_server(window, job.id)]
    if jobs and not others:
        raise Unjudgeable(NotApplicable())
    return others


def _measured_jobs(window: Window, only: Collection[str]) -> list[Job] | CannotTell | NotApplicable:
    latest, needed = window.latest(Jobs), window.confirm_intervals
    if latest is None:
        return lacks(window, Jobs)
    wanted = [job for job in latest.jobs if not only or job.id in only]
    if measured := [(job, intervals) for job in wanted if (intervals := recent_intervals(window, job))]:
        return [job for job, intervals in measured if any(map(_is_at_work, intervals))] or IDLE_JOB
    if not any(job.ranks for job in wanted):
        return NO_JOB
    earlier = window.last(Jobs, window.ticks_s(needed + 2))
    ledgers = [rank.ledger for sample in earlier for job in sample.jobs for rank in job.ranks]
    if latest.span_s and not any(ledgers) and (window.snapshots or all(sample.jobs for sample in earlier)):
        return CannotTell("the job's scheduler times are unknown", "use eBPF, or a /proc that has PID/task/*/schedstat")
    if window.snapshots and len(window.series(Jobs)) > 1:
        return CannotTell("the time between the snapshots is unknown", "copy /proc/uptime, or give --duration")
    return lacks(window, Jobs)


def _is_at_work(intervals: list[ThreadInterval]) -> bool:
    """Tells whether a job did anything but sleep in one interval."""
    if intervals[0].kept_share is not None:
        return any(interval.ledger.other_s < interval.ledger.wall_s for interval in intervals)
    awake = any(interval.ledger.other_s <= (1 - AT_WORK_SHARE) * interval.ledger.wall_s for interval in intervals)
    # A thread that waits for storage, or for another rank, is not idle.
    for thread in intervals[0].job.threads:
        awake |= bool(thread.ledger and (thread.ledger.disk_s or 0) > AT_WORK_SHARE * thread.ledger.wall_s)
        awake |= any(wait.kind in ("file system", "rank") or wait.connection for wait in thread.waits)
    return awake or bool(intervals[0].job.busy_threads or intervals[0].job.io_bytes)


def held_recently(window: Window, job: Job, holds: Callable[[Job], object]) -> bool:
    """Tells whether `holds` is true of the job in each of the intervals that confirm a state."""
    recent = recent_intervals(window, job)
    return bool(recent) and all(holds(intervals[0].job) for intervals in recent)


def cpus_of(job: Job) -> int:
    """Counts the CPUs that a job's ranks may run on."""
    return len({cpu for rank in job.ranks for cpu in parse_cpulist(rank.allowed_cpus)})


def span_of(job: Job) -> float:
    """Returns the length of the interval that a job's ledgers cover."""
    return max((rank.ledger.wall_s for rank in job.ranks if rank.ledger), default=0.0)


def unexplained_s(rank: Rank) -> float:
    """Returns the time that a rank slept for no known reason.

    It may have waited for data loaders that were not traced.
    """
    if rank.ledger is None:
        return 0.0
    traced = rank.ledger.disk_s is not None
    known = (wait for wait in rank.waits if traced or wait.kind in ("sleep", "file system"))
    followed_s = 0.0 if traced else sum(one.waited_s for one in rank.loaders if not one.guessed)
    return max(0.0, rank.ledger.other_s - sum(wait.wait_s for wait in known) - followed_s)


def mostly_sleeps(job: Job) -> bool:
    """Tells whether a rank of the job sleeps for no known reason for over half of its time.

    A fault that hits only the job's other threads may then stall it, at a cost that is unknown.
    """
    ranks = () if job.serves else job.ranks  # a server's ledgers hold all of its threads
    return any(rank.ledger and unexplained_s(rank) > rank.ledger.wall_s / 2 for rank in ranks)


def sees_disk_waits(job: Job) -> bool:
    return any(rank.ledger and rank.ledger.disk_s is not None for rank in job.ranks)


def label(job: Job) -> str:
    """Names a job for a sentence.

    Examples: `Job 8812`, `Pod team/trainer-0`, `Job 4711 (train.py, alice)`, `Job 4711 (train.py, alice, in job 8812)`.
    """
    (kind, _, number), pod = job.id.partition(":"), f"{job.namespace}/{job.pod}" if job.pod else None
    if kind == "slurm" or (kind == "pod" and pod):
        return f"Pod {pod}" if pod else f"Job {number}"
    within = f"in pod {pod}" if pod else job.part_of and f"in job {job.part_of.partition(':')[2]}"
    details = ", ".join(filter(None, (job.name, job.user, within)))
    return f"Job {number} ({details})" if details else f"Job {number}"


def grown_bytes_per_s(window: Window, interval: ThreadInterval) -> float:
    """Returns how fast the resident memory of a thread's rank grew; less than 0 if it shrank."""
    sample = window.latest(Jobs)
    return (interval.owning_rank.grown_pages or 0) * (sample.page_bytes if sample else 0) / interval.ledger.wall_s


def stalled_jobs(window: Window, lost_s: Callable[[ThreadInterval], float]) -> list[tuple[Job | None, Loss | None]]:
    """Returns each job that a fault of the node stalls, with its loss.

    If it stalls none, the result is one empty pair, so that the fault is raised as a risk.
    """
    losses = ((job, measure(window, job, lost_s)) for job in current_jobs(window))
    return [(job, loss) for job, loss in losses if loss] or [(None, None)]


def steal_and_busy(window: Window, thread: ThreadInterval) -> tuple[float, float]:
    """Returns the shares of an interval in which a thread's CPU was stolen, and had work. Both are 0 if unknown."""
    load = window.at(CpuLoad, thread.clock)
    if load is None or thread.rank.cpu not in load.cpus:
        return 0.0, 0.0
    index = load.cpus.index(thread.rank.cpu)
    return load.steal[index], load.busy[index]
