"""Defines the samples of jobs, their ranks, and what their threads did and waited for."""

from typing import Literal

from stallwatch.samples.records import Record, Sample


class Ledger(Record, frozen=True):
    """Splits a thread's wall time by what it did or waited for."""

    wall_s: float
    running_s: float = 0.0
    cpu_wait_s: float = 0.0
    quota_s: float = 0.0
    disk_s: float | None = None
    memory_s: float | None = None
    """Blocked in what the kernel counts as a memory stall. With PSI off, that is among the other waits."""
    kernel_s: float | None = None
    """The part of the running time that was spent in the kernel."""

    @property
    def other_s(self) -> float:
        """Returns the wall time that no other field accounts for."""
        blocked_s = (self.disk_s or 0.0) + (self.memory_s or 0.0)
        return max(0.0, self.wall_s - self.running_s - self.cpu_wait_s - self.quota_s - blocked_s)


class Holder(Record, frozen=True):
    """Names a process outside the job that held the CPU while a thread of the job waited for it.

    With no `pid`, it stands for several processes.
    """

    pid: int | None
    name: str
    wait_s: float
    in_kernel: bool = False
    guessed: bool = False
    """Nobody that we can see explains this wait. It may be a hidden process, or a hidden quota."""


class Connection(Record, frozen=True):
    """Describes a TCP connection. The counts cover its whole life."""

    accepted: bool
    received_bytes: int
    sent_bytes: int
    round_trip_s: float
    retransmits: int
    out_of_order: int
    to_rank: bool = False
    """It carries the job's collectives or its rendezvous."""


GIL = "the interpreter's lock"
"""The `symbol` of a stack that waits for it."""
OWN_THREADS = "its own threads"
DATA_WORKER = "pt_data_worker"
"""The name that PyTorch gives a DataLoader's worker."""
WaitKind = Literal["accelerator", "disk", "file system", "network", "rank", "thread", "sleep"]


class Wait(Record, frozen=True):
    """Explains a part of a ledger's `other_s`: what the thread waited for, and for how long."""

    kind: WaitKind
    wait_s: float
    whom: str = ""
    """A mount point, a peer's address and port, or a process."""
    count: int = 0
    """The waits that ended. Short ones are counted only now and then."""
    system: str = ""
    """`NFS`, `Lustre` or `FUSE`."""
    server: str = ""
    writing: bool = False
    connection: Connection | None = None


class Pool(Record, frozen=True):
    """Describes the threads of a server's process that did anything in one interval."""

    threads: int
    longest_runnable_s: float
    """The most that one of them ran or waited for a CPU."""


class Rank(Record, frozen=True):
    """Describes a rank, or one of its data loaders, in one interval."""

    pid: int
    name: str
    tid: int
    """The critical thread, which the ledger and the CPU fields describe."""
    ledger: Ledger | None = None
    holders: tuple[Holder, ...] = ()
    own_wait_s: float = 0.0
    """The part of the ledger's CPU wait that was spent behind the job's own threads."""
    cpu: int | None = None
    allowed_cpus: str = ""
    accelerators: tuple[str, ...] = ()
    """PCI addresses; the device file where the address is unknown."""
    faults: int | None = None
    """Minor page faults: with BPF the critical thread's, and else the whole process's."""
    grown_pages: int | None = None
    """Change of its resident memory."""
    waits: tuple[Wait, ...] = ()
    loaders: "tuple[Loader, ...]" = ()
    rank: int | None = None
    """Its global rank, from the launcher's variables or the order of launch. None for a loader."""
    launcher: int | None = None
    """The PID of its launcher, where a job holds the ranks of several. Only those of one are in lockstep."""
    behind_loaders: tuple[Holder, ...] = ()
    """The part of `own_wait_s` that was spent behind the processes that ranks have started, such as loaders."""
    busy_threads: int = 0
    """The number of busy threads in its process."""
    workers: int = 0
    """The workers of its DataLoaders that ran."""
    written_bytes: int | None = None
    """Bytes that its process wrote to files. Read only if it holds an accelerator, or while others wait for it."""
    pool: Pool | None = None
    """Set for a server. The ledger is then the sum of these threads, and `tid` the one that has worked most lately."""

    @property
    def stopped_share(self) -> float:
        """Returns the share of the interval in which it neither ran nor waited for a thread of its own process."""
        if self.ledger is None:
            return 1.0
        awaited_s = sum(one.waited_s for one in self.loaders if one.thread.pid == self.pid)
        return max(0.0, 1 - (self.ledger.running_s + awaited_s) / self.ledger.wall_s)


