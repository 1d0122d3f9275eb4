"""Attributes a job's waits for a CPU to its own threads and to other processes."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from stallwatch.probes.jobs.activity import Activity, ThreadTime

HIDDEN = -1
"""Stands for the processes that we cannot see."""


@dataclass
class Blame:
    """Splits one thread's wait for a CPU into seconds behind its own job, and seconds behind each other PID."""

    own_s: float = 0.0
    others_s: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    own_weights: dict[int, float] = field(default_factory=dict)
    """How `own_s` divides among the job's processes."""


def _running_by_cpu(activity: Activity) -> dict[int | None, dict[int, int]]:
    """Returns the microseconds that each process ran on each CPU, going by where its threads last ran."""
    by_cpu: defaultdict[int | None, dict[int, int]] = defaultdict(dict)
    for thread in activity.threads.values():
        running, pid = by_cpu[thread.cpu], thread.pid
        running[pid] = running.get(pid, 0) + round(thread.running_s * 1e6)
    return dict(by_cpu)


def _estimate(thread: ThreadTime, *candidates: Mapping[int, int]) -> Counter[int]:
    """Estimates who held a thread's CPU when BPF does not tell: the others that ran there, weighted by run time.

    It uses the first of the `candidates` whose run time explains at least half of the wait.
    """
    wait_us, weights = round(thread.cpu_wait_s * 1e6), Counter[int]()
    for running in candidates:
        weights = Counter(running) - Counter({thread.pid: round(thread.running_s * 1e6)})
        if weights.total() >= wait_us / 2:
            return weights
    weights[HIDDEN] = wait_us - weights.total()
    return weights


def share_waits(
    activity: Activity, masks: Mapping[int, frozenset[int]], job: Container[int], ignored: Container[int], span_s: float
) -> dict[int, Blame]:
    """Returns the blame for each waiting thread in `masks`. Time behind an `ignored` process is nobody's fault."""
    blames: dict[int, Blame] = {}
    groups: defaultdict[frozenset[int], list[int]] = defaultdict(list)
    for tid, mask in masks.items():
        groups[mask].append(tid)
    by_cpu = _running_by_cpu(activity) if groups else {}
    for mask, tids in groups.items():
        running: dict[int, int] = {}
        for cpu in mask & by_cpu.keys():
            for pid, us in by_cpu[cpu].items():
                running[pid] = running.get(pid, 0) + us
        for tid in tids:
            thread, blame = activity.threads[tid], blames.setdefault(tid, Blame())
            weights: Mapping[int, float] = activity.held.get(tid) or _estimate(
                thread, by_cpu.get(thread.cpu, {}), running
            )
            total = sum(weights.values()) or 1.0
            for pid, weight in weights.items():
                if pid in job:
                    blame.own_s += thread.cpu_wait_s * weight / total
                    blame.own_weights[pid] = weight
                elif pid not in ignored:
                    blame.others_s[pid] += thread.cpu_wait_s * weight / total
        if len(mask) > 1:
            others = {pid: us / 1e6 for pid, us in running.items() if pid not in job and pid not in ignored}
            idle_s = max(0.0, len(mask) * span_s - sum(running.values()) / 1e6)
            _blame_occupiers([blames[tid] for tid in tids], others, idle_s)
    return blames


def _blame_occupiers(blames: list[Blame], others_running_s: Mapping[int, float], idle_s: float) -> None:
    """Moves blame from the job itself to the processes that occupy some of its CPUs.

    A process that has one of the job's CPUs to itself makes the job queue on the rest, never behind that process. It is
    not blamed as far as other CPUs of the mask were idle.
    """
    taken_s, own_s = sum(others_running_s.values()), sum(blame.own_s for blame in blames)
    unexplained_s = min(own_s, taken_s - idle_s - sum(sum(blame.others_s.values()) for blame in blames))
    if unexplained_s <= 0:
        return
    for blame in blames:
        moved_s = blame.own_s * unexplained_s / own_s
        blame.own_s -= moved_s
        for pid, running_s in others_running_s.items():
            blame.others_s[pid] += moved_s * running_s / taken_s
