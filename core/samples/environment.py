"""Defines the samples of what a job's NCCL, HCCL and cuFile libraries see, and of what they logged.

A running job tells its settings and what lies in its container; a log tells what came of them. The rules of
`samples` hold.
"""

import re
from collections.abc import Mapping
from typing import Literal

from stallwatch.samples.records import Record, Sample

_C_INTEGER = re.compile(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]{1,99})|(0[0-7]{0,99})|([0-9]{1,99}))", re.ASCII)


class SourcedValue(Record, frozen=True):
    """Holds a value, and where it was read."""

    value: str
    source: str


def nccl_number(settings: Mapping[str, SourcedValue], name: str, default: int = 0) -> int:
    """Parses a numeric setting as NCCL does, by `strtoll` with base 0.

    So a word such as `true` is 0, and whatever follows the digits is ignored.
    """
    if name not in settings or not (text := settings[name].value):
        return default
    if not (match := _C_INTEGER.match(text)):
        return 0
    sign, hexadecimal, octal, decimal = match.groups()
    number = int(sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10)
    return number if -(2**63) <= number < 2**63 else default


class Count(Record, frozen=True):
    """Counts a log's lines of one kind, and tells where the first is."""

    lines: int
    source: str


class TopologyFile(Record, frozen=True):
    """Describes an NCCL topology file, and whether it loads."""

    path: str
    source: str
    problem: str | None = None
    """Why it does not load. It holds nothing of the file's content."""
    gpus: tuple[str, ...] = ()
    """PCI addresses."""
    loaded: bool = False
    """It is known to load."""


class ContainerInfo(Record, frozen=True):
    """Tells which RDMA libraries and devices a running job sees, in its container or else on the host."""

    source: str
    verbs_library: bool
    verbs_devices: bool
    verbs_open: bool = False
    plugin: str | None = None
    """A network plugin that needs no verbs, and may set a topology file."""
    as_started: bool = True
    """Only the environment that the job started with could be read."""


class Collectives(Record, frozen=True):
    """Describes one job's NCCL or HCCL on one host: its settings, and the transports that it uses."""

    library: Literal["nccl", "hccl"]
    source: str
    job: str | None = None
    many_nodes: bool | None = None
    nodes: SourcedValue | None = None
    """The evidence for `many_nodes`."""
    settings: dict[str, SourcedValue] = {}
    """The settings in force, by their full names. What a program sets for itself is seen only in its log."""
    inside: ContainerInfo | None = None
    topology: TopologyFile | None = None
    network: SourcedValue | None = None
    direct: Count | None = None
    """Channels between nodes that reach the accelerator's memory directly."""
    bounced: Count | None = None
    """Channels between nodes that go through the host's memory."""
    sockets: Count | None = None
    """Channels between nodes that use TCP."""
    ports: SourcedValue | None = None
    """The RDMA ports that it uses, or another sign that the host has some."""
    wide_port: SourcedValue | None = None
    """A port that is bonded, or runs at 800 Gb/s."""
    no_verbs: SourcedValue | None = None
    no_direct: SourcedValue | None = None
    """A port that cannot reach the accelerator's memory at all."""
    can_direct: SourcedValue | None = None
    too_far: SourcedValue | None = None
    host: str | None = None
    """The host's name, as a log gives it."""
    bounced_by_whole_ranks: int = 0
    """How many of the bounced channels are of ranks that have no direct one."""
    no_plugin: SourcedValue | None = None
    """A network plugin that was loaded, and failed to start."""

    def setting(self, name: str) -> str | None:
        return self.settings[name].value if name in self.settings else None


class CuFile(Record, frozen=True):
    """Describes one user of GPUDirect Storage, or what every user would get."""

    source: str
    job: str | None = None
    forced: SourcedValue | None = None
    """The setting that forces the compatible mode."""
    compatible: SourcedValue | None = None
    """The log's statement that it runs in the compatible mode."""
    no_driver: SourcedValue | None = None
    unsupported: SourcedValue | None = None
    direct: SourcedValue | None = None
    """For a job, direct I/O that was seen; from a file, only that the path is on offer."""


class DirectHost(Record, frozen=True):
    """Tells what the host offers to all jobs for GPUDirect RDMA."""

    peermem: bool
    no_dma_buf: SourcedValue | None = None
    """Why dma-buf cannot stand in for peermem."""
    topology: SourcedValue | None = None


class Views(Sample, frozen=True):
    """Holds what each job's NCCL, HCCL and cuFile see."""

    collectives: tuple[Collectives, ...] = ()
    cufile: tuple[CuFile, ...] = ()
    topologies: tuple[TopologyFile, ...] = ()
    """Files that were given by themselves."""
    host: DirectHost | None = None
    unread_jobs: tuple[str, ...] = ()
