"""Finds a job's ranks, and the thread that drives each."""

from collections.abc import Container, Mapping

from stallwatch.probes.jobs.activity import ThreadTime
from stallwatch.probes.jobs.processes import PF_FORKNOEXEC, Process

# A process or thread only waits for the others if it works for less than this share of the time,
IDLE_SHARE = 0.05
# and for less than this share of what the busiest of them does.
MINOR_SHARE = 0.1
MAX_RANKS = 64


def _only_waits(work_s: float, others_work_s: float, span_s: float) -> bool:
    return work_s < IDLE_SHARE * span_s and work_s < MINOR_SHARE * others_work_s


def find_ranks(
    processes: Mapping[int, Process], holders: Container[Process], work_s: Mapping[int, float], span_s: float
) -> list[Process]:
    """`holders` have an accelerator open; `work_s` is each process's time on a CPU or a disk."""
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
        if _only_waits(work_s.get(process.pid, 0.0), below_s[process.pid], span_s):
            todo += children[process.pid]
        else:
            ranks.append(process)
    most_s = max((work_s.get(rank.pid, 0.0) for rank in ranks), default=0.0)
    ranks = [rank for rank in ranks if rank in holders or not _only_waits(work_s.get(rank.pid, 0.0), most_s, span_s)]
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
