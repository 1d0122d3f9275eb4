"""Defines what a profiler's traces show of a job's GPUs."""

from typing import Literal

from stallwatch.samples.records import Record, Sample

Use = Literal[
    "compute", "communication", "upload", "download", "copy", "input", "sync", "launch", "host", "pause", "other"
]
"""What a moment of a GPU's time goes to. Of the operations that run at once, the first in this list counts.

Busy: `compute`; `communication`; `upload` and `download`, which are copies from and to pageable memory; any other
`copy`. Idle, because the host: waits for `input`; has lost its lead in a `sync`; has yet to `launch` the next kernel;
does other work for longer (`host`); or makes a `pause`, as to compile or save. Idle for any `other` reason.
"""


class TraceStep(Record, frozen=True):
    """Splits the GPU's time from the end of one step's work to the end of the next one's."""

    seconds: dict[Use, float]
    number: int | None = None
    """That of `ProfilerStep#`."""
    collectives: int = 0

    @property
    def span_s(self) -> float:
        return sum(self.seconds.values())


class TraceSite(Record, frozen=True):
    """Names the operator or kernel that has most of the time of one use, and cites its costliest event."""

    name: str
    source: str
    timestamp_us: float
    longest_s: float
    """The most time that one event of that use has, at any site."""
    call: str = ""
    """The function of CUDA or HIP that it called."""
    code: str = ""
    """The innermost Python function outside the libraries, in a trace that has stacks."""


class RankTrace(Record, frozen=True):
    """Sums up the trace of one process."""

    source: str
    rank: int | None = None
    world_size: int | None = None
    host: str | None = None
    time: float | None = None
    """When it was taken, as Unix time."""
    steps: tuple[TraceStep, ...] = ()
    """Without a warm-up step. A trace with no marks counts as one step."""
    step_s: float | None = None
    """The median, if steps are marked."""
    sites: dict[Use, TraceSite] = {}
    launches: int = 0
    """The operations of the GPU in `steps`."""
    loading_share: float | None = None
    """Of the host's time, inside a DataLoader. It is given only where the trace lacks the GPU."""
    unjudged: str | None = None
    """Why it shows nothing of the GPU's time."""
    host_unseen: str | None = None
    """Why it does not show what the GPU idled for."""
    has_operators: bool = True
    partial: str | None = None
    """Why it rules nothing out."""


class Traces(Sample, frozen=True):
    """Sums up the traces of the ranks of one job."""

    ranks: tuple[RankTrace, ...] = ()
