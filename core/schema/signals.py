"""Defines the key figures behind an answer, as `top` shows them and `check --json` carries them.

These are public JSON, unlike the samples that they are made from: fields are only ever added.
"""

from msgspec import Struct

from stallwatch.schema.requests import RequestSignal, ServerSignal, StartSignal
from stallwatch.schema.stacks import PauseSignal
from stallwatch.schema.steps import StepSignal


class LedgerShares(Struct, frozen=True):
    """Splits the critical threads' wall time into shares. They add up to 1; what is unknown is inside `other`."""

    running: float
    cpu_wait: float
    quota: float
    disk: float | None
    other: float
    memory: float | None = None
    accelerator: float | None = None
    network: float | None = None
    thread: float | None = None
    asleep: float | None = None


LEDGER_PARTS = {
    "running": "running",
    "accelerator": "waiting for the accelerator",
    "cpu_wait": "waiting for a CPU",
    "quota": "under a quota",
    "disk": "waiting for a disk",
    "network": "waiting for the network",
    "memory": "waiting for memory",
    "thread": "waiting on another thread",
    "asleep": "asleep by choice",
    "other": "other",
}


class LedgerDetail(Struct, frozen=True):
    """Breaks down one part of a ledger: by disk, by peer, the kernel, or what the awaited threads do."""

    part: str
    name: str
    share: float
    own: bool = False
    """It is known that `name` names no process outside the job."""


class RankSignal(Struct, frozen=True):
    """Holds the figures of one rank."""

    pid: int
    tid: int
    name: str
    allowed_cpus: str
    accelerators: tuple[str, ...]
    ledger: LedgerShares | None
    bytes_by_node: dict[int, int] | None
    details: tuple[LedgerDetail, ...] = ()
    sm_active: float | None = None
    sm_mhz: float | None = None
    rank: int | None = None
    """Its global rank."""
    steps: StepSignal | None = None


def rank_label(number: int | None, pid: int | str) -> str:
    """Names a rank for people: `rank 1 (PID 4712)`, or `rank PID 4712` where its global number is unknown."""
    return f"rank PID {pid}" if number is None else f"rank {number} (PID {pid})"


class JobSignal(Struct, frozen=True):
    """Holds the figures of one job: its ledger, its ranks, its lost time and its resource use."""

    id: str
    name: str
    origin: str
    processes: int
    ledger: LedgerShares | None
    ranks: tuple[RankSignal, ...]
    details: tuple[LedgerDetail, ...] = ()
    watched_s: float = 0.0
    lost_s: float = 0.0
    gpus: int = 0
    productive_gpu_hours: float | None = None
    lost_gpu_hours: float | None = None
    lost_money: float | None = None
    currency: str | None = None
    part_of: str | None = None
    namespace: str | None = None
    pod: str | None = None
    usage: dict[str, float] = {}
    """By dimension: the most of memory and GPUs, and the mean of the rest."""
    user: str | None = None
    overlaps: tuple[str, ...] = ()
    """For a job that a user named, the other jobs that hold its processes too."""
    steps: StepSignal | None = None
    steps_unknown: str | None = None
    """Why `steps`, or its phases, are null."""
    goodput: float | None = None
    """The share of its wall time that its steps would have needed at the baseline pace, with no wait for input."""
    gpu_hours: float | None = None
    """All that it held. What is neither productive nor lost to a stall went to pauses, input and start-up."""
    pause: PauseSignal | None = None
    """What its ranks do, while it makes no step and no collective."""
    requests: RequestSignal | None = None
    requests_unknown: str | None = None
    """Why `requests` is null for a server."""
    server: ServerSignal | None = None
    start: StartSignal | None = None

    @property
    def is_server(self) -> bool:
        return bool(self.requests or self.requests_unknown)


class SymbolSignal(Struct, frozen=True):
    """Tells how much CPU time one kernel function takes."""

    symbol: str
    share: float
    """Its share of the samples of busy CPUs."""


class KernelSignal(Struct, frozen=True):
    """Holds the kernel's share of busy CPU time, and its hottest functions."""

    samples: int
    share: float
    symbols: tuple[SymbolSignal, ...]


class CpuSignal(Struct, frozen=True):
    """Holds each CPU's busy and stolen share of the time."""

    cpus: tuple[int, ...]
    busy: tuple[float, ...]
    steal: tuple[float, ...]


