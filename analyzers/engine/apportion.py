"""Scales the losses of one job so that together they fit into its time.

Each case estimates its loss as if its cause were the only one.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from stallwatch.analyzers.case import Finding, Outcome, symptom_of
from stallwatch.analyzers.gpu_idle import most_lost_share, overlap_of, read_idle_share
from stallwatch.analyzers.loss import Interval, Loss
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job

# A finding with `rest_of` is kept only if what the causes leave of it is this much of the time, and of its estimate.
MIN_REST_SHARE, MIN_REST_OF_ESTIMATE = 0.1, 0.25


class Stall(NamedTuple):
    """Holds a finding that has a loss, with its case."""

    case: str
    finding: Finding
    loss: Loss


def stalls_by_job(outcomes: Mapping[str, Outcome]) -> dict[str, list[Stall]]:
    """Returns the stalls of each job. A hang takes all of its job's time, so it is left out."""
    by_job: defaultdict[str, list[Stall]] = defaultdict(list)
    for case, outcome in outcomes.items():
        for finding in outcome if isinstance(outcome, list) else ():
            if finding.job and finding.loss and not finding.halts:
                by_job[finding.job.id].append(Stall(case, finding, finding.loss))
    return by_job


def with_finding(outcome: Outcome, old: Finding, new: Finding | None) -> list[Finding]:
    """Returns a case's findings with one of them replaced, or left out."""
    others = [one for one in outcome if one is not old] if isinstance(outcome, list) else []
    return [*others, new] if new else others


def apportion_loss(window: Window, outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    """Returns the outcomes with each job's losses fitted together. A case that has nothing left becomes a symptom.

    The losses that steps or requests measure are left to `progress.py` and `requests.py`.
    """
    shared = dict(outcomes)
    for stalls in stalls_by_job(outcomes).values():
        estimates = [one for one in stalls if not (one.finding.is_slowdown or one.finding.in_pauses)]
        if len(estimates) < 2:
            continue
        estimates.sort(key=lambda estimate: (None, "loaders", "ranks", "gpu").index(estimate.finding.rest_of))
        fitted = _fit(window, [(finding, loss) for _, finding, loss in estimates])
        for (case, finding, _), loss in zip(estimates, fitted, strict=True):
            kept = with_finding(shared[case], finding, replace(finding, loss=loss) if loss else None)
            shared[case] = kept or symptom_of(estimates[0].case)
    return shared


def _fit(window: Window, estimates: list[tuple[Finding, Loss]]) -> list[Loss | None]:
    """Fits the causes, then gives each `rest_of` finding what they leave, or None if they explain it."""
    causes = _scaled(window, [loss for finding, loss in estimates if not finding.rest_of])
    fitted: list[Loss | None] = [*causes]
    for finding, loss in estimates[len(causes) :]:
        earlier = list(filter(None, fitted))
        left = tuple(_rest(window, finding, one, earlier) if one.lost_s else one for one in loss.intervals)
        # A sampled cause reads too high in some intervals and too low in others. That cancels out only in the sum.
        share = replace(loss, intervals=left).share
        if share < loss.share and share < max(MIN_REST_SHARE, MIN_REST_OF_ESTIMATE * loss.share):
            fitted.append(None)
        else:
            rest = replace(loss, intervals=tuple(one._replace(lost_s=max(0.0, one.lost_s)) for one in left))
            fitted.append(rest.scaled(share / rest.share) if share < rest.share else rest)
    return fitted


def _at(losses: list[Loss], end: float) -> list[Interval]:
    """Returns each loss's interval nearest to `end`. A loss that starts later is taken to have been as at its start."""
    return [min(loss.intervals, key=lambda one: abs(one.end - end)) for loss in losses]


def _scaled(window: Window, losses: list[Loss]) -> list[Loss]:
    """Scales the losses down to fit first into the wait for data loaders, then into the most that the job can lose."""

    def fit(interval: Interval, job: Job, clock: float) -> Interval:
        others = _at(losses, interval.end)
        waited_s, via_loaders_s = max(one.waited_s for one in others), sum(one.via_loaders_s for one in others)
        fed = waited_s / via_loaders_s if via_loaders_s > waited_s else 1.0
        total = sum((one.lost_s - one.via_loaders_s * (1 - fed)) / one.span_s for one in others if one.lost_s)
        most_share = 1.0 if job.serves else most_lost_share(window, job, clock, total, overlap_of(window, job))
        whole = most_share / total if total > most_share else 1.0
        lost_s = whole * (interval.lost_s - interval.via_loaders_s * (1 - fed))
        return interval._replace(lost_s=lost_s, via_loaders_s=whole * fed * interval.via_loaders_s)

    def fit_all(loss: Loss) -> Loss:
        latest = loss.threads[-1]
        return replace(loss, intervals=tuple(fit(one, latest.job, latest.clock) for one in loss.intervals))

    return list(map(fit_all, losses))


def _rest(window: Window, finding: Finding, interval: Interval, earlier: list[Loss]) -> Interval:
    """Returns the part of an interval's loss that the `earlier` losses do not explain. It may be negative."""
    others = _at(earlier, interval.end)
    taken_s = interval.span_s * sum(one.lost_s / one.span_s for one in others if one.lost_s)
    if finding.rest_of == "loaders":
        unexplained_s = max(0.0, interval.waited_s - sum(one.via_loaders_s for one in others))
        left_s = min(
            interval.lost_s - interval.via_loaders_s + min(interval.via_loaders_s, unexplained_s),
            interval.span_s - taken_s,
        )
    elif finding.rest_of == "gpu" and finding.job:
        left_s = interval.span_s * (read_idle_share(window, finding.job, interval.end) or 0.0) - taken_s
    else:
        left_s = interval.lost_s - taken_s
    return interval._replace(lost_s=min(interval.lost_s, left_s))
