"""Defines the public figures of a job's training steps. Fields are only ever added."""

from msgspec import Struct


class PhaseShares(Struct, frozen=True):
    """Splits the wall time of steps into shares that add up to 1. It is the host's time: a GPU's work is queued."""

    input: float
    forward: float
    backward: float
    optimizer: float
    checkpoint: float
    evaluation: float
    other: float


class HotLine(Struct, frozen=True):
    """Names a line of the job's own code, and the share of the wall time that is spent in it and in what it calls."""

    phase: str
    """A field of `PhaseShares`."""
    function: str
    """As `name (folder/file.py:line)`, with the line that runs."""
    share: float


class StepSignal(Struct, frozen=True, kw_only=True):
    """Holds the steps of a job or of one rank over a period.

    The times leave out checkpoints and evaluation. If no step ended in the period, they are those of the latest one.
    """

    count: int
    per_s: float
    median_s: float | None
    p99_s: float | None
    baseline_s: float | None
    """Its own median while it was at its best. Null until that is learnt."""
    phases: PhaseShares | None
    counted_by: str
    """`optimizer`, `backward` (passes, where no optimizer is seen), `executions` (JAX's) or `output` (the job's)."""
    span_s: float = 0.0
    """The wall time that `per_s`, `phases` and the job's `goodput` cover."""
    idle_s: float = 0.0
    """The time since the latest step ended."""
    lines: tuple[HotLine, ...] = ()
    """The heaviest lines of each phase. Only a job has them."""
    times: dict[int, int] = {}
    """The steps by time. The key `n` counts those that took 1.01 ** n seconds."""


class StepChange(Struct, frozen=True, kw_only=True):
    """Compares a stalled job's steps with its baseline."""

    now_s: float
    """This and `before_s` are medians. They are means if a stall hits too few of the steps for medians to show it."""
    before_s: float | None = None
    """Null if the job has no baseline from before the stall."""
    phase: str | None = None
    """The phase that grew most, if the steps have become slower."""
    grown_s: float | None = None
    """By how much that phase grew, in each step."""
    ranks: tuple[int, ...] = ()
    """The ranks whose own work grew. Empty if all are alike."""
    functions: tuple[str, ...] = ()
    """The lines of the job's own code that grew most, as in `HotLine`."""
    unexplained_share: float | None = None
    """The share of the job's time that it loses against its baseline, and that no cause explains."""
