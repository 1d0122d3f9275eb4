"""Defines `Frame`, the batch of one tick's samples, and `Missing`, which stands for a sample that is unavailable."""

from stallwatch.samples.cpus import Clocks, CpuLoad, IdleStates, Interrupts, Pressure
from stallwatch.samples.devices import Gpus, KernelLog, Pci
from stallwatch.samples.environment import Views
from stallwatch.samples.exits import Exits
from stallwatch.samples.fabric import Nics, Rdma
from stallwatch.samples.jobs import Jobs
from stallwatch.samples.matches import Matches
from stallwatch.samples.memory import Memory, Numa, Placement
from stallwatch.samples.pauses import Pauses
from stallwatch.samples.profiles import Invalidations, Iommu, Profile, Spied
from stallwatch.samples.queues import Queues
from stallwatch.samples.ranks import RankStates
from stallwatch.samples.records import Record, Sample
from stallwatch.samples.requests import Requests, ServerMetrics, Starts
from stallwatch.samples.settings import Settings
from stallwatch.samples.steps import Steps
from stallwatch.samples.storage import Disks, Drives, IoLimits, Mounts, Raid, Volumes
from stallwatch.samples.traces import Traces


class Missing(Sample, frozen=True):
    """Says that samples of type `kind` are unavailable, and that the earlier ones no longer hold."""

    kind: str
    reason: str
    enable: str | None = None
    absent: bool = False
    """The node is known to have no such hardware."""
    passing: bool = False
    """The probe hangs or has failed, and may be back at any time."""
    planned: bool = False
    """An operator has paused it."""


AnySample = (
    Missing
    | Jobs
    | CpuLoad
    | Pressure
    | Clocks
    | IdleStates
    | Profile
    | Iommu
    | Numa
    | Placement
    | Disks
    | Raid
    | Rdma
    | Nics
    | Interrupts
    | Invalidations
    | Memory
    | IoLimits
    | Drives
    | Volumes
    | Settings
    | Spied
    | Mounts
    | Gpus
    | Pci
    | KernelLog
    | Views
    | Steps
    | Queues
    | Pauses
    | Exits
    | RankStates
    | Matches
    | Traces
    | Requests
    | ServerMetrics
    | Starts
)


class Frame(Record, frozen=True):
    """Holds the batch of samples of one tick, or of one snapshot."""

    time: float
    """Unix time. It only labels verdicts; every duration comes from `clock`."""
    clock: float
    samples: tuple[AnySample, ...]
    boot_id: str | None = None
    tick_s: float | None = None
    """The time since the last frame, where the daemon made that longer than its interval."""
