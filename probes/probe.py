"""The shape of a probe. The scheduler owns its timing, its deadline and its errors."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from stallwatch.config import Config
from stallwatch.probes.host import Host
from stallwatch.probes.processes.targets import Target
from stallwatch.samples import AnySample, CpuLoad, Job, Numa
from stallwatch.samples.records import Sample

if TYPE_CHECKING:
    from subprocess import Popen

    from stallwatch.probes.symbols.cache import SymbolCache

AS_ROOT = "run as root, or have root run `stallwatch service install`"


class Unavailable(Exception):
    """A source cannot be read here. `enable` says what would change that, and `retry_s` when to look again."""

    def __init__(self, reason: str, enable: str | None = None, *, retry_s: float = 0.0) -> None:
        super().__init__(reason)
        self.reason = reason
        self.enable = enable
        self.retry_s = retry_s


class Paused(Unavailable):
    """By an operator."""


class Absent(Unavailable):
    """The node has no such hardware."""


@dataclass
class Context:
    """What the probes share. Threads replace a field's value, and never change it in place."""

    host: Host
    config: Config
    targets: tuple[Target, ...] = ()
    find_jobs: bool = True
    jobs: tuple[Job, ...] = field(default=(), init=False)
    """The latest that the `jobs` probe saw."""
    working: tuple[int, ...] = field(default=(), init=False)
    """The processes, in a job or not, that did some work meanwhile."""
    load: CpuLoad | None = field(default=None, init=False)
    """The latest that the `cpu` probe saw."""
    numa: Numa | None = field(default=None, init=False)
    """The latest that the `numa` probe saw."""
    helpers: frozenset[int] = field(default=frozenset(), init=False)
    """Our own child processes, which are no part of a job and no neighbours of one."""
    code: "SymbolCache | None" = field(default=None, init=False)
    """From `shared_code`."""
    sees_python: bool = field(default=False, init=False)
    """The profile has Python frames."""
    gpu_users: dict[int, tuple[str, ...]] | None = field(default=None, init=False)
    """By PID, the GPUs on which the driver says that it computes. Empty if no process does.

    None unless a working NVML has listed the processes of every GPU.
    """
    gpu_paused_until: float = field(default=0.0, init=False)
    gpu_child: "Popen[bytes] | None" = field(default=None, init=False)
    """The process that holds the accelerators' library. It outlives its probe if the driver does not let it die."""
    burst: bool = False
    """Sample the kernel at the higher rate."""
    fewer_stacks: int = 1
    """By what the daemon's budget divides the rates at which stacks are taken."""
    tick_s: float = 0.0
    """The present length of a daemon's tick."""
    reserved_events: dict[tuple[tuple[int, int], int], int] = field(default_factory=dict)
    """From `perf.reserve_events`."""

    def close(self) -> None:
        if self.code:
            self.code.close()
        self.host.close()

    def require_loader(self, *loaders: str) -> None:
        """Raises unless one of these ways to see kernel events may be used."""
        if not self.host.live:
            raise Unavailable("a copied tree has no kernel events", "run stallwatch on the node itself")
        if not self.config.ebpf:
            raise Unavailable("eBPF is turned off in the config", "set ebpf = true")
        if self.config.loader not in ("auto", *loaders):
            raise Unavailable(f"the config forces the {self.config.loader} loader", 'set loader = "auto"')


class ChangeFilter:
    """For a large sample that seldom changes. It is still repeated, for a store whose start has been pruned."""

    EVERY_S = 60.0

    def __init__(self, host: Host) -> None:
        self._live, self._told_at = host.live, 0.0
        self._last: object = None

    def changed(self, state: object) -> bool:
        now = time.monotonic()
        if self._live and state == self._last and now < self._told_at + self.EVERY_S:
            return False
        self._last, self._told_at = state, now
        return True


class Probe(ABC):
    """Made when first due, and made anew after any exception. Either step may raise `Unavailable`."""

    name: ClassVar[str]
    yields: ClassVar[type[Sample]]
    ticks: ClassVar[int] = 1
    """Its default interval."""
    deadline_s: ClassVar[float] = 0.5

    loader: str = "sysfs"
    limit: Unavailable | None = None
    """Why it runs with less than its full sight."""
    dropped: int = 0

    def __init__(self, context: Context) -> None:
        self.context = context

    @property
    def host(self) -> Host:
        return self.context.host

    @abstractmethod
    def read(self, span_s: float | None) -> AnySample | None:
        """The next sample, or None while there is nothing to compare with. `span_s` is the time since the last read."""

    def close(self) -> None:  # noqa: B027 - most probes hold nothing
        """Lets go of what it holds in the kernel."""

    def lacking(self, what: str, *copied: str) -> Unavailable:
        """For finding no `what`. A tree shows that there is none only if it has one of the `copied` folders."""
        if self.host.exists("/sys/devices") if self.host.live else any(map(self.host.exists, copied)):
            return Absent(f"no {what}")
        return Unavailable(f"no {what} in sight", f"mount /sys, or copy {copied[0]} into the tree")
