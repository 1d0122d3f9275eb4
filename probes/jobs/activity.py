"""Defines what the node's threads did in one tick, and the interface of the two backends that measure it."""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from stallwatch.probes.jobs.reasons import Reason
from stallwatch.probes.processes.table import Process
from stallwatch.samples import Connection, Stack


class ThreadTime(NamedTuple):
    """Holds the seconds that one thread spent in each state in one tick, and the CPU that it last ran on."""

    pid: int
    cpu: int | None
    running_s: float = 0.0
    cpu_wait_s: float = 0.0
    quota_s: float = 0.0
    disk_s: float = 0.0
    memory_s: float = 0.0

    @property
    def work_s(self) -> float:
        return self.running_s + self.disk_s + self.memory_s

    @property
    def runnable_s(self) -> float:
        return self.running_s + self.cpu_wait_s + self.quota_s


class WaitCause(NamedTuple):
    """Tells what a thread waited for, and which thread woke it."""

    reason: Reason
    waker_pid: int = 0
    waker_tid: int = 0
    system: str = ""
    device: int = 0
    writing: bool = False
    blocked: bool = False
    """Whether `ThreadTime` already counts it as a wait for a disk or for memory."""
    on_lock: bool = False
    """Whether it was a futex wait. This is set only without BPF, where the waker is a guess."""


class WaitTotal(NamedTuple):
    """Sums the time of some waits, and counts those that ended."""

    wait_s: float
    ended: int = 0

    def plus(self, other: "WaitTotal") -> "WaitTotal":
        return WaitTotal(self.wait_s + other.wait_s, self.ended + other.ended)


class PeerWait(NamedTuple):
    """Holds a thread's waits for one TCP connection, which is the one that it read from as soon as it woke."""

    peer: str
    waited: WaitTotal
    connection: Connection


@dataclass
class Activity:
    """Holds what the node's threads did in one tick."""

    threads: dict[int, ThreadTime] = field(default_factory=dict)
    """By thread id. A thread that only slept is left out."""
    held: dict[int, dict[int, float]] = field(default_factory=dict)
    """For a thread that waited: the processes that held its CPU, with weights. PID 0 is the idle task."""
    measured: Collection[int] | None = None
    """The processes whose waits are known, if not all. Of the others, only the running time is."""
    waits: dict[int, dict[WaitCause, WaitTotal]] = field(default_factory=dict)
    """By thread id, for the threads of jobs."""
    links: dict[int, list[PeerWait]] = field(default_factory=dict)

    @property
    def traced(self) -> bool:
        """Whether it was measured by BPF, which sees every thread."""
        return self.measured is None

    def add_wait(self, tid: int, cause: WaitCause, wait_s: float, ended: int = 0) -> None:
        if (waits := self.waits.get(tid)) is None:
            waits = self.waits[tid] = {}
        elif before := waits.get(cause):
            wait_s, ended = wait_s + before.wait_s, ended + before.ended
        waits[cause] = WaitTotal(wait_s, ended)

    def by_process(self) -> dict[int, dict[int, ThreadTime]]:
        processes: defaultdict[int, dict[int, ThreadTime]] = defaultdict(dict)
        for tid, thread in self.threads.items():
            processes[thread.pid][tid] = thread
        return dict(processes)


class ThreadSource(Protocol):
    """Measures the node's threads. `BpfThreads` and `ProcThreads` implement it."""

    source: str
    dropped: int

    def read(self) -> Activity:
        """Returns the activity since the last read, and brings the process table up to date."""

    def explain(self, activity: Activity, jobs: Sequence[Mapping[int, Process]], span_s: float) -> None:
        """Adds what the threads of these jobs waited for, and follows their processes until the next `read`."""

    def off_cpu_stacks(self, described: Container[int]) -> tuple[Stack, ...] | None:
        """Returns the off-CPU stacks of the jobs, if they are known. Only the `described` threads are told apart."""

    def close(self) -> None: ...
