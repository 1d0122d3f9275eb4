"""Finds ranks whose thread pools are larger than their CPUs, so that threads spin while they wait for each other."""

from stallwatch.analyzers.case import CannotTell, Finding, fact, lacks
from stallwatch.analyzers.in_flight import is_server
from stallwatch.analyzers.loss import Estimate, Interval, Loss, ThreadInterval, measure_job, recent_intervals
from stallwatch.analyzers.queries.evidence import time_spent
from stallwatch.analyzers.queries.jobs import cpus_of, ledger_source
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, Profile, Stack
from stallwatch.text import count

SUBJECT = "its own threads"
# The OpenMP runtimes of GNU, Intel and LLVM. Nearly all that they do is wait at barriers.
OPENMP_LIBRARIES = ("libgomp", "libiomp", "libomp")
MIN_SPUN_SHARE = 0.15
MIN_SAMPLES = 40


def judge(window: Window, job: Job, min_wait_share: float, is_open: bool) -> Finding | CannotTell | None:
    """Returns a finding if the job spins in oversized thread pools. While `is_open`, the thresholds are halved."""
    least_share = min_wait_share / (2 if is_open else 1)
    if is_server(window, job.id):  # its threads queue behind each other whenever its load is high
        return None
    if window.snapshots or not all(_is_crowded(threads, least_share) for threads in recent_intervals(window, job)):
        return None
    if window.latest(Profile) is None:
        return why if isinstance(why := lacks(window, Profile), CannotTell) else None

    def estimate(threads: list[ThreadInterval]) -> Estimate:
        spun, samples = _spin_samples(window, threads[0]) if _is_crowded(threads, least_share) else (0, 0)
        wall_s = threads[0].ledger.wall_s
        return Interval(threads[0].clock, wall_s, wall_s * spun / max(1, samples)), max(threads, key=_behind_ranks_s)

    loss = measure_job(window, job, estimate)
    if loss is None or loss.share < MIN_SPUN_SHARE / (2 if is_open else 1):
        return None
    if not is_open and sum(_spin_samples(window, thread)[1] for thread in loss.threads) < MIN_SAMPLES:
        return CannotTell("too few samples to judge the job's threads", "watch for longer", look_closer=True)
    return _finding(window, job, loss)


def _behind_ranks_s(thread: ThreadInterval) -> float:
    """Returns a thread's wait for a CPU behind the job's own threads, other than its data loaders."""
    return thread.rank.own_wait_s - sum(holder.wait_s for holder in thread.rank.behind_loaders)


def _is_crowded(threads: list[ThreadInterval], least_share: float) -> bool:
    if sum(map(_behind_ranks_s, threads)) < least_share * sum(thread.ledger.wall_s for thread in threads):
        return False
    pool_sizes = [thread.rank.busy_threads for thread in threads]
    return max(pool_sizes) > 1 and sum(pool_sizes) > cpus_of(threads[0].job)


def _waits_for_its_pool(stack: Stack) -> bool:
    """Tells whether a sample is in an OpenMP runtime, or in `sched_yield`, where OpenBLAS's own pool waits."""
    in_openmp = (stack.library or "").startswith(OPENMP_LIBRARIES)
    return in_openmp or "sched_yield" in (stack.symbol or "")


def _spin_samples(window: Window, thread: ThreadInterval) -> tuple[int, int]:
    """Returns how many of the job's samples in an interval wait for a pool, and how many it has."""
    profile, pids = window.at(Profile, thread.clock), set(thread.job.pids)
    stacks = [stack for stack in profile.stacks if stack.pid in pids] if profile else []
    return sum(stack.count for stack in stacks if _waits_for_its_pool(stack)), sum(stack.count for stack in stacks)


def _finding(window: Window, job: Job, loss: Loss) -> Finding:
    latest, source = loss.threads[-1].job, ledger_source(window)
    cpus, busy_threads = cpus_of(latest), sum(rank.busy_threads for rank in latest.ranks)
    per_rank = max(1, cpus // len(latest.ranks))
    profile = window.latest(Profile)
    return Finding(
        key="thread pools",
        subject=SUBJECT,
        owner="job",
        job=job,
        loss=loss,
        culprit="OMP_NUM_THREADS",
        what=f"to its own threads: {count(len(latest.ranks), 'rank')} with {busy_threads} busy threads on"
        f" {count(cpus, 'CPU')}, which spin in OpenMP while they wait for each other",
        evidence=(
            time_spent(window, loss, "waiting behind the job's threads", _behind_ranks_s),
            fact("busy threads", busy_threads, "", source),
            fact("of the job's CPU time spun away", 100 * loss.share, "%", profile.source if profile else source),
        ),
        remedy=f"Give each rank only its share of the CPUs: start the job with `OMP_NUM_THREADS={per_rank}`, or call"
        f" torch.set_num_threads({per_rank}).",
        verify="The job's wait for a CPU falls in `stallwatch top`.",
    )
