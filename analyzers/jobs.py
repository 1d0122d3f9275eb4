"""What the cases ask about jobs."""

from collections.abc import Callable
from itertools import islice

from stallwatch.analyzers.case import CannotTell, NotApplicable, lacks
from stallwatch.analyzers.loss import Loss, Turn, history, measure
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, Jobs, Profile, Stack

NO_JOB = CannotTell("no job is running", "start one, or name one with --pid or --cgroup", idle=True)
SPIN_LIBRARIES = ("libcuda.so", "libnccl.so", "libhcl.so", "libSynapse.so", "libhsa-runtime64.so", "librccl.so")
SPIN_WINDOW_S = 10.0


def current_jobs(window: Window) -> tuple[Job, ...]:
    latest = window.latest(Jobs)
    return latest.jobs if latest else ()


def ledger_source(window: Window) -> str:
    latest = window.latest(Jobs)
    return latest.source if latest else ""


def measured_jobs(window: Window) -> list[Job] | CannotTell | NotApplicable:
    """The jobs whose ledgers are long enough to judge, or why there are none."""
    latest, needed = window.latest(Jobs), window.confirm_intervals
    if latest is None:
        return lacks(window, Jobs)
    jobs = [job for job in latest.jobs if len(list(islice(history(window, job), needed))) == needed]
    if jobs:
        return jobs
    if not any(job.ranks for job in latest.jobs):
        return NO_JOB
    earlier = window.last(Jobs, (needed + 2) * window.interval_s)
    ledgers = [rank.ledger for sample in earlier for job in sample.jobs for rank in job.ranks]
    if latest.span_s and not any(ledgers) and (window.snapshots or all(sample.jobs for sample in earlier)):
        return CannotTell("the job's scheduler times are unknown", "use eBPF, or a /proc that has PID/task/*/schedstat")
    if window.snapshots and len(window.series(Jobs)) > 1:
        return CannotTell("the time between the snapshots is unknown", "copy /proc/uptime, or give --duration")
    return lacks(window, Jobs)


def label(job: Job) -> str:
    """`Job 8812`, or `Job 4711 (python)`."""
    kind, _, number = job.id.partition(":")
    return f"Job {number}" if kind == "slurm" or not job.name else f"Job {number} ({job.name})"


def is_spinning(stack: Stack) -> bool:
    if stack.frames:
        return any("sched_yield" in frame for frame in stack.frames)
    return bool(stack.library and stack.library.startswith(SPIN_LIBRARIES))


def working_share(window: Window, turn: Turn) -> float:
    """The part of a critical thread's CPU time that is not a spin-wait. To delay a spin costs nothing."""
    total = spinning = 0.0
    for profile in window.last(Profile, SPIN_WINDOW_S):
        for stack in window.stacks_of(profile, turn.rank.tid):
            total += stack.count / profile.hz
            spinning += stack.count / profile.hz * is_spinning(stack)
    return 1 - spinning / total if total else 1.0


def unless_spinning(window: Window, turn: Turn, lost_s: float) -> float:
    """A loss of CPU time, less the part that would only have been spun away."""
    return lost_s * working_share(window, turn) if lost_s >= 0.01 * turn.ledger.wall_s else lost_s


def losers(window: Window, lost_s: Callable[[Turn], float]) -> list[tuple[Job | None, Loss | None]]:
    """For a fault of the node: each job that it stalls, or else one empty pair, for it to be raised as a risk."""
    losses = ((job, measure(window, job, lost_s)) for job in current_jobs(window))
    return [(job, loss) for job, loss in losses if loss] or [(None, None)]
