"""Defines what is known of a job that hangs or has died: its ranks' collectives, stacks and ends.

A rank is given by its global number. A negative number stands for a rank whose global number is unknown.
"""

from typing import Literal

from stallwatch.samples.environment import SourcedValue
from stallwatch.samples.matches import Match
from stallwatch.samples.records import Record, Sample

WORLD = "default"
"""The name of the group that holds all ranks."""

EndCause = Literal[
    "own",
    "device memory",
    "host memory",
    "device fault",
    "setup",
    "fabric",
    "unreachable",
    "peer lost",
    "timeout",
    "mismatch",
    "library",
    "rendezvous",
    "watchdog",
    "passed on",
]
"""`own` is any error, signal or status that is none of the others. `setup` is a failure of NCCL's start, `fabric` one
of RDMA, and `library` any other error inside NCCL. `watchdog` means that PyTorch's watchdog thread was itself stuck.
`passed on` is a supervisor's report that some process under it has failed."""


class Group(Record, frozen=True):
    """Describes a process group, or a communicator."""

    name: str
    description: str | None = None
    ranks: tuple[int, ...] = ()
    """Empty if its members are unknown."""


class Call(Record, frozen=True):
    """Describes a collective, a send or a receive that one rank has entered."""

    group: str | None = None
    number: int | None = None
    """Its place among its group's collectives, which is the same on all members. A send or a receive has none."""
    name: str | None = None
    """Such as `all-reduce`."""
    state: Literal["open", "running", "done", "over"] = "open"
    """An open call may or may not be running. One that is over has either completed or failed."""
    elements: int | None = None
    dtype: str | None = None
    """These two are given only for a call in which all members must agree on them."""
    peers: tuple[int, ...] = ()
    """The ranks that it is known to wait for, as a receive does for its sender."""
    time: float | None = None
    """The Unix time at which it was entered."""
    timeout_s: float | None = None
    line: str | None = None
    """The job's own line that called it."""
    source: str = ""

    @property
    def is_open(self) -> bool:
        return self.state in ("open", "running")


class RankProgress(Record, frozen=True):
    """Tells how far one rank has come in its collectives."""

    rank: int
    entered: dict[str, int] = {}
    """By group, the number of the last collective that it entered."""
    calls: tuple[Call, ...] = ()
    """Its open calls and the last few before them, the oldest first."""
    is_whole: bool = False
    """It covers all of the rank's groups, so a rank with no open call waits in none."""
    has_timed_out: bool = False
    is_unresponsive: bool = False
    source: str = ""


class RankStack(Record, frozen=True):
    """Holds the stack of one rank's main thread."""

    rank: int | None = None
    pid: int | None = None
    host: str | None = None
    frames: tuple[str, ...] = ()
    """The outermost first."""
    line: str | None = None
    """The innermost frame of the job's own code."""
    is_blocked: bool = False
    looks: int = 1
    """How many times its stack was taken."""
    has_moved: bool = False
    """The last look differed from the one before."""
    source: str = ""


class RankEnd(Record, frozen=True):
    """Holds one report of a rank's failure. Its error and its exit may be two reports."""

    rank: int | None = None
    local_rank: int | None = None
    pid: int | None = None
    host: str | None = None
    cause: EndCause = "own"
    error: str | None = None
    line: str | None = None
    """The job's own line that raised the error."""
    signal: str | None = None
    status: int | None = None
    order: int = 0
    """Of the reports in one source, an earlier one has a lower number."""
    time: float | None = None
    """Seconds into the year, by the clock of its log."""
    source: str = ""
    process: str | None = None
    """The name that its log gives a process which is no rank, such as `EngineCore`."""
    message: str | None = None
    """The error's lines as they were logged, where `error` has only their gist."""
    complaint: SourcedValue | None = None
    """For an end with no error, the nearest line before it that tells of one."""
    match: Match | None = None
    """The signature of its error, if there is one."""


class RankStates(Sample, frozen=True):
    """Holds what is known of the ranks of one run of a job, on any number of nodes."""

    job: str | None = None
    """Its id, such as `slurm:8812`."""
    world_size: int | None = None
    min_world_size: int | None = None
    """The job has at least this many ranks, as one of its launchers shows."""
    hosts: dict[int, str] = {}
    pids: dict[int, int] = {}
    groups: tuple[Group, ...] = ()
    progress: tuple[RankProgress, ...] = ()
    is_stuck: bool = False
    """The open calls are known to last: one has timed out, or a later look found them unchanged."""
    stuck_s: float | None = None
    is_moving: bool = False
    """A later look found that the ranks had gone on."""
    stacks: tuple[RankStack, ...] = ()
    ends: tuple[RankEnd, ...] | None = None
    """None if nothing shows how ranks end. A rank that its launcher ended has no entry."""
    stop: SourcedValue | None = None
    """What ended the job from outside, such as `its time limit`."""
    survived: tuple[Match, ...] = ()
    """The errors with a signature that need not have ended the job."""
    timed_out_at: float | None = None
    """When the first timeout was logged, as in `RankEnd.time`."""
    gpus: dict[int, str] = {}
    """By rank, the PCI address of its GPU."""
    has_started_nccl: bool = False
