"""Defines what a case is: its thresholds, a function that judges a window of samples, its page and its traits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Generic, Literal, TypeVar

from stallwatch.analyzers.loss import Loss
from stallwatch.analyzers.window import Window
from stallwatch.config import Section
from stallwatch.samples import Job
from stallwatch.samples.records import Sample
from stallwatch.schema.requests import LatencyChange
from stallwatch.schema.stacks import StackGroup
from stallwatch.schema.steps import StepChange
from stallwatch.schema.verdicts import Evidence, Kind, Owner, Verdict


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Describes one problem that a case sees in one window. The tracker turns findings into verdicts."""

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
    """It identifies the finding from tick to tick, where the subject may vary."""
    symptoms: tuple[tuple[str, str], ...] = ()
    """The findings that are only symptoms of this one, each as a case id and a subject."""
    last_resort: bool = False
    """It stands only if no other case has a stall for its job, nor a fault of an accelerator."""
    rest_of: Literal["loaders", "ranks", "gpu", "steps", "requests"] | None = None
    """It is charged only what others leave of the wait for these, of its GPUs' idle time, or of a measured slowdown."""
    in_pauses: bool = False
    """Its loss falls between the steps, and is spread evenly over the ticks. So no other loss limits it."""
    steps: StepChange | None = None
    requests: LatencyChange | None = None
    load: Literal["more", "same", "less"] | None = None
    """A server's load, against its baseline's."""
    halts: bool = False
    """Its job has stopped. `what` is then the whole summary, and the job's other stalls are its symptoms."""
    of_one_worker: bool = False
    """Only a worker of the server has stopped, so a large delay of the others is still a stall of its own."""
    stacks: tuple[StackGroup, ...] = ()

    @property
    def kind(self) -> Kind:
        return "stall" if self.loss else "note" if self.advice else "risk"

    @property
    def is_slowdown(self) -> bool:
        """Tells whether it is a measured slowdown of steps or requests, which is no cause of anything."""
        return self.rest_of in ("steps", "requests")


@dataclass(frozen=True)
class CannotTell:
    """Says why a case could not be checked, and in `enable` what would make that possible."""

    reason: str
    enable: str | None = None
    idle: bool = False
    """The sources work, but there is no load to judge by, or not yet."""
    probe_down: bool = False
    """A probe is down for the moment, so a fault that is not seen may still be there."""
    look_closer: bool = False
    """Something showed, and more samples of the kernel would settle it."""
    explained_by: str | None = None
    """The case was judged, and all that it found is a symptom of this other case."""


def symptom_of(cause: str) -> CannotTell:
    """Returns the outcome of a case whose findings are all explained by the case `cause`."""
    return CannotTell(f"seen only as a symptom of {cause}", explained_by=cause)


class NotApplicable:
    """Says that the node has nothing that the case is about."""


Outcome = list[Finding] | CannotTell | NotApplicable
"""An empty list rules the case out."""


def combine(results: Sequence[Finding | CannotTell | None]) -> Outcome:
    """Merges the results of several checks: all findings, or else the first reason why one could not be done."""
    findings = [result for result in results if isinstance(result, Finding)]
    return findings or next((result for result in results if isinstance(result, CannotTell)), [])


def lacks(window: Window, kind: type[Sample]) -> CannotTell | NotApplicable:
    """Returns the outcome of a case that has too few samples of this kind."""
    if missing := window.missing(kind):
        if missing.absent:
            return NotApplicable()
        return CannotTell(missing.reason, missing.enable, probe_down=missing.passing)
    if window.snapshots:
        return CannotTell("one snapshot shows no rates", "give a later snapshot too, as with a second --root")
    return CannotTell("not watched for long enough", "watch for a few seconds more", idle=True)


class Unjudgeable(Exception):
    """Ends a case early, because what it judges is not there. The engine takes `outcome` as the case's result."""

    def __init__(self, outcome: CannotTell | NotApplicable) -> None:
        self.outcome = outcome


class Limits(Section, frozen=True):
    """Holds a case's thresholds, which the table `[cases.ID]` of the config sets."""

    enabled: bool = True


@dataclass(frozen=True, kw_only=True)
class Page:
    """Holds the text that `stallwatch explain` prints for a case."""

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
    """Declares one kind of fault: how to detect it, its page, and its traits.

    The traits, from `of_node` on, tell the rest of stallwatch how to treat the case's verdicts, so that no other module
    keeps a list of cases. Each has a safe default.
    """

    id: str
    limits: type[L]
    judge: Callable[[Window, L], Outcome]
    page: Page
    _: KW_ONLY
    of_node: bool = False
    """Its faults threaten every job on the node, whichever of them loses time now."""
    needs_load: bool = True
    """It can be ruled out for a job only while the job is busy."""
    tenant_safe: bool = False
    """Its sentences name only the job and the hardware, so a job's owner sees them in place of the page's words."""
    idles_gpus: bool = False
    """Its risks can idle a GPU though no loss is measured, so they suppress a `Finding.last_resort`."""
    in_job_log: bool = False
    """A job's log shows it for all of the job's nodes, so the log need not be among each node's files."""
    of_ranks: bool = False
    """It judges all the ranks of a job together, so `analyze` takes its coverage from the jobs, and not the nodes."""
    replicas_help: bool | None = None
    """Whether more replicas on this node would help a server that it stalls."""
    is_always_some: bool = False
    """Every job has some of it, even at its baseline. A server's latency must have risen at no higher load."""
    breaks: tuple[Literal["gpu", "network", "storage", "memory", "process"], ...] = ()
    """What its fault of a node can break for a job. `analyze` gives it as the cause of such a failure, or of a hang."""
    lowers: tuple[str, ...] = ("cpu",)
    """The dimensions of the node's headroom that its stalls reduce."""
    explains_wait: str | None = None
    """A field of `LedgerShares`. A comparison blames a change in it on the workload only if this case was checked."""
    on_cpu_frames: tuple[str, ...] = ()
    """Prefixes of the stack frames that a report marks as this case's in an on-CPU profile."""
    frames_by_subject: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """These replace `on_cpu_frames` for the verdicts with a certain subject."""
    off_cpu_frames: tuple[str, ...] = ()
    """Prefixes of the stack frames that a report marks for its stalls in an off-CPU profile."""
    culprit_kind: Literal["process", "function"] | None = None
    """What `Finding.culprit` names, if a report should mark that in an on-CPU profile."""
    cause: Callable[[Verdict], str] | None = None
    """Names a verdict's cause in a phrase with no tense, such as `a slow disk (nvme0n1)`, for a report's sentences.

    It may use only what stored verdicts have too. Verdicts with the same phrase share one card in a report.
    """
    event: Literal["hang", "crash"] | None = None
    """What has happened to the job, if it is not only slowed or at risk. A crash's summary is in the past tense."""


def fact(name: str, value: float | str, unit: str, source: str) -> Evidence:
    """Returns a piece of evidence, with a fraction cut to four digits."""
    if isinstance(value, bool):  # it would be written as true or false, which no reader of a verdict accepts
        value = int(value)
    return Evidence(name, float(f"{value:.4g}") if isinstance(value, float) else value, unit, source)
