"""The bases of the stored types."""

from msgspec import Struct


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Base of every stored type. They are frozen and make no cycles, so the garbage collector leaves them out."""


class Sample(Record, frozen=True, kw_only=True, tag=True):
    source: str = ""
    """Where the figures come from: a tracepoint, a file."""
    clock: float = 0.0
    """Seconds on the frame's monotonic clock."""
    span_s: float | None = None
    """Time since the previous reading; None for a first or an untimed one."""
