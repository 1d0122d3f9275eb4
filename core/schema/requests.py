"""Defines the public figures of a server's requests. Fields are only ever added."""

from typing import Literal

from msgspec import Struct

LatencyCause = Literal["host", "load", "kv cache", "longer replies", "unknown"]


class RequestSignal(Struct, frozen=True, kw_only=True):
    """Holds the requests of a server over a period, without its health checks and metric scrapes."""

    count: int
    per_s: float
    in_flight: int
    """At the period's end."""
    p50_s: float | None
    p99_s: float | None
    first_byte_p50_s: float | None
    first_byte_p99_s: float | None
    baseline_p50_s: float | None
    baseline_p99_s: float | None
    """Its own figures while it was healthy. Null until they are learnt."""
    baseline_per_s: float | None = None
    span_s: float = 0.0
    times: dict[int, int] = {}
    """The requests by time. The key `n` counts those that took 1.01 ** n seconds."""
    first_byte_times: dict[int, int] = {}
    mean_s: float | None = None
    mean_reply_bytes: int | None = None
    mean_in_flight: float = 0.0
    busy_share: float = 0.0
    """The share of the period in which a request was in flight."""
    silent_s: float = 0.0
    """At the period's end, for how long requests had been in flight with no byte of a reply."""
    abandoned: int = 0
    """The requests whose clients left before the reply had ended."""
    ports: tuple[int, ...] = ()
    arrived_per_s: float = 0.0
    """The load. It is over `per_s`, the rate of those that ended, while the server cannot keep up."""


class ServerSignal(Struct, frozen=True, kw_only=True):
    """Holds what a server's own metrics show of a period. Null means that it has no such metric."""

    server: str
    running: float | None = None
    waiting: float | None = None
    kv_cache_share: float | None = None
    """These three are the latest readings."""
    preemptions: float | None = None
    first_token_s: float | None = None
    between_tokens_s: float | None = None
    queue_s: float | None = None
    latency_s: float | None = None
    """These four are means."""
    finished: float | None = None
    """The requests that ended."""
    source: str | None = None
    """Where the metrics were read, for a server whose job is not known."""


class StartSignal(Struct, frozen=True, kw_only=True):
    """Tells how long a server took to start, and how it read its model."""

    seconds: float
    """From its first process's start until it both listened and had read its model."""
    read_bytes: int | None = None
    read_from: str | None = None
    """A disk, a mount, or the page cache."""
    read_s: float | None = None
    """The time that the reading took. Null if most of it was not watched."""
    bytes_per_s: float | None = None
    waited_s: float | None = None
    """For how long it was seen to wait for disks and mounts."""
    unwatched_s: float = 0.0
    """The first part of `seconds`, before the job was found."""
    throttled: bool = False
    """It read at an I/O limit."""


class LatencyChange(Struct, frozen=True, kw_only=True):
    """Compares a stalled server's requests with its baseline. A `before` is null if it has none from before."""

    p50_s: float | None
    p99_s: float | None
    per_s: float
    before_p50_s: float | None = None
    before_p99_s: float | None = None
    before_per_s: float | None = None
    added_s: float | None = None
    """What this verdict's cause adds to the mean request, the wait in the queue behind others included."""
    cause: LatencyCause = "unknown"
    replicas_help: bool | None = None
    """Whether more replicas on this node would bring the latency back. Null if that is unknown."""
