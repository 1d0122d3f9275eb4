"""Joins each job's stalls with its steps: the stated losses fit into the measured slowdown, and show the step times."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from msgspec import structs

from stallwatch.analyzers.case import Finding, Outcome, fact, symptom_of
from stallwatch.analyzers.engine.apportion import Stall, stalls_by_job, with_finding
from stallwatch.analyzers.loss import Loss
from stallwatch.analyzers.queries import core_speed
from stallwatch.analyzers.queries.steps import Stretch, change_of, steps_of, stretches_of, times_of
from stallwatch.analyzers.registry import CASES
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, JobSteps, Steps
from stallwatch.schema.steps import StepChange

# Stalls that follow each other within this time are one stretch of trouble.
SAME_TROUBLE_S = 10.0
# Chance may put the measured slowdown this far under the true one before a loss is allowed to exceed it.
IGNORED_ERROR = 0.02
# Steps that are this much faster than their baseline show that it no longer holds.
STALE_SHARE = 0.05
# Of a cause that every job has some of, up to this share may have gone unreported while the baseline was learnt.
UNNOTICED_SHARE = 0.25
SOURCE = "step marks"


@dataclass
class _Trouble:
    """Remembers since when a job has had stalls with a cause, and how much of its time those took lately."""

    since: float = 0.0
    until: float = -1e18
    explained: deque[tuple[float, float, str]] = field(default_factory=lambda: deque(maxlen=256))
    """The clock, the share, and the case with the largest part."""


@dataclass
class _Cleared:
    """Remembers which cases have found a job free of their stall at the pace of its baseline.

    A case may need long to find a stall. Unless it has first ruled that out for as long as it then measured it, the
    stall may be a part of the baseline.
    """

    baseline_s: float = math.inf
    learnt_at: float = math.inf
    since: dict[str, float] = field(default_factory=dict)
    """By case, the clock at which it first ruled its stall out while the job trained."""
    is_new: dict[str, bool] = field(default_factory=dict)
    """By case, whether the stall that it found began after the baseline was learnt."""

    def note(self, steps: JobSteps, outcomes: Mapping[str, Outcome], stalls: Sequence[Stall], clock: float) -> None:
        paces = [rank.baseline.pace.mean_s for rank in steps.ranks if rank.baseline and rank.baseline.healthy]
        if not any(rank.blocks for rank in steps.ranks):
            return
        if paces and fmean(paces) < (1 - STALE_SHARE) * self.baseline_s:  # a stall that was a part of it has gone
            self.baseline_s, self.learnt_at, self.is_new = fmean(paces), clock, {}
        for case in outcomes.keys() - self.since.keys() - {stall.case for stall in stalls}:
            if isinstance(outcomes[case], list):
                self.since[case] = clock

    def began_later(self, stall: Stall, measured: float) -> bool:
        ruled_out_at = self.since.get(stall.case, math.inf) + stall.loss.span_s
        was_ruled_out = max(ruled_out_at, self.learnt_at) <= _start_of(stall.loss)
        may_be_old = CASES[stall.case].is_always_some and stall.loss.share < UNNOTICED_SHARE
        is_new = not may_be_old and (was_ruled_out or 2 * measured >= stall.loss.share)
        return self.is_new.setdefault(stall.case, is_new)


def join_progress(window: Window, outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    """Returns the outcomes with each stall fitted to its job's steps, where those are known."""
    joined, by_job = dict(outcomes), stalls_by_job(outcomes)
    if sample := window.latest(Steps):
        for one in sample.jobs:
            window.learnt(one.id, "cleared", _Cleared).note(one, outcomes, by_job.get(one.id, ()), sample.clock)
    for stalls in by_job.values():
        job = stalls[0].finding.job
        if job and (steps := steps_of(window, job)) and any(rank.counted_by for rank in steps.ranks):
            slowdown = next((one for one in stalls if one.finding.rest_of == "steps"), None)
            others = [one for one in stalls if one is not slowdown]
            explained = _fit_causes(window, job, others, slowdown.loss.share if slowdown else 0.0, joined)
            if slowdown:
                _keep_the_rest(window, job, slowdown, explained, joined)
    return joined


def _start_of(loss: Loss) -> float:
    return loss.intervals[0].end - loss.intervals[0].span_s


def _trouble(window: Window, job: Job) -> _Trouble:
    return window.learnt(job.id, "trouble", _Trouble)


