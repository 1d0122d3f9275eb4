"""Defines the sample of how the ranks of jobs have ended."""

from stallwatch.samples.records import Record, Sample


class StopRequest(Record, frozen=True):
    """Describes the first signal that asked a process to end, such as SIGTERM. Faults and its own do not count."""

    at: float
    signal: int
    sender: int
    sender_name: str
    from_job: bool


class WorkerDeath(Record, frozen=True):
    """Describes how a signal killed a DataLoader worker."""

    pid: int
    at: float
    signal: int
    out_of_memory: bool = False


class RankExit(Record, frozen=True):
    """Tells whether and how one rank has ended. Times are on the frame's monotonic clock."""

    pid: int
    rank: int | None = None
    seen: float = 0.0
    """When it was first taken for a rank."""
    left: float | None = None
    """When the last thread of its process groups ended, or else it crashed or ended. Its peers notice only later."""
    crashed: float | None = None
    """When it took a fatal signal that dumps core. It ends only once that is written."""
    dumps_core: bool = False
    """It has been seen to write its core dump."""
    ended: float | None = None
    status: int = 0
    signal: int = 0
    out_of_memory: bool = False
    """The kernel's OOM killer chose it."""
    asked: StopRequest | None = None
    worker: WorkerDeath | None = None
    collectives: int | None = None
    """The number of its last collective in its only process group."""
    has_stepped: bool = False
    """It has made steps, or served requests."""
    accelerators: tuple[str, ...] = ()

    @property
    def has_failed(self) -> bool:
        return bool(self.status or self.signal)


class JobExits(Record, frozen=True):
    """Holds all ranks of a job in which one has failed lately."""

    id: str
    ranks: tuple[RankExit, ...]
    launcher_asked: StopRequest | None = None


class Exits(Sample, frozen=True):
    """Holds the jobs in which a rank has ended by a signal or an error in the last half minute."""

    jobs: tuple[JobExits, ...] = ()
    unix_offset_s: float = 0.0
    """What to add to a time of the monotonic clock to get Unix time."""
