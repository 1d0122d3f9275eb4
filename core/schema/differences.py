"""Defines the JSON of `diff`. Fields are only ever added."""

from typing import Literal

from msgspec import Struct

from stallwatch.schema.requests import RequestSignal, ServerSignal
from stallwatch.schema.steps import StepSignal
from stallwatch.schema.verdicts import Period


class Side(Struct, frozen=True):
    """Describes one of the two things that are compared."""

    name: str
    host: str
    time: str
    period: Period | None
    job: str | None
    """The job whose steps or requests, and whose ledger, are compared."""
    steps: StepSignal | None = None
    goodput: float | None = None
    requests: RequestSignal | None = None
    server: ServerSignal | None = None
    profile_stride: int = 1
    """Its profiles are scaled up from one minute in this many, as they are past one day."""


class Change(Struct, frozen=True):
    """Describes one difference between the two sides."""

    kind: Literal["verdict", "configuration", "signal", "ledger", "frame", "steps", "requests"]
    name: str
    a: str | float | None
    b: str | float | None
    summary: str


class Difference(Struct, frozen=True, kw_only=True):
    """Holds the whole result of `diff`."""

    schema: int = 1
    a: Side
    b: Side
    summary: str
    host_changed: bool | None
    """Null if what was checked cannot tell."""
    changes: tuple[Change, ...] = ()
    """The most telling first."""
    compared: tuple[str, ...] = ()
    not_compared: tuple[str, ...] = ()
    """Cases and settings that only one side shows."""
