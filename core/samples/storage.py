"""Disks, their limits and health, file systems and arrays."""

from typing import Literal

from stallwatch.samples.records import Record, Sample


class Transfers(Record, frozen=True):
    """Completed reads or writes."""

    requests: int = 0
    size_bytes: int = 0
    latency_s: float = 0.0
    """Summed over the requests."""
    histogram: dict[int, int] = {}


class Issuer(Record, frozen=True):
    pid: int
    name: str
    requests: int
    size_bytes: int
    latency_s: float
    in_kernel: bool = False
    alone_s: float | None = None
    """What a read of this size has taken while the disk had no queue."""


class Writer(Record, frozen=True):
    pid: int
    name: str
    size_bytes: int


DiskClass = Literal["nvme", "ssd", "hdd", "virtual"]


class Disk(Record, frozen=True):
    name: str
    kind: DiskClass
    model: str = ""
    reads: Transfers = Transfers()
    writes: Transfers = Transfers()
    busy_s: float = 0.0
    """Time with a request in flight."""
    issuers: tuple[Issuer, ...] = ()
    usual_read_s: float | None = None
    """Its read latency so far, under loads like this one."""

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
    """The disks that completed a request; stacked devices are seen through their members."""

    disks: tuple[Disk, ...] = ()
    idle: tuple[str, ...] = ()
    traced: bool = False
    """The issuers are known."""
    writers: tuple[Writer, ...] = ()
    """Who dirties pages. Read only while the kernel writes many back, which it does in its own name."""


IoUnit = Literal["riops", "wiops", "rbps", "wbps"]


class IoLimit(Record, frozen=True):
    """A limit on a job's cgroup, or on an ancestor, for one device."""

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
    limits: tuple[IoLimit, ...] = ()
    unreadable_jobs: tuple[str, ...] = ()
    weighted: bool = False
    """A job waits for a disk while io.cost or io.latency is on. Neither has a fixed limit to hold its use against."""


class Smart(Record, frozen=True):
    warnings: int
    """The bits of the log's critical warning."""
    used_pct: int
    media_errors: int
    new_media_errors: int = 0
    """In the last hour of watching."""


class Drive(Record, frozen=True):
    """An NVMe controller."""

    name: str
    source: str
    serial: str = ""
    temperature_c: float | None = None
    warning_c: float | None = None
    critical_c: float | None = None
    alarm: bool = False
    smart: Smart | None = None


class Drives(Sample, frozen=True):
    drives: tuple[Drive, ...] = ()


class Volume(Record, frozen=True):
    """A writable file system on a local device, other than the system's own."""

    mount: str
    device: str
    strict_atime: bool = False
    used_bytes: int | None = None
    free_bytes: int | None = None


class Volumes(Sample, frozen=True):
    volumes: tuple[Volume, ...] = ()


class Mount(Record, frozen=True):
    """The requests that an NFS or Lustre client completed."""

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
    """On a live node, read only while a job waits for one."""

    mounts: tuple[Mount, ...] = ()


class RaidArray(Record, frozen=True):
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
    arrays: tuple[RaidArray, ...] = ()