class Loader(Record, frozen=True):
    """Describes a data loader: a thread of the job that a critical thread waited for, directly or through others."""

    thread: Rank
    waited_s: float
    """The part of the critical thread's wait that leads here."""
    busy_s: float
    """Its time, less its waits for the job's other threads."""
    handovers: int = 0
    """How often the waits that lead here ended, other than by an exit."""
    guessed: bool = False
    """It is busy while the critical thread waits, and nothing more is known."""


class Stack(Record, frozen=True):
    """Holds one call stack of one thread, and how often it was seen."""

    pid: int
    tid: int
    name: str
    frames: tuple[str, ...]
    """Kernel frames, outermost first; none for a sample in user code. A module's read `symbol [module]`."""
    count: int
    library: str | None = None
    """The file that holds the innermost user frame."""
    symbol: str | None = None
    python: tuple[str, ...] = ()
    """Outermost first, each as `name (folder/file.py:first line)`. A remark stands in square brackets."""
    line: int = 0
    """The line on which it first appears, if it was read from a file."""
    collection: int = 0
    """Tells the garbage collector's passes apart; 0 outside them, and odd for one over every generation."""
    own_line: str | None = None
    """The innermost of the job's own functions, outside installed packages: `name (folder/file.py:running line)`."""


MaskSource = Literal["cpuset", "launcher", "job"]


class Crowd(Record, frozen=True):
    """Describes threads of one job that share an affinity mask and queue behind each other."""

    cpus: str
    threads: int
    pids: tuple[int, ...]
    running_s: float
    wait_s: float
    mask_source: MaskSource


class Quota(Record, frozen=True):
    """Describes a CPU limit on a job's cgroup or on one of its ancestors."""

    cgroup: str
    limit_file: str
    period_us: int
    cpus: float | None = None
    periods: int | None = None
    throttled_periods: int | None = None
    throttled_s: float | None = None


Origin = Literal["named", "accelerator", "framework", "busiest"]
"""How a job was found: by a user's word, by its accelerators, by a library such as PyTorch's, or by its use of CPUs."""


class Job(Record, frozen=True):
    """Describes one job in one interval: its processes, ranks, limits and resource use."""

    id: str
    name: str
    """The script, module or program of its first rank."""
    origin: Origin
    pids: tuple[int, ...] = ()
    ranks: tuple[Rank, ...] = ()
    lockstep: bool = False
    collective: bool = False
    """Its ranks were numbered by a launcher, or wait for each other. Others in lockstep may only be replicas."""
    busy_threads: int = 0
    busy_cpus: str = ""
    crowds: tuple[Crowd, ...] = ()
    worst_held_s: float = 0.0
    """The longest that any of its threads waited behind other processes."""
    quotas: tuple[Quota, ...] | None = ()
    """None if its cgroup cannot be read."""
    io_bytes: int | None = None
    """Block I/O of its processes; read only where the ledger cannot see disk waits."""
    running_s: float | None = None
    """The CPU time of all its threads."""
    resident_bytes: int | None = None
    part_of: str | None = None
    """For a named job, the id of the Slurm job or pod that it runs in."""
    namespace: str | None = None
    pod: str | None = None
    has_framework: bool = False
    """A rank has loaded a library such as PyTorch's."""
    user: str | None = None
    """The login name of the user who runs it, or the number where the node has no name for it."""
    world_size: int | None = None
    """The number of its ranks on all nodes, where its launcher has told them."""
    serves: bool = False
    """It had answered requests before this interval."""

    @property
    def gpus(self) -> int:
        return len({accelerator for rank in self.ranks for accelerator in rank.accelerators})

    @property
    def threads(self) -> list[Rank]:
        """Returns the critical threads and their data loaders."""
        return [one for rank in self.ranks for one in (rank, *(loader.thread for loader in rank.loaders))]


class Jobs(Sample, frozen=True):
    """Holds all watched jobs in one interval."""

    jobs: tuple[Job, ...] = ()
    waiting: tuple[Stack, ...] | None = None
    """Where their threads were blocked, counted in microseconds. None if waits cannot be traced."""
    page_bytes: int = 4096
