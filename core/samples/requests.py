"""Defines the samples of servers: their requests as the kernel sees them, their own metrics, and how they started."""

from typing import Literal

from stallwatch.samples.records import Record, Sample

ReadSource = Literal["disk", "NFS", "Lustre", "FUSE", "page cache"]
# A stream may open with so many segments after its headers, which need no engine.
OPENING_SEGMENTS = 2


class SilentWorker(Record, frozen=True):
    """Describes a process of a server whose requests do not get on, while those of another process do."""

    pid: int
    silent_s: float
    waiting: int
    """Its requests that are in flight, or were given up in that time."""
    arrivals: int
    """Its requests since it was first watched."""


class JobRequests(Record, frozen=True):
    """Holds the requests of one server in one interval. Health checks and metric scrapes are no part of any figure.

    A request begins when its first byte arrives, even before the server accepts it, and ends with its reply's last.
    """

    id: str
    ports: tuple[int, ...] = ()
    started: int = 0
    count: int = 0
    """The requests that ended, but for those that were abandoned, or refused with status 429 or 503."""
    times: dict[int, int] = {}
    """Those by their time, in the buckets of `util.step_times`."""
    total_s: float = 0.0
    client_s: float = 0.0
    """The part of that in which they waited for their clients, to send the rest or to take the reply."""
    first_byte_times: dict[int, int] = {}
    """The requests whose reply began, by the time to its first byte."""
    reply_bytes: int = 0
    """Of the requests that ended."""
    request_bytes: int = 0
    in_flight: int = 0
    """At the interval's end."""
    busy_s: float = 0.0
    """The time in which at least one request was in flight."""
    flight_s: float = 0.0
    """The time in flight that falls into this interval, summed over the requests."""
    silent_s: float = 0.0
    """For how long requests have been in flight without a break, while no byte of a reply was sent.

    One that waits for its client, to send the rest or to take the reply, does not count.
    """
    abandoned: int = 0
    """The requests whose clients closed the connection before the reply had ended."""
    streamed: int = 0
    """The segments that went on with a reply which had begun before."""
    workers: tuple[int, ...] = ()
    """The processes that take requests, where several listen on one endpoint."""
    silent_workers: tuple[SilentWorker, ...] = ()
    reason: str | None = None
    """Why its requests cannot be told apart. The figures are then unknown, and not zero."""
    enable: str | None = None


class Requests(Sample, frozen=True):
    """Holds the requests of all servers in one interval. A job is among them from its first request until it ends."""

    jobs: tuple[JobRequests, ...] = ()


class ServerReading(Record, frozen=True):
    """Holds what one server's own metrics show of one interval. None means that it has no such metric."""

    server: str
    """`vLLM`, `SGLang`, `Triton`, `TGI` or `llama.cpp`."""
    source: str
    job: str | None = None
    """The job that listens on its port, if that is known."""
    span_s: float | None = None
    running: float | None = None
    waiting: float | None = None
    kv_cache_share: float | None = None
    """Of the engine whose cache is fullest. The other figures are summed over models and engines."""
    preemptions: float | None = None
    finished: float | None = None
    """Requests."""
    generated_tokens: float | None = None
    progress: float | None = None
    """The rise of a counter that moves with each step of its engine."""
    latency_s: float | None = None
    queue_s: float | None = None
    first_token_s: float | None = None
    between_tokens_s: float | None = None
    """These four are means, and None where nothing was counted."""
    earlier: "ServerReading | None" = None
    """For saved scrapes: the first one's gauges, and what the server had counted in its whole life until then."""


class ServerMetrics(Sample, frozen=True):
    """Holds a reading of each server whose metrics were asked for, and answered."""

    servers: tuple[ServerReading, ...] = ()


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
