"""Defines the samples of memory, its limits, and its NUMA nodes."""

from stallwatch.samples.records import Record, Sample


class MemoryLimit(Record, frozen=True):
    """Describes a memory limit that is used up, on a job's cgroup or on an ancestor."""

    job: str
    cgroup: str
    limit_file: str
    limit_bytes: int
    used_bytes: int
    refault_bytes: int | None = None
    """Bytes that were read again after they were reclaimed, from files or from swap."""
    stalled_s: float | None = None
    """The cgroup's own PSI."""


class Ram(Record, frozen=True):
    """Holds the node's total and available memory."""

    total_bytes: int
    available_bytes: int


class Memory(Sample, frozen=True):
    """Holds the node's memory use and reclaim activity."""

    ram: Ram | None = None
    """It may be a few ticks old."""
    events: dict[str, int] | None = None
    """The counters of `/proc/vmstat` that rose, with those of zones and page types summed."""
    page_bytes: int = 4096
    numa_balancing: int | None = None
    available_bytes: int | None = None
    """This and the rest are read only while memory is being reclaimed."""
    huge_page_defrag: str | None = None
    limits: tuple[MemoryLimit, ...] = ()


FAR_DISTANCE = 20
"""ACPI rates a node's own memory 10, the other clusters of its socket 11 to 16, and another socket 20 or more."""


class NumaNode(Record, frozen=True):
    """Holds one NUMA node's CPUs, memory and allocation counters."""

    node: int
    cpus: str = ""
    total_bytes: int | None = None
    free_bytes: int | None = None
    hit_pages: int | None = None
    miss_pages: int | None = None
    foreign_pages: int | None = None
    distances: dict[int, int] = {}


class Numa(Sample, frozen=True):
    """Lists the NUMA nodes, and the node of each accelerator."""

    nodes: tuple[NumaNode, ...]
    accelerator_nodes: dict[str, int] = {}
    """By PCI address, for those whose node is known."""
    page_bytes: int = 4096


class Pages(Record, frozen=True):
    """Tells on which NUMA nodes one process's memory lies."""

    pid: int
    bytes_by_node: dict[int, int]
    """Its private memory: an estimate, unless much of it lies far. Then it is exact, less what is interleaved."""


class Placement(Sample, frozen=True):
    """Holds the NUMA locality of each rank's memory."""

    ranks: tuple[Pages, ...] = ()
