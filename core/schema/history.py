"""Defines what the store keeps beside the samples. A field is only ever added, with a default."""

from typing import Literal

from stallwatch.samples import AnySample, Frame, Stack
from stallwatch.samples.records import Record
from stallwatch.schema.verdicts import Answer, Verdict


class Coverage(Record, frozen=True):
    """Tells how far a case could be checked."""

    state: Literal["checked", "not applicable", "idle", "unchecked"]
    reason: str = ""
    enable: str | None = None
    explained_by: str | None = None


class Backdated(Record, frozen=True):
    """Holds a part of a loss that fell in an earlier tick than the one that found it, as when a verdict opens."""

    clock: float
    """The clock of the earlier tick's frame."""
    lost_s: float


class UsualRequests(Record, frozen=True):
    """Holds a server's baseline: its latency and its rate while it was healthy."""

    p50_s: float | None
    p99_s: float | None
    per_s: float | None


class Tick(Record, frozen=True):
    """Holds one tick's samples, with the verdicts and the coverage that were given at the time."""

    frame: Frame
    verdicts: tuple[Verdict, ...] = ()
    """The open verdicts, and those that have just closed."""
    lost_s: dict[str, float] = {}
    """By verdict, what this tick added to its cost."""
    sight: dict[str, Coverage] = {}
    """The coverage by case, where it differs from the tick before. A segment's first tick has every case."""
    carried: tuple[AnySample, ...] = ()
    """In a segment's first tick, the earlier samples that still hold, so that it can be read by itself."""
    backdated: dict[str, tuple[Backdated, ...]] = {}
    """By verdict, the parts of `lost_s` that belong to earlier ticks."""
    baselines: dict[str, UsualRequests] = {}
    """By job, the servers' baselines. They are learnt from more than a segment's samples."""


class VerdictSpan(Record, frozen=True):
    """Tells when a verdict was open within a stretch of time, and how much time was lost to it there."""

    id: str
    first_time: float
    last_time: float
    lost_s: float = 0.0
    lost_gpu_s: float = 0.0
    job: str | None = None
    """The job that lost the time. If it is absent, that is the job of the verdict in the same digest."""
    backdated: tuple[Backdated, ...] = ()
    """The parts of `lost_s` that belong to ticks before the stretch."""


class Series(Record, frozen=True):
    """Holds one figure's means over time. The values run parallel to the digest's `times`."""

    name: str
    subject: str
    values: tuple[float | None, ...]


NameKind = Literal["host", "job", "pod", "process", "path", "serial"]


class Digest(Record, frozen=True):
    """Summarises a stretch of ticks.

    It is all that is retained of healthy periods, and all that a long report reads.
    """

    first_time: float
    last_time: float
    watched_s: float
    answer: Answer
    sight: dict[str, int] = {}
    """By case, the ticks in which it could be judged, less those in which it could not. Idle ticks count as neither."""
    spells: tuple[VerdictSpan, ...] = ()
    """The span of each verdict. This name and `sight`, for coverage, are keys of the stored format."""
    times: tuple[float, ...] = ()
    """Where each step of the series ends."""
    series: tuple[Series, ...] = ()
    on_cpu: tuple[Stack, ...] = ()
    """By process, counted in microseconds."""
    off_cpu: tuple[Stack, ...] | None = None
    members: dict[str, tuple[int, ...]] = {}
    """Each job's processes."""
    names: dict[str, NameKind] = {}
    """The names that the answer's sentences may hold, for `export --redact`."""