def _fit_causes(window: Window, job: Job, stalls: list[Stall], slowdown: float, outcomes: dict[str, Outcome]) -> float:
    """Caps the stalls and adds their step times, in `outcomes`. Returns the share of the time that they explain."""
    if not stalls:
        return 0.0
    causes = [stall for stall in stalls if not stall.finding.in_pauses]
    trouble, now = _trouble(window, job), stalls[0].loss.intervals[-1].end
    start = min(_start_of(stall.loss) for stall in causes) if causes else now - SAME_TROUBLE_S
    if causes:
        trouble.since = min(trouble.since, start) if start - trouble.until < SAME_TROUBLE_S else start
        trouble.until = now
    stretches = stretches_of(window, job, start, trouble.since if causes else 0.0)
    measured, error = _measured_share(job, stretches)
    if (steps := steps_of(window, job)) and core_speed.follows_core_speed(job, steps):
        error = max(error, core_speed.LEAST_ERROR)
    cleared = window.learnt(job.id, "cleared", _Cleared)
    capped = [stall for stall in causes if measured is not None and cleared.began_later(stall, measured)]
    is_hidden = measured is not None and measured + 2 * error < window.min_loss_share
    most = max(window.min_loss_share, (measured or 0.0) + max(0.0, error - IGNORED_ERROR))
    factor = most / max(most, sum(stall.loss.share for stall in capped)) if most else 0.0
    explained = sum(stall.loss.share * (factor if stall in capped else 1.0) for stall in causes)
    unexplained = None if measured is None else round(max(0.0, measured - explained), 3)
    largest = max(causes, key=lambda stall: stall.loss.share, default=None)
    for stall in stalls:
        finding: Finding | None = stall.finding
        if stall in capped and is_hidden and not CASES[stall.case].of_node:
            finding = None
        elif stretches and stall.finding.in_pauses:
            finding = _with_steps(stall.finding, times_of(stretches))
        elif stretches:
            change = _change_by(
                window, job, stretches, stall, takes_most=stall is largest and 2 * explained >= slowdown
            )
            loss = stall.loss.scaled(factor) if stall in capped else stall.loss
            finding = _with_steps(
                replace(stall.finding, loss=loss), structs.replace(change, unexplained_share=unexplained)
            )
        outcomes[stall.case] = with_finding(outcomes[stall.case], stall.finding, finding)
    if largest and not is_hidden:
        trouble.explained.append((now, explained, largest.case))
    return 0.0 if is_hidden else explained


def _change_by(window: Window, job: Job, stretches: Sequence[Stretch], stall: Stall, *, takes_most: bool) -> StepChange:
    """Returns what grew if the stall takes most of the time, or falls on the ranks that grew. Else only the times."""
    if takes_most:
        return change_of(window, job, stretches, stall.finding.ranks)
    change = change_of(window, job, stretches)
    blamed = stall.finding.ranks or [thread.owning_rank.rank for thread in stall.loss.threads]
    return change if change.ranks and all(rank in change.ranks for rank in blamed) else times_of(stretches)


def _measured_share(job: Job, stretches: Sequence[Stretch]) -> tuple[float | None, float]:
    """Returns the share of its time that a job loses against a healthy baseline, if it has one, and the error."""
    known = [(one, one.rank.baseline) for one in stretches if one.rank.baseline and one.rank.baseline.healthy]
    is_of_whole_job = any(one.rank.counted_by == "output" for one, _ in known)
    if len(known) < len(job.ranks) and not is_of_whole_job:
        return None, 0.0
    share = fmean(one.lost_share(baseline) for one, baseline in known)
    error = fmean(one.error(baseline) for one, baseline in known)
    return None if share < -STALE_SHARE - 2 * error else share, error


def _with_steps(finding: Finding, change: StepChange) -> Finding:
    times = (("a step takes", change.now_s), ("a step took, at the baseline", change.before_s))
    facts = (fact(name, 1000 * seconds, "ms", SOURCE) for name, seconds in times if seconds)
    return replace(finding, steps=change, evidence=(*finding.evidence, *facts))


def _keep_the_rest(window: Window, job: Job, stall: Stall, explained: float, outcomes: dict[str, Outcome]) -> None:
    """Leaves a slowdown only what no cause explains, and drops it if that is under half.

    Steps are judged in blocks, which still show a cause for a while after it has gone.
    """
    steps, slowdown = steps_of(window, job), stall.loss.share
    since = min(block.end - block.training_s for rank in (steps.ranks if steps else ()) for block in rank.blocks[-3:])
    lately = [row for row in _trouble(window, job).explained if row[0] >= since - SAME_TROUBLE_S]
    _, most, cause = max(lately, key=lambda row: row[1], default=(0.0, 0.0, ""))
    rest: Finding | None = None
    if 2 * most < slowdown and slowdown - explained >= window.min_loss_share and stall.finding.steps:
        change = structs.replace(stall.finding.steps, unexplained_share=round(slowdown - explained, 3))
        rest = _with_steps(replace(stall.finding, loss=stall.loss.scaled(1 - explained / slowdown)), change)
    others = with_finding(outcomes[stall.case], stall.finding, rest)
    outcomes[stall.case] = others or (symptom_of(cause) if explained else [])
