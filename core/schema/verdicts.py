"""Defines verdicts and the answer that holds them. These are the public JSON: fields are only ever added."""

import re
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Literal

from msgspec import Struct

from stallwatch.schema.requests import LatencyChange
from stallwatch.schema.resources import Headroom
from stallwatch.schema.signals import Signals
from stallwatch.schema.stacks import StackGroup
from stallwatch.schema.steps import StepChange
from stallwatch.text import printable

Kind = Literal["stall", "risk", "note"]
Owner = Literal["job", "node", "shared"]
NO_FILE = "no file shows it"
"""Why most cases are unchecked in an answer of `analyze`."""


def iso_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def unix_time(iso: str) -> float:
    return datetime.fromisoformat(iso.replace("Z", "+00:00")).timestamp()


class Evidence(Struct, frozen=True):
    """Holds one measured fact behind a verdict, and where it was read."""

    name: str
    value: float | str
    unit: str
    source: str


class Lost(Struct, frozen=True):
    """Tells what the job would get back without the cause, over the verdict's whole period."""

    share: float
    seconds: float
    recent_share: float
    """The share in the last few seconds of the stall."""
    gpu_hours: float | None = None
    """Null for a job that holds no accelerator."""
    money: float | None = None
    """Null unless the config gives a price."""
    currency: str | None = None


class Silence(Struct, frozen=True, kw_only=True):
    """Accepts the verdicts that match every field given among `case`, `subject` and `job`."""

    id: str
    reason: str
    until: str
    case: str | None = None
    subject: str | None = None
    job: str | None = None


class Pin(Struct, frozen=True, kw_only=True):
    """Marks a part of the history that is retained, whatever its age and the store's budget."""

    id: str
    reason: str
    since: str
    until: str
    size_bytes: int


class Event(Struct, frozen=True, kw_only=True):
    """Holds one step of how a job came to fail, as a log tells it."""

    time: str | None = None
    """By the log's own clock, as in `Mar 9 02:41:17`. Null if the line has none."""
    host: str | None = None
    what: str
    source: str


class Verdict(Struct, frozen=True, kw_only=True):
    """Reports one cause: what it affects, what it costs, the evidence and the remedy."""

    id: str
    case: str
    kind: Kind
    owner: Owner
    state: Literal["open", "closed"]
    since: str
    until: str | None = None
    """When a closed verdict's cause was last seen."""
    count: int = 1
    """How many times the cause came."""
    subject: str
    job: str | None = None
    namespace: str | None = None
    pod: str | None = None
    culprit: str | None = None
    summary: str
    lost: Lost | None = None
    evidence: tuple[Evidence, ...] = ()
    remedy: str
    verify: str
    drain: bool = False
    silenced: Silence | None = None
    ranks: tuple[int, ...] = ()
    """The global ranks at fault, never those that only wait. Empty where none can be blamed."""
    hosts: tuple[str, ...] = ()
    """The hosts that it is about, where the input names hosts."""
    overlaps: tuple[str, ...] = ()
    """For a job that a user named, the other jobs that hold its processes too. The same fault shows in them."""
    steps: StepChange | None = None
    """For a stall of a job whose steps are known, their time before and now."""
    stacks: tuple[StackGroup, ...] = ()
    """For a hang, the threads of the job's ranks on this node, with equal ranks merged."""
    timeline: tuple[Event, ...] = ()
    """For a job's failure that files show, its first cause and what followed, in order."""
    requests: LatencyChange | None = None
    """For a stall of a server whose requests are known, their latency before and now."""

    @property
    def alarming(self) -> bool:
        """Tells whether it is a stall or a risk that nobody has silenced."""
        return self.kind != "note" and self.silenced is None


def worst_first(verdicts: Iterable[Verdict]) -> tuple[Verdict, ...]:
    """Sorts verdicts: alarming ones first, then open ones, drains, stalls before risks, and larger losses."""

    def severity(verdict: Verdict) -> tuple[object, ...]:
        share = verdict.lost.share if verdict.lost else 0.0
        kind = ("stall", "risk", "note").index(verdict.kind)
        return (not verdict.alarming, verdict.state != "open", not verdict.drain, kind, -share, verdict.subject)

    return tuple(sorted(verdicts, key=severity))


