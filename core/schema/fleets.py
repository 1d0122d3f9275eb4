"""Defines the JSON of `fleet`, and writes node names as node sets. Fields are only ever added."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, TypedDict

from msgspec import Struct

from stallwatch.schema.signals import LedgerShares
from stallwatch.schema.steps import StepSignal
from stallwatch.schema.verdicts import Verdict

_NUMBERED = re.compile(r"(.*?)(\d{1,9})(\.\D.*|\D*)")


def _ranges(numbers: list[str]) -> Iterable[str]:
    """Yields runs of consecutive numbers. Each run keeps one width: 09 and 10 join, and 9 and 10, but not 9 and 010."""
    padded = {len(text) for text in numbers if text[0] == "0" and len(text) > 1}
    ordered = sorted((len(text) if len(text) in padded else 0, int(text), text) for text in numbers)
    for _, run in groupby(enumerate(ordered), key=lambda row: (row[1][0], row[1][1] - row[0])):
        texts = [text for _, (_, _, text) in run]
        yield texts[0] if len(texts) == 1 else f"{texts[0]}-{texts[-1]}"


def fold(names: Iterable[str], *, suffixes: bool = True) -> str:
    """Returns the names as a node set, such as `gpu[001-003,007]`.

    ClusterShell's own folding takes quadratic time on names with two numbers. Without `suffixes`, nothing follows a
    bracket, as Slurm before 23.11 requires.
    """
    groups: dict[tuple[str, str], list[str]] = {}
    for name in set(names):
        if (match := _NUMBERED.fullmatch(name)) and (suffixes or not match[3]):
            groups.setdefault((match[1], match[3]), []).append(match[2])
        else:
            groups[name, "\0"] = []
    return ",".join(
        start + (f"[{','.join(_ranges(numbers))}]" if len(numbers) > 1 else "".join(numbers)) + end.strip("\0")
        for (start, end), numbers in sorted(groups.items())
    )


class Nodes(Struct, frozen=True, kw_only=True):
    """Holds a set of nodes, both folded and as a list."""

    nodeset: str
    nodes: tuple[str, ...]


class Group(Nodes, frozen=True, kw_only=True):
    """Groups the nodes that have the same finding."""

    case: str
    worst: str
    """The node that `verdict` comes from."""
    verdict: Verdict
    least_share: float | None


class Odd(Nodes, frozen=True, kw_only=True):
    """Groups the nodes that differ from their peers in one setting or signal."""

    kind: Literal["configuration", "signal"]
    name: str
    value: str | float | None
    usual: str | float | None
    summary: str


class Remark(Nodes, frozen=True, kw_only=True):
    """Groups the nodes to which one remark applies."""

    reason: str


class JobNode(Struct, frozen=True, kw_only=True):
    """Holds a job's figures on one of its nodes."""

    node: str
    ledger: LedgerShares | None
    waits: float | None
    """The share of the time spent waiting for other nodes or the accelerator, in the rank that waits least."""
    sm_active: float | None
    """The SM activity of its busiest accelerator."""
    sm_mhz: float | None
    """The clock of its slowest accelerator."""
    bytes_per_s: float | None
    link_share: float | None
    """The share of the link's rate in use, on its fullest RDMA port."""
    steps: StepSignal | None = None
    """Those of the rank that is likeliest to be late, which waits most for input and least for the others."""
    own_s: float | None = None
    """The part of a step in which its least idle rank waits for neither other nodes nor the accelerator."""


class FleetJob(Struct, frozen=True, kw_only=True):
    """Describes one job across its nodes, and names its straggler."""

    id: str
    summary: str
    straggler: Verdict | None
    """Its subject is the node, or a node set."""
    straggler_nodes: tuple[str, ...]
    settled: bool
    """False if no straggler is named, and none can be ruled out."""
    nodes: tuple[JobNode, ...]
    phase: str | None = None
    """The phase of a step that takes longer on the straggler, where its host is late."""
    failure: Verdict | None = None
    """Its hang or crash, as all nodes together show it. It then has no straggler."""


class Replica(Struct, frozen=True, kw_only=True):
    """Holds the requests of one replica of a server."""

    node: str
    job: str
    pod: str | None
    count: int
    arrived_per_s: float
    in_flight: int
    p50_s: float | None
    p99_s: float | None
    case: str | None
    """That of its worst stall."""
    slow: str | None
    """How it is slower than its equals at no more load. Null if it is not."""


class Service(Nodes, frozen=True, kw_only=True):
    """Groups the servers that run the same program on like hardware."""

    program: str
    summary: str
    compared: int
    """The replicas that had enough requests to be compared."""
    replicas: tuple[Replica, ...]
    """The slow ones first."""


class Fleet(Struct, frozen=True, kw_only=True):
    """Holds the whole result of `fleet`."""

    schema: int = 1
    summary: str
    time: str | None
    """The time of the median answer."""
    answered: int
    healthy: Nodes
    """The nodes that answered in time, with no stall or risk, and stand out in nothing."""
    groups: tuple[Group, ...]
    odd: tuple[Odd, ...]
    unanswered: tuple[Remark, ...]
    remarks: tuple[Remark, ...]
    job: FleetJob | None
    services: tuple[Service, ...] = ()

    def exit_status(self) -> int:
        """Returns the exit status as `check` would, with 5 for nodes whose state is unknown."""
        alarms = [group.verdict for group in self.groups if group.verdict.alarming]
        if alarms or (self.job and (self.job.straggler or self.job.failure)):
            return 4 if any(verdict.drain for verdict in alarms) else 3
        return 5 if self.unanswered or (self.job and not self.job.settled) else 0


class NodesFields(TypedDict):
    """Holds the fields of `Nodes`, to pass as keyword arguments."""

    nodeset: str
    nodes: tuple[str, ...]


def named(names: Iterable[str]) -> NodesFields:
    """Returns the fields of `Nodes` for these node names."""
    nodes = tuple(sorted(set(names)))
    return {"nodeset": fold(nodes), "nodes": nodes}


def remarks_of(reasons: Iterable[tuple[str, str]]) -> tuple[Remark, ...]:
    """Groups pairs of a node and a reason into one remark for each reason."""
    by_reason: dict[str, list[str]] = {}
    for node, reason in reasons:
        by_reason.setdefault(reason, []).append(node)
    return tuple(Remark(**named(nodes), reason=reason) for reason, nodes in by_reason.items())
