"""The shape of a case: its thresholds, one pure function of a window, and its page."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from stallwatch.analyzers.loss import Loss
from stallwatch.analyzers.window import Window
from stallwatch.config import Section
from stallwatch.samples import Job
from stallwatch.samples.records import Sample
from stallwatch.schema.verdicts import Evidence, Kind, Owner


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What one case sees in one window. The tracker makes verdicts of them."""

    subject: str
    owner: Owner
    what: str
    """With a loss, it ends the sentence `Job 7 loses 31% of its time ...`; without, it is the whole summary."""
    evidence: tuple[Evidence, ...]
    remedy: str
    verify: str
    job: Job | None = None
    loss: Loss | None = None
    culprit: str | None = None
    ranks: tuple[int, ...] = ()
    """The global ranks at fault."""
    hosts: tuple[str, ...] = ()
    """The hosts that it is about, where the input names hosts."""
    advice: bool = False
    inconclusive: bool = False
    """It came once and is over, or may be by design, which warrants no drain."""
    key: str | None = None
    """What makes it the same finding on the next tick, where the subject may vary."""
    folds: tuple[tuple[str, str], ...] = ()
    """The cases and subjects of findings that are only its symptoms."""
    last_resort: bool = False
    """It stands only if no other case has a stall for its job, nor a fault of an accelerator."""
    rest_of: Literal["loaders", "ranks"] | None = None
    """It gets only what no other finding explains of the job's wait for these."""

    @property
    def kind(self) -> Kind:
        return "stall" if self.loss else "note" if self.advice else "risk"


@dataclass(frozen=True)
class CannotTell:
    reason: str
    enable: str | None = None
    idle: bool = False
    """The sources work, but there is no load to judge by, or not yet."""
    probe_down: bool = False
    """A probe is out for the moment, so not to see a fault is no sign that it is gone."""
    look_closer: bool = False
    """Something showed, and more samples of the kernel would settle it."""
    explained_by: str | None = None
    """The case was judged, and all that it found is a symptom of this other case."""


def symptom_of(cause: str) -> CannotTell:
    """Returns the outcome of a case whose findings are all explained by the case `cause`."""
    return CannotTell(f"seen only as a symptom of {cause}", explained_by=cause)


class NotApplicable:
    """The node has nothing that the case is about."""


Outcome = list[Finding] | CannotTell | NotApplicable
"""An empty list rules the case out."""


def lacks(window: Window, kind: type[Sample]) -> CannotTell | NotApplicable:
    """The outcome for a case that has too few samples of this kind."""
    if missing := window.missing(kind):
        return (
            NotApplicable()
            if missing.absent
            else CannotTell(missing.reason, missing.enable, probe_down=missing.passing)
        )
    if window.snapshots:
        return CannotTell("one snapshot shows no rates", "give a later snapshot too, as with a second --root")
    return CannotTell("not watched for long enough", "watch for a few seconds more", idle=True)


class Limits(Section, frozen=True):
    """A case's thresholds: the table `[cases.ID]` of the config."""

    enabled: bool = True


@dataclass(frozen=True, kw_only=True)
class Page:
    """What `stallwatch explain` prints."""

    title: str
    raised: str
    quiet: str
    cost: str
    fix: str
    proof: Literal["lab", "real file", "simulated"]
    proof_detail: str
    incidents: tuple[str, ...] = ()


L = TypeVar("L", bound=Limits)


@dataclass(frozen=True)
class Case(Generic[L]):
    id: str
    limits: type[L]
    judge: Callable[[Window, L], Outcome]
    page: Page
    of_node: bool = False
    """Its faults threaten every job on the node, whichever of them pays now."""
    needs_load: bool = True
    """It can be ruled out for a job only while that works."""


def fact(name: str, value: float | str, unit: str, source: str) -> Evidence:
    """Returns a piece of evidence, with a fraction cut to four digits."""
    if isinstance(value, bool):  # it would be written as true or false, which no reader of a verdict accepts
        value = int(value)
    return Evidence(name, float(f"{value:.4g}") if isinstance(value, float) else value, unit, source)
