"""Defines a probe, and the context that all probes share. The scheduler owns a probe's timing, deadline and errors."""

import time
from abc import ABC, abstractmethod
from typing import ClassVar, TypeVar, cast

from stallwatch.config import Config
from stallwatch.probes.host import Host
from stallwatch.probes.pacing import Rates
from stallwatch.probes.processes.targets import Target
from stallwatch.samples import AnySample, Job, Jobs
from stallwatch.samples.records import Sample

SampleT = TypeVar("SampleT", bound=Sample)
StateT = TypeVar("StateT", bound="SharedState")

AS_ROOT = "run as root, or have root run `stallwatch service install`"


class Unavailable(Exception):
    """A source cannot be read here. `enable` says how to make it readable, and `retry_s` when to try again."""

    def __init__(self, reason: str, enable: str | None = None, *, retry_s: float = 0.0) -> None:
        super().__init__(reason)
        self.reason = reason
        self.enable = enable
        self.retry_s = retry_s


class Paused(Unavailable):
    """An operator has paused the probe."""


class Absent(Unavailable):
    """The node has no such hardware."""


class SharedState:
    """Holds state that outlives a probe, or that several probes use. A context makes one of each subclass."""

    def __init__(self, context: "Context") -> None:
        self._context = context

    def close(self) -> None:
        """Releases what it holds, when the context is closed."""


class Context:
    """Gives the probes their inputs, the sampling rates, and each other's latest samples.

    Several threads use it, so a value in it or in a `SharedState` is replaced, and never changed in place.
    """

    def __init__(self, host: Host, config: Config, targets: tuple[Target, ...] = (), find_jobs: bool = True) -> None:
        self.host, self.config, self.targets, self.find_jobs = host, config, targets, find_jobs
        self.rates = Rates()
        """Only the daemon's `RateController` sets it."""
        self.helpers: frozenset[int] = frozenset()
        """The PIDs of our own child processes, which count neither as part of a job nor as its neighbours."""
        self.working_pids: tuple[int, ...] = ()
        """The processes, in a job or not, that did some work in the interval of the latest `Jobs` sample."""
        self._latest: dict[type[Sample], Sample] = {}
        self._states: dict[type[SharedState], SharedState] = {}

    def publish(self, sample: Sample) -> None:
        self._latest[type(sample)] = sample

    def latest(self, kind: type[SampleT]) -> SampleT | None:
        """Returns the last sample of this type, however old. A probe calls `Probe.latest` instead."""
        return cast("SampleT | None", self._latest.get(kind))

    def shared(self, kind: type[StateT]) -> StateT:
        """Returns the one instance of `kind`, and makes it on first use."""
        return cast("StateT", self._states.get(kind) or self._states.setdefault(kind, kind(self)))

    def shared_if_made(self, kind: type[StateT]) -> StateT | None:
        return cast("StateT | None", self._states.get(kind))

    def close(self) -> None:
        for state in list(self._states.values()):
            state.close()
        self.host.close()

    def require_loader(self, *loaders: str) -> None:
        """Raises `Unavailable` unless the host and the config allow one of these ways to trace kernel events."""
        if not self.host.live:
            raise Unavailable("a copied tree has no kernel events", "run stallwatch on the node itself")
        if not self.config.ebpf:
            raise Unavailable("eBPF is turned off in the config", "set ebpf = true")
        if self.config.loader not in ("auto", *loaders):
            raise Unavailable(f"the config forces the {self.config.loader} loader", 'set loader = "auto"')


class ChangeFilter:
    """Lets a large sample through only when it has changed.

    An unchanged one still passes every `EVERY_S`, since retention may have dropped the earlier copy from the store.
    """

    EVERY_S = 60.0

    def __init__(self, host: Host) -> None:
        self._live, self._passed_at = host.live, 0.0
        self._last: object = None

    def changed(self, state: object) -> bool:
        now = time.monotonic()
        if self._live and state == self._last and now < self._passed_at + self.EVERY_S:
            return False
        self._last, self._passed_at = state, now
        return True


class Probe(ABC):
    """Reads one source and gives one type of sample.

    It is made when it is first due, and made anew after any exception. `__init__` and `read` may raise `Unavailable`.
    """

    name: ClassVar[str]
    yields: ClassVar[type[Sample]]
    needs: ClassVar[tuple[type[Sample], ...]] = ()
    """The samples of the probes whose results it uses. Those probes run before it in each tick."""
    ticks: ClassVar[int] = 1
    """Its default interval, in ticks."""
    deadline_s: ClassVar[float] = 0.5

    loader: str = "sysfs"
    limit: Unavailable | None = None
    """Why it reads only part of what it could."""
    dropped: int = 0

    def __init__(self, context: Context) -> None:
        self.context = context

    @property
    def host(self) -> Host:
        return self.context.host

    @property
    def threads_cpu_s(self) -> float:
        """The CPU time that it has used outside `read`, on threads of its own."""
        return 0.0

    def latest(self, kind: type[SampleT]) -> SampleT | None:
        """Returns the last sample of another probe, whose type must be in `needs`."""
        assert kind in self.needs, f"{kind.__name__} is not in the needs of the {self.name} probe"
        return self.context.latest(kind)

    @property
    def jobs(self) -> tuple[Job, ...]:
        return sample.jobs if (sample := self.latest(Jobs)) else ()

    @abstractmethod
    def read(self, span_s: float | None) -> AnySample | None:
        """Returns the next sample, or None if there is none to give yet. `span_s` is the time since the last read."""

    def close(self) -> None:  # noqa: B027 - most probes hold nothing
        """Releases what it holds in the kernel."""

    def lacking(self, what: str, *copied: str) -> Unavailable:
        """Returns the exception to raise when the probe finds no `what`.

        A copied tree proves that the node has none only if it includes one of the `copied` folders.
        """
        if self.host.exists("/sys/devices") if self.host.live else any(map(self.host.exists, copied)):
            return Absent(f"no {what}")
        return Unavailable(f"no {what} in sight", f"mount /sys, or copy {copied[0]} into the tree")
