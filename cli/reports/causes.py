"""Groups verdicts by their cause, so that a report has one card for each.

One cause has many verdicts if it returns after a while, outlasts a restart of the daemon, or hits several jobs.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stallwatch.analyzers.registry import CASES
from stallwatch.schema.history import VerdictSpan
from stallwatch.schema.verdicts import Verdict, unix_time

# In the order of causes, a hang or a crash counts as at least this loss, since the job has to start again.
RESTART_S = 600.0
# Verdicts on one job that follow each other within this time can be parts of one hang or crash.
ONE_EVENT_S = 45.0
WHOLE_JOB = "job"
"""The subject of a verdict that is about no one part of its job."""
_KINDS = ("stall", "risk", "note")
_NAMES_AND_FIGURES = re.compile(r"`[^`]*`|\S*\d\S*")


def phrase_of(verdict: Verdict) -> str:
    """Names a verdict's cause with no tense. The history may be another version's, with a case that this one lacks."""
    case = CASES.get(verdict.case)
    phrase = case.cause(verdict) if case and case.cause else f"a case of {verdict.case} ({verdict.subject})"
    return phrase.removesuffix(f" ({WHOLE_JOB})")


def event_of(verdict: Verdict) -> str | None:
    """Returns `hang` or `crash` if a verdict tells of one."""
    case = CASES.get(verdict.case)
    return case.event if case and verdict.kind != "note" else None


@dataclass(frozen=True)
class Loss:
    """Holds lost time, and what it is worth where that is known."""

    seconds: float = 0.0
    gpu_hours: float = 0.0
    money: float = 0.0

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(self.seconds + other.seconds, self.gpu_hours + other.gpu_hours, self.money + other.money)


def loss_of(verdict: Verdict, span: VerdictSpan | None) -> Loss:
    """Returns what a verdict cost within the period of `span`, or with no span, in all."""
    lost = verdict.lost
    gpu_hours, money = (lost.gpu_hours or 0.0, lost.money or 0.0) if lost else (0.0, 0.0)
    if span is None:
        return Loss(lost.seconds if lost else 0.0, gpu_hours, money)
    hours_within = span.lost_gpu_s / 3600
    return Loss(span.lost_s, hours_within, money * hours_within / gpu_hours if gpu_hours else 0.0)


@dataclass(frozen=True)
class Cause:
    """Holds the verdicts on one cause, and what they cost in the report's period."""

    verdicts: Sequence[Verdict]
    """The one that tells most comes first."""
    loss: Loss
    companions: Sequence[Verdict] = ()
    """Verdicts of other cases that belong to its hang or crash."""

    @property
    def all_verdicts(self) -> list[Verdict]:
        return [*self.verdicts, *self.companions]

    @property
    def lead(self) -> Verdict:
        return self.verdicts[0]

    @property
    def jobs(self) -> list[str]:
        return list(dict.fromkeys(verdict.job for verdict in self.verdicts if verdict.job))


def _identity(verdict: Verdict) -> tuple[object, ...]:
    """Returns what is equal in the verdicts on one cause.

    That is its phrase. If the phrase names no culprit or subject and the fault is a job's own, each job has its own.
    """
    phrase = phrase_of(verdict)
    is_named = any(name and name != WHOLE_JOB and name in phrase for name in (verdict.culprit, verdict.subject))
    whose = verdict.job if verdict.owner == "job" and not is_named else None
    return verdict.case, phrase, whose, verdict.silenced is None


def _by_identity(verdicts: Iterable[Verdict]) -> list[list[Verdict]]:
    """Groups verdicts. Risks with no stall among them stay apart if they need different remedies, as two Xids may."""
    alike: defaultdict[tuple[object, ...], list[Verdict]] = defaultdict(list)
    for verdict in verdicts:
        alike[_identity(verdict)].append(verdict)
    groups: defaultdict[tuple[object, ...], list[Verdict]] = defaultdict(list)
    for identity, members in alike.items():
        stall_remedies = {_NAMES_AND_FIGURES.sub("", one.remedy) for one in members if one.lost}
        for verdict in members:
            remedy = _NAMES_AND_FIGURES.sub("", verdict.remedy)
            groups[identity, None if remedy in stall_remedies else remedy].append(verdict)
    return list(groups.values())


