"""What the node's threads did in one interval, as BPF or `/proc` tells it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


class ThreadTime(NamedTuple):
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


@dataclass
class Activity:
    threads: dict[int, ThreadTime] = field(default_factory=dict)
    """By thread id. A thread that only slept is left out."""
    held: dict[int, dict[int, float]] = field(default_factory=dict)
    """For a thread that waited: the processes that held its CPU, with weights. PID 0 is the idle task."""
    measured: Collection[int] | None = None
    """The processes whose waits are known, if not all. Of the others, only the running time is."""

    def by_process(self) -> dict[int, dict[int, ThreadTime]]:
        processes: defaultdict[int, dict[int, ThreadTime]] = defaultdict(dict)
        for tid, thread in self.threads.items():
            processes[thread.pid][tid] = thread
        return dict(processes)


class ThreadSource(Protocol):
    source: str
    dropped: int

    def read(self) -> Activity:
        """Also brings the process table up to date."""

    def follow(self, pids: Collection[int]) -> None:
        """Names the processes whose waits the next `read` must tell."""

    def close(self) -> None: ...
