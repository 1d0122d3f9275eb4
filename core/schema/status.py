"""Defines the status of the daemon and its probes. It is public JSON: fields are only ever added."""

from typing import Literal

from msgspec import Struct

ProbeState = Literal["starting", "ok", "limited", "absent", "unavailable", "failed", "hung", "off"]


class ProbeStatus(Struct, frozen=True, kw_only=True):
    """Tells the state and the overhead of one probe."""

    name: str
    state: ProbeState
    loader: str | None = None
    interval_s: float
    cpu_share: float | None = None
    """The share of one core that is spent reading it."""
    dropped: int = 0
    """Events that found a kernel map full."""
    reason: str | None = None
    enable: str | None = None


class Status(Struct, frozen=True, kw_only=True):
    """Tells the state and the overhead of the daemon, with its store and its probes."""

    schema: int = 1
    host: str
    version: str
    pid: int
    uptime_s: float
    cpu_share: float | None = None
    rss_bytes: int | None = None
    clients: int = 0
    store: str | None = None
    store_error: str | None = None
    probes: tuple[ProbeStatus, ...] = ()
    shedding: str | None = None
    """What the daemon leaves out to keep to its budget."""
    failures: dict[str, str] = {}
    """By part of the daemon, the last error that a bug has caused in it since the start. The other parts go on."""
    damaged_stores: tuple[str, ...] = ()
    """The files of stores that were found damaged and set aside, until somebody deletes them."""
