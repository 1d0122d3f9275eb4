"""Defines the sample of jobs that make no steps now: where each rank's threads are, and what they wait for."""

from typing import Literal

from stallwatch.samples.records import Record, Sample
from stallwatch.samples.requests import SilentWorker

Doing = Literal[
    "running",
    "lock",
    "event",
    "queue",
    "join",
    "gil",
    "loader",
    "sleep",
    "file",
    "flush",
    "file lock",
    "pipe",
    "socket",
    "child",
    "driver",
    "native",
    "input",
    "debugger",
    "stopped",
    "dead",
    "unknown",
]
"""What a thread does or waits for. `input` is an idle wait for a terminal or a client, and `native` one in C code."""


class ThreadState(Record, frozen=True):
    """Describes one thread at one moment. Its counts cover the time since its rank's previous snapshot."""

    pid: int
    tid: int
    name: str
    doing: Doing
    target: str = ""
    """The file, device or address that it waits for."""
    mount: str = ""
    """The remote mount that the file is on."""
    holder: int | None = None
    """The thread that holds the GIL, or the process that holds the file's lock."""
    kernel: str = ""
    """The kernel function in which it is blocked, if signals cannot wake it."""
    frames: tuple[str, ...] = ()
    """Python's, outermost first, each as `name (folder/file.py:running line)`."""
    own: int | None = None
    """The position of the innermost of the job's own frames."""
    asleep_s: float | None = None
    ends_in_s: float | None = None
    """The time left of a sleep."""
    lasts_s: float | None = None
    """The whole length of a sleep whose end is unknown."""
    running_s: float = 0.0
    wakeups: int = 0
    io_bytes: int = 0

    @property
    def own_line(self) -> str | None:
        return None if self.own is None else self.frames[self.own]


class GroupCalls(Record, frozen=True):
    """Describes the last collective that a rank has called in one process group."""

    kind: str
    number: int | None = None
    """Its sequence number, as the group's other ranks count too."""
    group: str | None = None
    """The same on all of the group's ranks. None where they cannot be matched."""
    is_new: bool = False
    """The rank has called many collectives in this group, and none of this kind before."""


class RankSnapshot(Record, frozen=True):
    """Holds the threads of one rank, and the main threads of the processes that it has started."""

    pid: int
    rank: int | None = None
    threads: tuple[ThreadState, ...] = ()
    """The first is the one that makes its steps. Threads that run no Python are left out, unless they are stuck."""
    native_threads: int = 0
    in_gloo: bool = False
    """A thread of gloo waits for other ranks."""
    is_exiting: bool = False
    """Its main thread made the steps, and has left the program. Python waits for other threads or processes."""
    calls: tuple[GroupCalls, ...] | None = None
    """The latest first. None if its collectives are not counted."""
    has_accelerator: bool = False
    native_s: float = 0.0
    """The CPU time of its other threads, since its previous snapshot. So are the following."""
    helpers_s: float = 0.0
    """That of its child processes that have ended, or run no Python."""
    io_bytes: int = 0
    grown_bytes: int = 0
    made_tensors: bool = False
    """This is probed only while it mostly sleeps."""


class Unanswered(Record, frozen=True):
    """Describes the requests of a server that is silent."""

    waiting: int = 0
    """Those in flight or given up in this pause, less as many as the server always has open."""
    arrivals: int = 0
    answered: int = 0
    """These two count from when it was first watched."""
    slowest_s: float = 0.0
    """The longest that an answered request has taken lately."""
    engine_is_flat: bool = False
    """Its own metrics show running requests, and no step."""


class JobPause(Record, frozen=True):
    """Describes a job that has made no step and no collective lately, or a server whose requests do not get on."""

    id: str
    stopped_s: float
    """The time since its last step or collective, or else since it is watched."""
    step_s: float | None = None
    """Its usual step. None if it has made none."""
    ranks: tuple[RankSnapshot, ...] = ()
    """Empty in a tick with no new snapshot."""
    span_s: float | None = None
    """The time since the previous snapshot of this pause."""
    spans_nodes: bool | None = None
    reason: str | None = None
    """Why its threads cannot be read."""
    requests: Unanswered | None = None
    """Set for a server. Each of its processes is then among `ranks`."""
    workers: int = 0
    silent_workers: tuple[SilentWorker, ...] = ()
    """With these, the server's other workers go on, and only these are among `ranks`."""


class Pauses(Sample, frozen=True):
    """Holds the jobs that pause. One that is not listed makes progress, or uses no framework."""

    jobs: tuple[JobPause, ...] = ()
