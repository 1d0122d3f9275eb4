"""How the host is tuned."""

from stallwatch.samples.records import Record, Sample


class NvmeQueue(Record, frozen=True):
    disk: str
    scheduler: str | None = None
    requests: int | None = None
    tags: int | None = None
    """The most that the drive takes."""


class Link(Record, frozen=True):
    """A physical interface that is up."""

    name: str
    mtu: int
    speed_mbps: int | None = None
    rdma: bool = False


class Settings(Sample, frozen=True):
    queues: tuple[NvmeQueue, ...] = ()
    links: tuple[Link, ...] = ()
    socket_buffers: dict[str, int] = {}
    """The largest that a program may ask for, by sysctl."""
    huge_pages: str | None = None
    reserved_huge_pages: int | None = None