class Unchecked(Struct, frozen=True):
    """Tells why a case was neither confirmed nor ruled out."""

    case: str
    reason: str
    enable: str | None = None
    """What would let it be checked."""
    explained_by: str | None = None
    """The case whose verdict explains all that this one found. Such a case was judged, and lacks no source."""


class Input(Struct, frozen=True):
    """Tells what `analyze` found in a file. One file may hold several kinds."""

    path: str
    kind: str
    facts: dict[str, float | str] = {}


class Skipped(Struct, frozen=True):
    """Names a file that `analyze` did not read, and why."""

    path: str
    reason: str


class Break(Struct, frozen=True):
    """Marks a break in a history, from the last time before it to the first after, as the clock then read."""

    kind: Literal["gap", "reboot", "clock step", "damage"]
    since: str
    until: str


class Period(Struct, frozen=True, kw_only=True):
    """Describes the part of a history that an answer covers."""

    since: str
    until: str
    watched_s: float
    detailed_s: float
    """The part whose every sample is kept."""
    breaks: tuple[Break, ...] = ()


class Answer(Struct, frozen=True, kw_only=True):
    """Holds the verdicts and signals of one node. Every case is in one of the four lists."""

    schema: int = 1
    host: str
    time: str
    verdicts: tuple[Verdict, ...] = ()
    ruled_out: tuple[str, ...] = ()
    not_applicable: tuple[str, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    signals: Signals = Signals()
    configuration: dict[str, str] = {}
    inputs: tuple[Input, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    collect: str | None = None
    """Where the inputs show no cause, the output that would help most."""
    period: Period | None = None
    headroom: dict[str, Headroom] = {}
    """By dimension. One that is unknown is absent."""
    version: str | None = None
    """The version of stallwatch that gave it."""
    shedding: str | None = None
    """What the daemon left out to keep to its budget."""

    @property
    def unjudged(self) -> tuple[Unchecked, ...]:
        """Returns the entries of `unchecked` that could not be judged."""
        return tuple(entry for entry in self.unchecked if not entry.explained_by)

    @property
    def explained(self) -> tuple[Unchecked, ...]:
        """Returns the entries of `unchecked` that another case's verdict explains."""
        return tuple(entry for entry in self.unchecked if entry.explained_by)

    def exit_status(self, require: Iterable[str] = ()) -> int:
        """Returns 0 if healthy, 3 for a stall or risk, 4 if one warrants a drain, 5 if a required case is unchecked."""
        alarms = [verdict for verdict in self.verdicts if verdict.alarming]
        if alarms:
            return 4 if any(verdict.drain for verdict in alarms) else 3
        return 5 if {entry.case for entry in self.unjudged} & set(require) else 0


def without_share(summary: str) -> str:
    """Returns a verdict's summary with no share of the job's time in it, for a line that gives a share of its own."""
    summary = re.sub(r" loses [\d.]+% of its time ", " loses time ", summary, count=1)
    return re.sub(r"[;,] lately [\d.]+%$", "", summary)  # a stored verdict may end so


def brief(answer: Answer) -> str:
    """Returns one short line for a scheduler's reason field. Everybody can read that, so it names no job or process."""
    if not (alarms := [verdict for verdict in answer.verdicts if verdict.alarming]):
        return f"No stall or risk; {len(answer.ruled_out)} cases ruled out, {len(answer.unjudged)} unchecked"
    first = alarms[0]
    where = f" on {printable(first.subject)[:80]}" if first.drain else ""
    cost = f"costs {first.lost.share:.0%}" if first.lost else "risk"
    more = f", and {len(alarms) - 1} more" if len(alarms) > 1 else ""
    return f"{first.case}{where} ({cost}, verdict {first.id}){more}"
