"""Defines the samples of RDMA ports and network cards."""

from typing import Literal

from stallwatch.samples.records import Record, Sample

DownReason = Literal["released", "parent unseen", "set down", "no subnet manager", "disabled"]
"""`released` is a virtual function that is down while its physical function's port is up, as after its pod.

`disabled` is a port whose link is turned off, as `ibstat` shows it.
"""


class RdmaPort(Record, frozen=True):
    """Holds the state, traffic and error counters of one RDMA port."""

    name: str
    active: bool
    rate_gbps: float | None = None
    netdevs: tuple[str, ...] = ()
    sent_bytes: int | None = None
    received_bytes: int | None = None
    packets: int | None = None
    events: dict[str, int] | None = None
    """Congestion and loss counters that rose, by their sysfs names; None if none could be compared."""
    link_events: dict[str, int] | None = None
    """The same for link faults, which are not read on every tick."""
    used: bool = False
    """It has carried traffic in the last hour; in a tree or a file, at any time."""
    kind: str = ""
    """Link layer and card. Ports of one kind are siblings."""
    device_id: int | None = None
    source: str = ""
    """Where it was read, if not from sysfs."""
    parent: str | None = None
    """For a virtual function, the PCI address of its physical function. A guest sees none."""
    down_because: DownReason | None = None
    """Why a used port is not active, where the node shows more than a lost link."""


class Rdma(Sample, frozen=True):
    """Holds one reading of all RDMA ports."""

    ports: tuple[RdmaPort, ...] = ()


class Nic(Record, frozen=True):
    """Holds the traffic, drops and pauses of one network card."""

    name: str
    sent_bytes: int | None = None
    received_bytes: int | None = None
    drops: int | None = None
    pauses: dict[str, int] | None = None
    """Pause counters that rose, by their ethtool names; None if the NIC was not asked or has none."""
    link_events: dict[str, int] = {}
    source: str = ""
    """The file that it was read from, if any."""


class Nics(Sample, frozen=True):
    """Holds one reading of all network cards."""

    nics: tuple[Nic, ...] = ()
