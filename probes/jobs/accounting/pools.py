"""Describes a server's processes as pools of threads, since any of their threads may do a request's work."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from stallwatch.probes.jobs.accounting.blame import Blame
from stallwatch.probes.jobs.activity import Activity, ThreadTime, WaitCause, WaitTotal
from stallwatch.probes.jobs.discovery.ranks import MAX_RANKS, MINOR_SHARE
from stallwatch.probes.processes.table import Process
from stallwatch.samples import Pool

# Each tick with work keeps this much of the work before it, so that ranks and threads stay the same while idle.
MEMORY = 0.8
# A server that wants less than this share of a core only keeps its timers and answers health checks.
RESTING_SHARE = 0.005


@dataclass
class RecentWork:
    """Remembers which of a server's processes and threads have worked lately."""

    _by_thread: dict[tuple[int, int], float] = field(default_factory=dict)
    """By PID and thread id."""

    def add(self, threads: Mapping[int, ThreadTime], span_s: float) -> None:
        active_s = {(one.pid, tid): sum(one[2:]) for tid, one in threads.items()}
        if sum(active_s.values()) >= RESTING_SHARE * span_s or not self._by_thread:
            work = Counter({key: MEMORY * seconds for key, seconds in self._by_thread.items()})
            work.update(active_s)
            self._by_thread = dict(work.most_common(4 * MAX_RANKS))

    def ranks(self, processes: Mapping[int, Process], holders: Collection[Process]) -> list[Process]:
        """Returns the processes that hold an accelerator, or that do a fair part of the work."""
        work_s: Counter[int] = Counter()
        for (pid, _), seconds in self._by_thread.items():
            work_s.update({pid: seconds})
        alive = sorted((one for one in processes.values() if one.alive), key=lambda one: (-work_s[one.pid], one.pid))
        least_s = MINOR_SHARE * work_s[alive[0].pid] if alive else 0.0
        ranks = [one for one in alive if one in holders or work_s[one.pid] > least_s] or alive[:1]
        return sorted(ranks[:MAX_RANKS], key=lambda one: one.pid)

    def busiest(self, pid: int) -> int:
        """Returns the thread of a process that has worked most."""
        return next((tid for owner, tid in self._by_thread if owner == pid), pid)


@dataclass
class Pools:
    """Holds the activity of a server's ranks, with all threads of each folded into one of them."""

    activity: Activity
    blames: dict[int, Blame] = field(default_factory=dict)
    by_pid: dict[int, Pool] = field(default_factory=dict)


def fold(
    activity: Activity,
    blames: Mapping[int, Blame],
    threads: Mapping[int, Mapping[int, ThreadTime]],
    into: Mapping[int, int],
    span_s: float,
) -> Pools:
    """Sums the threads of each process in `into` under the thread id that it gives, scaled down to fit the tick."""
    pools = Pools(replace(activity, threads={}, waits={}))
    for pid, target in into.items():
        own = threads.get(pid, {})
        times = [sum(one[state] or 0.0 for one in own.values()) for state in range(2, len(ThreadTime._fields))]
        waits = _storage_waits(activity, {target, *own})
        active_s = sum(times) + sum(one.wait_s for cause, one in waits.items() if not cause.blocked)
        scale = span_s / max(span_s, active_s)
        cpu = own[target].cpu if target in own else next((one.cpu for one in own.values()), None)
        pools.activity.threads[target] = ThreadTime(pid, cpu, *(scale * seconds for seconds in times))
        for cause, waited in waits.items():
            pools.activity.add_wait(target, cause, scale * waited.wait_s, waited.ended)
        # The rest of the tick is told as the one thread spent it: most threads of a pool only wait for work.
        rest = {cause: one for cause, one in activity.waits.get(target, {}).items() if cause not in waits}
        room_s = span_s - scale * active_s
        fitting = room_s / max(room_s, sum(one.wait_s for cause, one in rest.items() if not cause.blocked), 1e-9)
        for cause, waited in rest.items():
            pools.activity.add_wait(target, cause, fitting * waited.wait_s, waited.ended)
        pools.blames[target] = _sum_blames([blames[tid] for tid in own if tid in blames], scale)
        longest_s = max((one.runnable_s for one in own.values()), default=0.0)
        pools.by_pid[pid] = Pool(threads=len(own), longest_runnable_s=round(longest_s, 6))
    return pools


def _storage_waits(activity: Activity, tids: Collection[int]) -> dict[WaitCause, WaitTotal]:
    """Sums these threads' waits for remote file systems."""
    total: dict[WaitCause, WaitTotal] = {}
    for tid in tids:
        for cause, waited in activity.waits.get(tid, {}).items():
            if cause.reason == "file system":
                total[cause] = waited.plus(total.get(cause, WaitTotal(0.0)))
    return total


def _sum_blames(blames: list[Blame], scale: float) -> Blame:
    total = Blame(own_s=scale * sum(one.own_s for one in blames))
    for blame in blames:
        for pid, wait_s in blame.others_s.items():
            total.others_s[pid] += scale * wait_s
    return total
