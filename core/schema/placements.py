"""Defines the JSON of `place`. Fields are only ever added."""

from msgspec import Struct

from stallwatch.schema.fleets import Remark
from stallwatch.schema.resources import Amounts


class Choice(Struct, frozen=True, kw_only=True):
    """Describes a node on which the job fits."""

    node: str
    left: Amounts
    """What is free once the job runs there."""
    stranded_gpus: float
    """Those of the free GPUs that future jobs could then not use, for want of something else."""
    stranded_before: float
    reason: str


class Refusal(Struct, frozen=True, kw_only=True):
    """Tells why a node cannot take the job."""

    node: str
    dimension: str | None
    """Where it falls furthest short. Null for a node that is refused whatever the job."""
    dimensions: tuple[str, ...] = ()
    need: float | None = None
    free: float | None = None
    stranded_gpus: float | None = None
    reason: str


class Placement(Struct, frozen=True, kw_only=True):
    """Holds the whole result of `place`."""

    schema: int = 1
    summary: str
    time: str | None
    """The time of the median answer."""
    need: Amounts
    nodelist: str | None
    """For sbatch. Null if too few nodes fit."""
    ranking: tuple[Choice, ...]
    refused: tuple[Refusal, ...]
    unanswered: tuple[Remark, ...]
    remarks: tuple[Remark, ...]
    stranded_gpus: float
    """On all the nodes, as they are now."""
    futures: tuple[Amounts, ...]
