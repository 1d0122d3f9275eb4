"""Finds a job's ranks, and the thread that drives each."""

from collections.abc import Callable, Collection, Container, Mapping

from stallwatch.probes.jobs.activity import Activity, ThreadTime, WaitCause
from stallwatch.probes.jobs.discovery.schedulers import SLURMSTEPD
from stallwatch.probes.processes.table import PF_FORKNOEXEC, Process, with_descendants
from stallwatch.samples import DATA_WORKER

Holders = Mapping[Process, frozenset[str]]
"""The accelerators that each process has open."""

# A process or thread only waits for the others if it works for less than this share of the time,
IDLE_SHARE = 0.05
# and for less than this share of what the busiest of them does.
MINOR_SHARE = 0.1
MAX_RANKS = 64
# A training loop works by itself for at least STEP_SHARE of the time. It waits for its data loaders, or they wait for
# it, for at least FED_SHARE.
STEP_SHARE, FED_SHARE = 0.01, 0.05


def _only_waits(work_s: float, others_work_s: float, span_s: float) -> bool:
    return work_s < IDLE_SHARE * span_s and work_s < MINOR_SHARE * others_work_s


def drives_others(
    activity: Activity,
    threads: Mapping[int, Mapping[int, ThreadTime]],
    process: Process,
    job: Mapping[int, Process],
    span_s: float,
) -> bool:
    """Returns whether a main thread is a training loop, however little it runs: data loaders feed it or wait for it.

    `threads` has those of `activity` by PID.
    """

    def wait_s(tid: int, holds: Callable[[WaitCause], object]) -> float:
        return sum(one.wait_s for cause, one in activity.waits.get(tid, {}).items() if one.ended and holds(cause))

    def is_below(pid: int) -> bool:
        return pid in job and (job[pid] is process or process in job[pid].ancestors())

    pid, main = process.pid, activity.threads.get(process.pid)
    if main is None:
        return False
    own_s = main.work_s + wait_s(pid, lambda cause: cause.reason in ("sleep", "accelerator"))
    if own_s < STEP_SHARE * span_s:
        return False
    via_loaders_s = wait_s(pid, lambda cause: cause.reason in ("thread", "network") and is_below(cause.waker_pid))
    if via_loaders_s >= FED_SHARE * span_s:
        return True

    def waits_for_it(tid: int, owner: int) -> bool:
        # Another process is woken by a queue's feeder thread, and not by the main thread.
        waited_s = wait_s(tid, lambda cause: cause.waker_pid == pid and (cause.waker_tid == pid or owner != pid))
        return waited_s >= FED_SHARE * span_s

    least_s, below = main.work_s, with_descendants([process]).keys() & job.keys() & threads.keys()
    working = ((tid, owner) for owner in below for tid, one in threads[owner].items() if one.work_s > least_s)
    return any(waits_for_it(tid, owner) for tid, owner in working)


def find_ranks(
    processes: Mapping[int, Process],
    holders: Holders,
    work_s: Mapping[int, float],
    span_s: float,
    loops: Container[Process] = (),
    launched: Collection[Process] = (),
) -> list[Process]:
    """Returns a job's ranks: those that were `launched` as such, and else the processes that behave like ranks.

    `work_s` is each process's time on a CPU or a disk, and `loops` are the processes that data loaders feed.
    """
    if 0 < len(launched) <= MAX_RANKS and all(one in launched for one in holders if one.pid in processes):
        return sorted(launched, key=lambda rank: rank.pid)
    work_s, alive = dict(work_s), {}
    for pid, process in processes.items():
        if process.name == DATA_WORKER and process.parent and process.parent.pid in processes:
            work_s[process.parent.pid] = work_s.get(process.parent.pid, 0.0) + work_s.get(pid, 0.0)
        elif process.alive and process.name != SLURMSTEPD:
            alive[pid] = process
    candidates = {pid: process for pid, process in alive.items() if holds_by_itself(process, holders)}
    if launched:
        above = {ancestor for rank in launched for ancestor in (rank, *rank.ancestors())}
        candidates = {
            pid: process
            for pid, process in candidates.items()
            if process not in above and not any(ancestor in launched for ancestor in process.ancestors())
        }
    ranks = _by_behaviour(candidates if candidates or launched else alive, holders, work_s, span_s, loops)
    ranks.sort(key=lambda rank: -work_s.get(rank.pid, 0.0))
    return sorted([*launched, *ranks][:MAX_RANKS], key=lambda rank: rank.pid)


def holds_by_itself(process: Process, holders: Holders) -> bool:
    """Returns whether a process has an accelerator of its own. A forked data loader only inherits its rank's."""
    if process not in holders or process.name == DATA_WORKER:
        return False
    return not (process.stat.flags & PF_FORKNOEXEC and process.parent in holders)


def _by_behaviour(
    candidates: Mapping[int, Process],
    holders: Holders,
    work_s: Mapping[int, float],
    span_s: float,
    loops: Container[Process],
) -> list[Process]:
    """Finds ranks by going down the process tree, past the processes that only wait for their children."""
    children: dict[int | None, list[Process]] = {}
    for process in candidates.values():
        above = next((ancestor.pid for ancestor in process.ancestors() if ancestor.pid in candidates), None)
        children.setdefault(above, []).append(process)

    order = list(children.get(None, ()))
    for process in order:
        order += children.get(process.pid, ())
    below_s: dict[int, float] = {}
    for process in reversed(order):
        below = (max(work_s.get(child.pid, 0.0), below_s[child.pid]) for child in children.get(process.pid, ()))
        below_s[process.pid] = max(below, default=0.0)

    ranks, todo = [], list(children.get(None, ()))
    while todo:
        process = todo.pop()
        own, theirs = holders.get(process, frozenset()), children.get(process.pid, [])
        # A child with an accelerator of its own is a rank beside its parent, and not its data loader.
        peers = [child for child in theirs if holders.get(child, own) - own]
        has_its_own = peers and own.difference(*(holders[child] for child in theirs))
        waits = process not in loops and _only_waits(work_s.get(process.pid, 0.0), below_s[process.pid], span_s)
        if waits and not has_its_own:
            todo += theirs
        else:
            ranks.append(process)
            todo += peers
    most_s = max((work_s.get(rank.pid, 0.0) for rank in ranks), default=0.0)
    return [
        rank
        for rank in ranks
        if rank in holders or rank in loops or not _only_waits(work_s.get(rank.pid, 0.0), most_s, span_s)
    ]


def critical_thread(pid: int, threads: Mapping[int, ThreadTime], span_s: float, *, on_accelerator: bool) -> int:
    """Returns the thread that sets a rank's speed: the main thread, unless that only waits for another.

    With an accelerator, the main thread may rightly do little while helpers spin, so it is passed over only if it has
    not run at all.
    """
    if on_accelerator and pid in threads:
        return pid
    busiest = max(threads, key=lambda tid: threads[tid].work_s, default=pid)
    if pid not in threads:
        return busiest
    return busiest if _only_waits(threads[pid].work_s, threads[busiest].work_s, span_s) else pid
