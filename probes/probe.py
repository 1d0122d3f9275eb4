"""The shape of a probe. The scheduler owns its timing, its deadline and its errors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from stallwatch.config import Config
from stallwatch.probes.host import Host
from stallwatch.probes.jobs.targets import Target
from stallwatch.samples import AnySample, Job, Sample


class Unavailable(Exception):
    """A source cannot be read here. `enable` says what would change that."""

    def __init__(self, reason: str, enable: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.enable = enable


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
    burst: bool = False
    """Sample the kernel at the higher rate."""
    reserved_events: dict[tuple[tuple[int, int], int], int] = field(default_factory=dict)
    """From `perf.reserve_events`."""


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
