"""Defines the samples of disks, their limits and health, file systems and RAID arrays."""

from typing import Literal

from stallwatch.samples.records import Record, Sample


class Transfers(Record, frozen=True):
    """Sums up completed reads, or completed writes."""

    requests: int = 0
    size_bytes: int = 0
    latency_s: float = 0.0
    """Summed over the requests."""
    histogram: dict[int, int] = {}


class Issuer(Record, frozen=True):
    """Sums up the requests that one process issued to a disk."""

    pid: int
    name: str
    requests: int
    size_bytes: int
    latency_s: float
    in_kernel: bool = False
    alone_s: float | None = None
    """What a read of this size has taken while the disk had no queue."""


class Writer(Record, frozen=True):
    """Tells how many bytes of the page cache one process dirtied."""

    pid: int
    name: str
    size_bytes: int


DiskClass = Literal["nvme", "ssd", "hdd", "virtual"]


class Disk(Record, frozen=True):
    """Holds one disk's requests in one interval."""

    name: str
    kind: DiskClass
    model: str = ""
    reads: Transfers = Transfers()
    writes: Transfers = Transfers()
    busy_s: float = 0.0
    """Time with a request in flight."""
    issuers: tuple[Issuer, ...] = ()
    usual_read_s: float | None = None
    """Its baseline read latency, under loads like this one."""

    @property
    def requests(self) -> int:
        return self.reads.requests + self.writes.requests

    @property
    def size_bytes(self) -> int:
        return self.reads.size_bytes + self.writes.size_bytes

    @property
    def latency_s(self) -> float:
        return self.reads.latency_s + self.writes.latency_s


class Disks(Sample, frozen=True):
    """Lists the disks that completed a request. Stacked devices are seen through their members."""

    disks: tuple[Disk, ...] = ()
    idle: tuple[str, ...] = ()
    traced: bool = False
    """The issuers are known."""
    writers: tuple[Writer, ...] = ()
    """Who dirties pages. Read only while the kernel writes many back, which it does in its own name."""


IoUnit = Literal["riops", "wiops", "rbps", "wbps"]


class IoLimit(Record, frozen=True):
    """Describes an I/O limit for one device, on a job's cgroup or on an ancestor."""

    job: str
    cgroup: str
    limit_file: str
    device: str
    number: str
    """Major and minor."""
    unit: IoUnit
    per_s: int
    used: int | None = None
    """Requests or bytes, as the unit says."""
    requests: int | None = None


class IoLimits(Sample, frozen=True):
    """Lists the I/O limits that apply to jobs."""

    limits: tuple[IoLimit, ...] = ()
    unreadable_jobs: tuple[str, ...] = ()
    weighted: bool = False
    """A job waits for a disk while io.cost or io.latency is on. Neither has a fixed limit to hold its use against."""


class Smart(Record, frozen=True):
    """Holds figures from an NVMe drive's SMART log."""

    warnings: int
    """The bits of the log's critical warning."""
    used_pct: int
    media_errors: int
    new_media_errors: int = 0
    """In the last hour of watching."""


class Sectors(Record, frozen=True):
    """Holds the health of an ATA or SCSI drive. The counts are of its whole life."""

    failures: tuple[str, ...] = ()
    """What the drive itself calls a failure."""
    reallocated: int = 0
    pending: int = 0
    """Sectors that could not be read, and have not been replaced."""
    uncorrectable: int = 0


class Drive(Record, frozen=True):
    """Holds the temperature and health of an NVMe controller, or of any drive in a file."""

    name: str
    source: str
    serial: str = ""
    temperature_c: float | None = None
    warning_c: float | None = None
    critical_c: float | None = None
    alarm: bool = False
    smart: Smart | None = None
    sectors: Sectors | None = None


class Drives(Sample, frozen=True):
    """Lists the NVMe controllers."""

    drives: tuple[Drive, ...] = ()


class Volume(Record, frozen=True):
    """Describes a writable file system on a local device, other than the system's own."""

    mount: str
    device: str
    strict_atime: bool = False
    used_bytes: int | None = None
    free_bytes: int | None = None


class Volumes(Sample, frozen=True):
    """Lists the local file systems."""

    volumes: tuple[Volume, ...] = ()


class Mount(Record, frozen=True):
    """Sums up the requests that an NFS or Lustre client completed on one mount."""

    path: str
    system: str
    source: str
    server: str = ""
    requests: int = 0
    latency_s: float | None = None
    """Summed over the requests."""
    write_latency_s: float = 0.0
    read_bytes: int = 0
    retransmits: int | None = None


class Mounts(Sample, frozen=True):
    """Lists the network mounts. On a live node, they are read only while a job waits for one."""

    mounts: tuple[Mount, ...] = ()


class RaidArray(Record, frozen=True):
    """Holds the state of one software RAID array, and the progress of its sync."""

    name: str
    source: str
    level: str = ""
    action: str = "idle"
    """As in sysfs: `recover`, `resync`, `reshape`, `check`, `repair`, `frozen`, `idle`."""
    postponed: bool = False
    missing: int = 0
    disks: tuple[str, ...] = ()
    faulty: tuple[str, ...] = ()
    spares: tuple[str, ...] = ()
    """Members that are not in sync: idle spares, and the one being rebuilt."""
    done_share: float | None = None
    speed_kib_s: int | None = None
    left_s: float | None = None
    served: Transfers | None = None
    """The reads that its users made, while it syncs."""


class Raid(Sample, frozen=True):
    """Lists the software RAID arrays."""

    arrays: tuple[RaidArray, ...] = ()
