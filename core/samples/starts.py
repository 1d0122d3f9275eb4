"""Defines the sample that tells how servers started."""

from typing import Literal

from stallwatch.samples.records import Record, Sample

ReadSource = Literal["disk", "NFS", "Lustre", "FUSE", "page cache"]


class JobStart(Record, frozen=True):
    """Tells how long one server took to start, and how it read its files meanwhile."""

    id: str
    seconds: float
    """From its first process's start until it both listened and had read its model."""
    unwatched_s: float = 0.0
    """The first part of that, before it was found."""
    read_bytes: int | None = None
    source: ReadSource | None = None
    """Where most of them came from."""
    disks: tuple[str, ...] = ()
    mount: str | None = None
    bytes_per_s: float | None = None
    """While it read."""
    read_s: float | None = None
    """The time that its reading takes at that speed. None if most of it was not watched."""
    waited_s: float | None = None
    """For how long it was seen to wait for disks and mounts."""
    throttled: bool = False
    """It read at an I/O limit."""


class Starts(Sample, frozen=True):
    """Lists the running servers whose start was seen. It is given when it changes, and once a minute."""

    jobs: tuple[JobStart, ...] = ()
