"""Defines the base classes of the stored types."""

from msgspec import Struct


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Base class of every stored type. Records are frozen and make no cycles, so the garbage collector skips them."""


class Sample(Record, frozen=True, kw_only=True, tag=True):
    """Base class of every sample. The name of a subclass is stored as its tag, so it must never change."""

    source: str = ""
    """Where the figures come from: a tracepoint, a file."""
    clock: float = 0.0
    """Seconds on the frame's monotonic clock."""
    span_s: float | None = None
    """Time since the previous reading; None for a first or an untimed one."""
