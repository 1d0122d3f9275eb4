"""Finds a job's ranks, and the thread that drives each."""

from collections.abc import Callable, Container, Mapping

from stallwatch.probes.jobs.activity import Activity, Cause, ThreadTime
from stallwatch.probes.jobs.processes import PF_FORKNOEXEC, Process

# A process or thread only waits for the others if it works for less than this share of the time,
IDLE_SHARE = 0.05
# and for less than this share of what the busiest of them does.
MINOR_SHARE = 0.1
MAX_RANKS = 64
# A loop takes steps of its own for this share of the time, and it or its loaders wait for the other for that.
STEP_SHARE, FED_SHARE = 0.01, 0.05


def _only_waits(work_s: float, others_work_s: float, span_s: float) -> bool:
    return work_s < IDLE_SHARE * span_s and work_s < MINOR_SHARE * others_work_s


def drives_others(activity: Activity, process: Process, job: Mapping[int, Process], span_s: float) -> bool:
    """Whether its main thread is a loop, however little it runs: loaders feed it, or wait for it."""

    def wait_s(tid: int, holds: Callable[[Cause], object]) -> float:
        return sum(one.wait_s for cause, one in activity.waits.get(tid, {}).items() if one.ended and holds(cause))

    def is_below(pid: int) -> bool:
        return pid in job and (job[pid] is process or process in job[pid].ancestors())

    pid, main = process.pid, activity.threads.get(process.pid)
    if main is None:
        return False
    own_s = main.work_s + wait_s(pid, lambda cause: cause.reason in ("sleep", "accelerator"))
    if own_s < STEP_SHARE * span_s:
        return False
    if (
        wait_s(pid, lambda cause: cause.reason in ("thread", "network") and is_below(cause.waker_pid))
        >= FED_SHARE * span_s
    ):
        return True

    def waits_for_it(tid: int, owner: int) -> bool:
        # Another process hears from it through a queue's own thread.
        waited_s = wait_s(tid, lambda cause: cause.waker_pid == pid and (cause.waker_tid == pid or owner != pid))
        return waited_s >= FED_SHARE * span_s

    working = (
        (tid, one.pid) for tid, one in activity.threads.items() if one.work_s > main.work_s and is_below(one.pid)
    )
    return any(waits_for_it(tid, owner) for tid, owner in working)


def find_ranks(
    processes: Mapping[int, Process],
    holders: Container[Process],
    work_s: Mapping[int, float],
    span_s: float,
    loops: Container[Process] = (),
) -> list[Process]:
    """`holders` have an accelerator open; `work_s` is each process's time on a CPU or a disk; `loops` have loaders."""
    alive = {pid: process for pid, process in processes.items() if process.alive}
    # A forked loader inherits its rank's descriptors.
    candidates = {
        pid: process
        for pid, process in alive.items()
        if process in holders and not (process.stat.flags & PF_FORKNOEXEC and process.parent in holders)
    } or alive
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
        if process not in loops and _only_waits(work_s.get(process.pid, 0.0), below_s[process.pid], span_s):
            todo += children[process.pid]
        else:
            ranks.append(process)
    most_s = max((work_s.get(rank.pid, 0.0) for rank in ranks), default=0.0)
    ranks = [
        rank
        for rank in ranks
        if rank in holders or rank in loops or not _only_waits(work_s.get(rank.pid, 0.0), most_s, span_s)
    ]
    ranks.sort(key=lambda rank: -work_s.get(rank.pid, 0.0))
    return sorted(ranks[:MAX_RANKS], key=lambda rank: rank.pid)


def critical_thread(pid: int, threads: Mapping[int, ThreadTime], span_s: float, *, on_accelerator: bool) -> int:
    """The main thread, unless it only waits for another.

    Beside an accelerator, the main thread may rightly do little while helpers spin, so it must not have run at all.
    """
    busiest = max(threads, key=lambda tid: threads[tid].work_s, default=pid)
    if pid not in threads:
        return busiest
    return busiest if not on_accelerator and _only_waits(threads[pid].work_s, threads[busiest].work_s, span_s) else pid
