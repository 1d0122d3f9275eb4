"""Defines the sample of how each rank feeds its GPU's queue of work."""

from stallwatch.samples.records import Record, Sample


class Feeding(Record, frozen=True):
    """Describes a rank's calls to its GPU during one short burst of probes. The shares are of `span_s`."""

    end: float
    """On the frame's monotonic clock."""
    span_s: float
    launches: int
    slack: float
    """The share in which its threads blocked in such calls, because the GPU was behind."""
    paused: float
    """The share in which it made no call for milliseconds, or none since it had let the queue run empty."""
    idle: float | None = None
    """The share in which the GPU had nothing queued. None for a rank that has never been seen to have slack."""
    library: str = ""


class RankQueue(Record, frozen=True):
    """Holds what is known of one rank's queue."""

    pid: int
    feeding: Feeding | None = None
    """The latest burst, however old."""
    pending: bool = False
    """Something has changed, and a burst that will show it is due or under way."""
    on_call: bool = False
    """A loss that shows now would get a burst at once."""
    reason: str | None = None
    """Why the latest burst showed nothing."""
    enable: str | None = None


class Queues(Sample, frozen=True):
    """Holds the ranks whose GPU is partly idle, or has no utilisation that tells. The others are not probed."""

    ranks: tuple[RankQueue, ...] = ()
