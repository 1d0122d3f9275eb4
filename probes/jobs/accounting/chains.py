"""Follows a critical thread's waits for other threads to the data loaders, ranks or accelerator at their root."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from stallwatch.probes.jobs.activity import Activity, WaitCause, WaitTotal
from stallwatch.probes.processes.table import Process

MAX_DEPTH = 5
# A wait for less than this share of the tick is not followed.
MIN_SHARE = 0.002


@dataclass
class WaitRoots:
    """Splits the seconds of a wait by what it was ultimately for."""

    loaders: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """By the thread id of the data loader."""
    ranks: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """By the PID of the other rank."""
    accelerator_s: float = 0.0
    handovers: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def total_s(self) -> float:
        return sum(self.loaders.values()) + sum(self.ranks.values()) + self.accelerator_s

    def add(self, other: "WaitRoots", factor: float) -> None:
        for ours, theirs in ((self.loaders, other.loaders), (self.ranks, other.ranks)):
            for key, seconds in theirs.items():
                ours[key] += seconds * factor
        self.accelerator_s += other.accelerator_s * factor


class WaitChains:
    """Follows the chains of waits between the threads of one job, in one tick.

    What a thread did while another waited for it is taken to be what it did over the whole tick, less its idle time. It
    is idle when it waits, through however many others, for the thread that waits for it.
    """

    def __init__(
        self, activity: Activity, processes: Mapping[int, Process], ranks: list[Process], span_s: float
    ) -> None:
        self.activity, self._processes, self._ranks, self._span_s = activity, processes, set(ranks), span_s
        self.owners: dict[int, Process] = {}
        """The process of each data loader that was reached, by thread id."""
        self._busy_s: dict[int, float] = {}

    def is_inside(self, cause: WaitCause) -> bool:
        """Returns whether a thread of the same job ended the wait."""
        return cause.waker_pid in self._processes and bool(cause.waker_tid)

    def below_a_rank(self, pid: int) -> Process | None:
        """Returns the process if a rank has started it, and it is no rank itself."""
        process = self._processes.get(pid)
        return process if process and self._rank_of(process) not in (None, process) else None

    def _rank_of(self, process: Process | None) -> Process | None:
        """Returns the process if it is a rank, or else the nearest rank above it."""
        while process and process not in self._ranks:
            process = process.parent
        return process

    def busy_s(self, tid: int) -> float:
        """Returns the time in which a thread did anything but wait for another thread of the job."""
        if tid not in self._busy_s:
            busy_s = sum(thread[2:]) if (thread := self.activity.threads.get(tid)) else 0.0
            for cause, waited in self.activity.waits.get(tid, {}).items():
                if not (cause.blocked or self.is_inside(cause)):
                    busy_s += waited.wait_s
            self._busy_s[tid] = min(self._span_s, busy_s)
        return self._busy_s[tid]

    def follow(self, rank: Process, tid: int) -> WaitRoots:
        """Returns what a rank's thread ultimately waited for, when it waited for other threads of the job."""
        roots = WaitRoots()
        for cause, waited in self._edges(tid, (tid,)):
            behind = self._follow_waker(rank, cause, (tid,), waited.wait_s)
            if total_s := behind.total_s:
                roots.add(behind, waited.wait_s / total_s)
                for loader, seconds in behind.loaders.items() if cause.reason != "child" else ():
                    roots.handovers[loader] += waited.ended * seconds / total_s
        return roots

    def _edges(self, tid: int, path: tuple[int, ...]) -> list[tuple[WaitCause, WaitTotal]]:
        """Returns a thread's waits for the job's threads, without those that lead back into `path`."""
        waits = self.activity.waits.get(tid, {}).items()
        return [(cause, waited) for cause, waited in waits if self.is_inside(cause) and cause.waker_tid not in path]

    def _follow_waker(self, rank: Process, cause: WaitCause, path: tuple[int, ...], reach_s: float) -> WaitRoots:
        """Splits the waker's tick, less its idle time, by root. At most `reach_s` of the first wait can end here."""
        roots, tid, process = WaitRoots(), cause.waker_tid, self._processes[cause.waker_pid]
        if (owner := self._rank_of(process)) is None:  # a launcher, a client or a front end, which loads no data
            return roots
        if owner is not rank:
            roots.ranks[owner.pid] = self._span_s
            return roots
        waits, self.owners[tid] = self.activity.waits.get(tid, {}), process
        roots.accelerator_s = sum(one.wait_s for other, one in waits.items() if other.reason == "accelerator")
        roots.loaders[tid] = max(0.0, self.busy_s(tid) - roots.accelerator_s)
        edges = self._edges(tid, (*path, tid)) if len(path) < MAX_DEPTH else []
        whole_s = roots.total_s + sum(waited.wait_s for _, waited in edges)
        for other, waited in edges:
            if waited.wait_s and (part_s := reach_s * waited.wait_s / whole_s) >= MIN_SHARE * self._span_s:
                roots.add(self._follow_waker(rank, other, (*path, tid), part_s), waited.wait_s / self._span_s)
        return roots
