"""Finds ranks whose thread pools are larger than their CPUs, so that threads spin while they wait for each other."""

from stallwatch.analyzers.case import CannotTell, Finding, fact, lacks
from stallwatch.analyzers.loss import Interval, Loss, ThreadInterval, measure_job, recent_turns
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


def judge_thread_pools(window: Window, job: Job, min_wait_share: float) -> Finding | CannotTell | None:
    is_open = window.is_open("cpu-contention", job.id, SUBJECT)
    least_share = min_wait_share / (2 if is_open else 1)
    if window.snapshots or not all(_is_crowded(turns, least_share) for turns in recent_turns(window, job)):
        return None
    if window.latest(Profile) is None:
        return why if isinstance(why := lacks(window, Profile), CannotTell) else None

    def price(turns: list[ThreadInterval]) -> tuple[Interval, ThreadInterval]:
        spun, samples = _spun(window, turns[0]) if _is_crowded(turns, least_share) else (0, 0)
        wall_s = turns[0].ledger.wall_s
        return Interval(turns[0].clock, wall_s, wall_s * spun / max(1, samples)), max(turns, key=_behind_ranks_s)

    loss = measure_job(window, job, price)
    if loss is None or loss.share < MIN_SPUN_SHARE / (2 if is_open else 1):
        return None
    if not is_open and sum(_spun(window, turn)[1] for turn in loss.turns) < MIN_SAMPLES:
        return CannotTell("too few samples to judge the job's threads", "watch for longer", look_closer=True)
    return _finding(window, job, loss)


def _behind_ranks_s(turn: ThreadInterval) -> float:
    return turn.rank.own_wait_s - sum(holder.wait_s for holder in turn.rank.behind_loaders)


def _is_crowded(turns: list[ThreadInterval], least_share: float) -> bool:
    if sum(map(_behind_ranks_s, turns)) < least_share * sum(turn.ledger.wall_s for turn in turns):
        return False
    threads = [turn.rank.busy_threads for turn in turns]
    return max(threads) > 1 and sum(threads) > cpus_of(turns[0].job)


def _waits_for_its_pool(stack: Stack) -> bool:
    """OpenBLAS's own pool waits in `sched_yield`."""
    in_openmp = (stack.library or "").startswith(OPENMP_LIBRARIES)
    return in_openmp or "sched_yield" in (stack.symbol or "")


def _spun(window: Window, turn: ThreadInterval) -> tuple[int, int]:
    """Returns how many of the job's samples in an interval wait for a pool, and how many it has."""
    profile, pids = window.at(Profile, turn.clock), set(turn.job.pids)
    stacks = [stack for stack in profile.stacks if stack.pid in pids] if profile else []
    return sum(stack.count for stack in stacks if _waits_for_its_pool(stack)), sum(stack.count for stack in stacks)


def _finding(window: Window, job: Job, loss: Loss) -> Finding:
    then, source = loss.turns[-1].job, ledger_source(window)
    cpus, threads = cpus_of(then), sum(rank.busy_threads for rank in then.ranks)
    each = max(1, cpus // len(then.ranks))
    profile = window.latest(Profile)
    return Finding(
        key="thread pools",
        subject=SUBJECT,
        owner="job",
        job=job,
        loss=loss,
        culprit="OMP_NUM_THREADS",
        what=f"to its own threads: {count(len(then.ranks), 'rank')} with {threads} busy threads on"
        f" {count(cpus, 'CPU')}, which spin in OpenMP while they wait for each other",
        evidence=(
            time_spent(window, loss, "waiting behind the job's threads", _behind_ranks_s),
            fact("busy threads", threads, "", source),
            fact("of the job's CPU time spun away", 100 * loss.share, "%", profile.source if profile else source),
        ),
        remedy=f"Give each rank only its share of the CPUs: start the job with `OMP_NUM_THREADS={each}`, or call"
        f" torch.set_num_threads({each}).",
        verify="The job's wait for a CPU falls in `stallwatch top`.",
    )
