"""Defines the sample of the host's tuning settings."""

from stallwatch.samples.records import Record, Sample


class NvmeQueue(Record, frozen=True):
    """Holds the queue settings of one NVMe disk."""

    disk: str
    scheduler: str | None = None
    requests: int | None = None
    tags: int | None = None
    """The most requests that the drive takes at once."""


class Link(Record, frozen=True):
    """Describes a physical network interface that is up."""

    name: str
    mtu: int
    speed_mbps: int | None = None
    rdma: bool = False


class Settings(Sample, frozen=True):
    """Holds the host's settings for NVMe queues, network links, socket buffers and huge pages."""

    queues: tuple[NvmeQueue, ...] = ()
    links: tuple[Link, ...] = ()
    socket_buffers: dict[str, int] = {}
    """The largest that a program may ask for, by sysctl."""
    huge_pages: str | None = None
    reserved_huge_pages: int | None = None
