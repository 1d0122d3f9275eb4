"""Defines a saved reference, and the JSON of `accept`. Both are public: fields are only ever added, with a default."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stallwatch.schema.differences import Change
from stallwatch.schema.verdicts import Answer

REFERENCE_FORMAT = 1


class Measure(Struct, frozen=True, kw_only=True):
    """Holds one figure of a benchmark, over one or more runs."""

    kind: Literal["nccl-tests", "fio", "training"]
    name: str
    unit: str
    is_time: bool = False
    """The unit is a time, so less is better."""
    shape: dict[str, str] = {}
    """What has to be the same for two runs to be compared."""
    values: Annotated[tuple[Annotated[float, Meta(ge=0, le=1e30)], ...], Meta(min_length=1)]
    """One for each run."""
    seconds: float = 0.0
    """How long the runs took, where they tell it."""
    scale: float | None = None
    """For the user's own pattern: what the first number was multiplied by for its unit, as 0.001 for `250ms`."""


class Reference(Struct, frozen=True, kw_only=True):
    """Holds the results and the configuration of a good node, against which others are tested."""

    stallwatch_reference: int = REFERENCE_FORMAT
    host: str | None = None
    time: str | None = None
    version: str | None = None
    measures: Annotated[tuple[Measure, ...], Meta(min_length=1)]
    configuration: dict[str, str] = {}
    causes: dict[str, float] = {}
    """By case, what the good node lost too; 0 for a risk."""


class Outcome(Struct, frozen=True, kw_only=True):
    """Compares one measure with the reference."""

    name: str
    unit: str
    reference: float
    measured: float
    ratio: float
    """The ratio of the throughputs, also where the unit is a time."""
    noise: float | None
    """How far chance alone may move the ratio. Null without repeats."""
    runs: int
    reference_runs: int
    result: Literal["passed", "within noise", "too noisy", "below"]


class Acceptance(Struct, frozen=True, kw_only=True):
    """Tells whether a node passed, and how much of its gap to the reference is explained."""

    summary: str
    passed: bool
    min_share: float
    outcomes: tuple[Outcome, ...]
    gap: float | None = None
    """The gap of the worst measure that is below the reference. `explained` and `unexplained` add up to it."""
    explained: float | None = None
    unexplained: float | None = None
    changes: tuple[Change, ...] = ()
    """Differences in configuration, with the reference as side `a`."""
    remarks: tuple[str, ...] = ()


class Accepted(Answer, frozen=True, kw_only=True):
    """Extends an answer with the result of `accept`."""

    acceptance: Acceptance
