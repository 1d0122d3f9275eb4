"""Follows a critical thread's waits for other threads to where they end."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from stallwatch.probes.jobs.activity import Activity, Cause, Waited
from stallwatch.probes.processes.table import Process

MAX_DEPTH = 5
# Of the interval. A smaller wait is not followed.
LEAST_SHARE = 0.002


@dataclass
class Ends:
    """Seconds by where they end."""

    loaders: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """By thread id."""
    ranks: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """By the PID of the other rank."""
    accelerator_s: float = 0.0
    handovers: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def total_s(self) -> float:
        return sum(self.loaders.values()) + sum(self.ranks.values()) + self.accelerator_s

    def add(self, other: "Ends", factor: float) -> None:
        for mine, theirs in ((self.loaders, other.loaders), (self.ranks, other.ranks)):
            for key, seconds in theirs.items():
                mine[key] += seconds * factor
        self.accelerator_s += other.accelerator_s * factor


class Chains:
    """What a thread did while another waited for it is taken to be what it did over the interval, less its idle time.

    It is idle when it waits, through however many others, for the thread that waits for it.
    """

    def __init__(
        self, activity: Activity, processes: Mapping[int, Process], ranks: list[Process], span_s: float
    ) -> None:
        self._activity, self._processes, self._ranks, self._span_s = activity, processes, set(ranks), span_s
        self.owners: dict[int, Process] = {}
        """The process of each loader that was reached."""

    def is_inside(self, cause: Cause) -> bool:
        return cause.waker_pid in self._processes and bool(cause.waker_tid)

    def below_a_rank(self, pid: int) -> Process | None:
        """Returns the process if a rank has started it, and it is no rank itself."""
        process = self._processes.get(pid)
        is_below = process and process not in self._ranks and not self._ranks.isdisjoint(process.ancestors())
        return process if is_below else None

    def busy_s(self, tid: int) -> float:
        thread, waits = self._activity.threads.get(tid), self._activity.waits.get(tid, {})
        own = (one for cause, one in waits.items() if not (self.is_inside(cause) or cause.blocked))
        return min(self._span_s, (sum(thread[2:]) if thread else 0.0) + sum(one.wait_s for one in own))

    def follow(self, rank: Process, tid: int) -> Ends:
        ends = Ends()
        for cause, waited in self._edges(tid, (tid,)):
            behind = self._behind(rank, cause, (tid,), waited.wait_s)
            if total_s := behind.total_s:
                ends.add(behind, waited.wait_s / total_s)
                for loader, seconds in behind.loaders.items() if cause.reason != "child" else ():
                    ends.handovers[loader] += waited.ended * seconds / total_s
        return ends

    def _edges(self, tid: int, path: tuple[int, ...]) -> list[tuple[Cause, Waited]]:
        waits = self._activity.waits.get(tid, {}).items()
        return [(cause, waited) for cause, waited in waits if self.is_inside(cause) and cause.waker_tid not in path]

    def _behind(self, rank: Process, cause: Cause, path: tuple[int, ...], stake_s: float) -> Ends:
        """The waker's interval, less its idle time. `stake_s` is the most of the wait that can end here."""
        ends, tid, process = Ends(), cause.waker_tid, self._processes[cause.waker_pid]
        owner = next((one for one in (process, *process.ancestors()) if one in self._ranks), None)
        if owner is None:  # a launcher, a client or a front end, which loads nothing
            return ends
        if owner is not rank:
            ends.ranks[owner.pid] = self._span_s
            return ends
        waits, self.owners[tid] = self._activity.waits.get(tid, {}), process
        ends.accelerator_s = sum(one.wait_s for other, one in waits.items() if other.reason == "accelerator")
        ends.loaders[tid] = max(0.0, self.busy_s(tid) - ends.accelerator_s)
        edges = self._edges(tid, (*path, tid)) if len(path) < MAX_DEPTH else []
        whole_s = ends.total_s + sum(waited.wait_s for _, waited in edges)
        for other, waited in edges:
            if waited.wait_s and (part_s := stake_s * waited.wait_s / whole_s) >= LEAST_SHARE * self._span_s:
                ends.add(self._behind(rank, other, (*path, tid), part_s), waited.wait_s / self._span_s)
        return ends