class ClockSignal(Struct, frozen=True):
    """Holds each CPU's frequency, and the median of the busy ones."""

    cpus: tuple[int, ...]
    mhz: tuple[int | None, ...]
    busy_mhz: int | None
    max_mhz: int | None
    source: str


class NumaSignal(Struct, frozen=True):
    """Holds one NUMA node's memory, and the share of allocations that missed it."""

    node: int
    cpus: str
    total_bytes: int | None
    free_bytes: int | None
    miss_share: float | None


class LatencySignal(Struct, frozen=True):
    """Holds the count, size and latency of a disk's reads or writes."""

    requests: int
    size_bytes: int
    mean_ms: float
    p50_ms: float | None
    p99_ms: float | None
    p999_ms: float | None


class IssuerSignal(Struct, frozen=True):
    """Sums up one process's requests to a disk."""

    pid: int
    name: str
    requests: int
    size_bytes: int


class DiskSignal(Struct, frozen=True):
    """Holds one disk's throughput, queue depth and latency."""

    name: str
    iops: float | None
    bytes_per_s: float | None
    queue_depth: float | None
    read: LatencySignal | None = None
    write: LatencySignal | None = None
    issuers: tuple[IssuerSignal, ...] = ()


class RaidSignal(Struct, frozen=True):
    """Holds the state of one RAID array."""

    name: str
    level: str
    action: str
    missing: int
    done_share: float | None


class PortSignal(Struct, frozen=True):
    """Holds the traffic and events of one RDMA port or NIC."""

    name: str
    active: bool
    rate_gbps: float | None
    sent_bytes_per_s: float | None
    received_bytes_per_s: float | None
    events: dict[str, int] | None


class SliceSignal(Struct, frozen=True):
    """Holds the figures of one MIG instance."""

    name: str
    memory_bytes: int | None
    used_bytes: int | None
    sm_active: float | None
    pids: tuple[int, ...]


class GpuSignal(Struct, frozen=True, kw_only=True):
    """Holds the latest reading of one accelerator."""

    address: str
    index: int | None
    name: str
    utilisation: float | None
    sm_active: float | None
    tensor_active: float | None
    memory_active: float | None
    memory_bytes: int | None
    used_bytes: int | None
    bar1_bytes: int | None
    sm_mhz: int | None
    max_sm_mhz: int | None
    reasons: tuple[str, ...] | None
    temperature_c: float | None
    power_w: float | None
    limit_w: float | None
    speed_gts: float | None
    width: int | None
    pcie_bytes_per_s: float | None
    nvlink_bytes_per_s: float | None
    nvlinks: int | None
    lost: str | None
    pids: tuple[int, ...] | None
    slices: tuple[SliceSignal, ...] | None


class NeighbourSignal(Struct, frozen=True):
    """Names the NIC or drive that is nearest to a GPU in the PCI tree."""

    address: str
    name: str
    path: str
    """As `nvidia-smi topo -m` has it: PIX, PXB, PHB, NODE or SYS."""


class PciSignal(Struct, frozen=True, kw_only=True):
    """Holds one PCI device's link and its place in the tree."""

    address: str
    role: str
    name: str
    parent: str | None
    numa_node: int | None
    speed_gts: float | None
    width: int | None
    max_speed_gts: float | None
    max_width: int | None
    acs_redirects: bool | None
    bar_bytes: int | None
    """Its largest BAR; 0 if that is unassigned."""
    window_bytes: int | None
    nearest_nic: NeighbourSignal | None = None
    nearest_nvme: NeighbourSignal | None = None


class Signals(Struct, frozen=True, kw_only=True):
    """Holds all the signals of an answer.

    A source that cannot be read is null, and `missing` gives the reason under the same name.
    """

    span_s: float | None = None
    jobs: tuple[JobSignal, ...] | None = None
    kernel: KernelSignal | None = None
    cpu: CpuSignal | None = None
    pressure: dict[str, float] | None = None
    clocks: ClockSignal | None = None
    idle_states: dict[str, float] | None = None
    numa: tuple[NumaSignal, ...] | None = None
    disks: tuple[DiskSignal, ...] | None = None
    raid: tuple[RaidSignal, ...] | None = None
    rdma: tuple[PortSignal, ...] | None = None
    nics: tuple[PortSignal, ...] | None = None
    gpus: tuple[GpuSignal, ...] | None = None
    pci: tuple[PciSignal, ...] | None = None
    missing: dict[str, str] = {}
    servers: tuple[ServerSignal, ...] = ()
    """The own metrics of the servers whose job is not known. Those of the others are with their jobs."""