def _belongs_to(verdict: Verdict, event: Verdict) -> bool:
    """Tells whether a verdict is a part of its job's hang or crash.

    A rank that hangs is a straggler at first, one that the OOM killer ends is also short of memory, and a hang ends in
    a crash when a collective times out.
    """
    lead_s = unix_time(event.since) - unix_time(verdict.since)
    if event_of(verdict) == "crash" and event_of(event) == "hang":
        return lead_s <= 0 and (not event.until or unix_time(verdict.since) - unix_time(event.until) <= ONE_EVENT_S)
    is_same_fault = verdict.owner == "job" and bool(verdict.ranks) and event.ranks in (verdict.ranks, ())
    return not event_of(verdict) and is_same_fault and abs(lead_s) <= ONE_EVENT_S


def _companions(verdicts: Sequence[Verdict]) -> dict[str, list[Verdict]]:
    """Returns the verdicts that belong to a hang or a crash, by that one's id."""
    events: defaultdict[str | None, list[Verdict]] = defaultdict(list)
    for verdict in (one for one in verdicts if one.job and event_of(one)):
        events[verdict.job].append(verdict)
    whole = {one.id: event for one in verdicts for event in events.get(one.job, ()) if _belongs_to(one, event)}
    companions: defaultdict[str, list[Verdict]] = defaultdict(list)
    for verdict in (one for one in verdicts if one.id in whole):
        event = whole[verdict.id]
        companions[whole.get(event.id, event).id].append(verdict)
    return dict(companions)


def _is_ongoing(verdict: Verdict) -> bool:
    return verdict.state == "open" and event_of(verdict) != "crash"


def causes_of(verdicts: Sequence[Verdict], spans: Mapping[str, VerdictSpan], *, of_files: bool = False) -> list[Cause]:
    """Returns the causes behind these verdicts, the worst first, and then any others that are not over.

    Verdicts from files are not grouped: each has evidence of its own, and they are already in the order of the story.
    """
    losses = {verdict.id: loss_of(verdict, spans.get(verdict.id)) for verdict in verdicts}
    if of_files:
        causes = [Cause([verdict], loss_of(verdict, None)) for verdict in verdicts]
        return sorted(causes, key=lambda one: (not one.lead.alarming, not one.lead.drain, _KINDS.index(one.lead.kind)))

    def telling(verdict: Verdict) -> tuple[object, ...]:
        worth = (_KINDS.index(verdict.kind), -losses[verdict.id].seconds, -unix_time(verdict.since))
        return not verdict.drain, verdict.state == "closed", worth

    companions, causes = _companions(verdicts), []
    taken = {verdict.id for some in companions.values() for verdict in some}
    for group in _by_identity(one for one in verdicts if one.id not in taken):
        others = [verdict for one in group for verdict in companions.get(one.id, ())]
        loss = sum((losses[one.id] for one in (*group, *others)), Loss())
        causes.append(Cause(sorted(group, key=telling), loss, others))
    # Time with GPUs weighs by their number. A crash has no measured loss, so it is taken to be of the largest job.
    most_gpus = max((3600 * one.gpu_hours / one.seconds for one in losses.values() if one.seconds), default=0.0)

    def severity(cause: Cause) -> tuple[object, ...]:
        least_s = RESTART_S if event_of(cause.lead) else 0.0
        kind = 0 if least_s or cause.loss.seconds else _KINDS.index(cause.lead.kind)
        cost = (-max(3600 * cause.loss.gpu_hours, least_s * most_gpus), -max(cause.loss.seconds, least_s))
        return not cause.lead.alarming, not cause.lead.drain, kind, cost, -cause.loss.seconds, cause.lead.since

    causes.sort(key=severity)
    return causes[:1] + sorted(causes[1:], key=lambda one: not (one.lead.alarming and _is_ongoing(one.lead)))
