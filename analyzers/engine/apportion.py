"""Each case prices its cause as if it were the only one. This makes the shares of one job fit into its time."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from stallwatch.analyzers.case import Finding, Outcome, symptom_of
from stallwatch.analyzers.loss import Interval, Loss, most_to_lose_s
from stallwatch.analyzers.window import Window

# What is left of such a finding beside a cause must be this much of the time, and of what it claimed.
MIN_REST_SHARE, MIN_REST_OF_CLAIM = 0.1, 0.25


def apportion_loss(window: Window, outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    by_job: defaultdict[str, list[tuple[str, Finding, Loss]]] = defaultdict(list)
    for case, outcome in outcomes.items():
        for finding in outcome if isinstance(outcome, list) else ():
            if finding.job and finding.loss:
                by_job[finding.job.id].append((case, finding, finding.loss))
    shared = dict(outcomes)
    for claims in by_job.values():
        if len(claims) < 2:
            continue
        claims.sort(key=lambda claim: (None, "loaders", "ranks").index(claim[1].rest_of))
        fitted = _fit(window, [(finding, loss) for _, finding, loss in claims])
        for (case, finding, _), loss in zip(claims, fitted, strict=True):
            outcome = shared[case]
            others = [one for one in outcome if one is not finding] if isinstance(outcome, list) else []
            kept = [*others, replace(finding, loss=loss)] if loss else others
            shared[case] = kept or symptom_of(claims[0][0])
    return shared


def _fit(window: Window, claims: list[tuple[Finding, Loss]]) -> list[Loss | None]:
    causes = _scaled(window, [loss for finding, loss in claims if not finding.rest_of])
    fitted: list[Loss | None] = [*causes]
    for finding, loss in claims[len(causes) :]:
        earlier = list(filter(None, fitted))
        rest = replace(loss, intervals=tuple(_rest(finding, one, earlier) for one in loss.intervals))
        explained = rest.share < loss.share and rest.share < max(MIN_REST_SHARE, MIN_REST_OF_CLAIM * loss.share)
        fitted.append(None if explained else rest)
    return fitted


def _at(losses: list[Loss], end: float) -> list[Interval]:
    """A loss that does not reach back so far is taken to have been as it was at its start."""
    return [min(loss.intervals, key=lambda one: abs(one.end - end)) for loss in losses]


def _scaled(window: Window, losses: list[Loss]) -> list[Loss]:
    def fit(interval: Interval, most_share: float) -> Interval:
        others = _at(losses, interval.end)
        waited_s, fed_s = max(one.waited_s for one in others), sum(one.fed_s for one in others)
        fed = waited_s / fed_s if fed_s > waited_s else 1.0
        total = sum((one.lost_s - one.fed_s * (1 - fed)) / one.span_s for one in others if one.lost_s)
        whole = most_share / total if total > most_share else 1.0
        lost_s = whole * (interval.lost_s - interval.fed_s * (1 - fed))
        return interval._replace(lost_s=lost_s, fed_s=whole * fed * interval.fed_s)

    def most_share(loss: Loss) -> float:
        return most_to_lose_s(window, loss.turns[-1]) / loss.turns[-1].ledger.wall_s

    return [replace(loss, intervals=tuple(fit(one, most_share(loss)) for one in loss.intervals)) for loss in losses]


def _rest(finding: Finding, interval: Interval, earlier: list[Loss]) -> Interval:
    others = _at(earlier, interval.end)
    taken_s = interval.span_s * sum(one.lost_s / one.span_s for one in others if one.lost_s)
    if finding.rest_of == "loaders":
        unexplained_s = max(0.0, interval.waited_s - sum(one.fed_s for one in others))
        left_s = min(interval.lost_s - interval.fed_s + min(interval.fed_s, unexplained_s), interval.span_s - taken_s)
    else:
        left_s = interval.lost_s - taken_s
    return interval._replace(lost_s=max(0.0, min(interval.lost_s, left_s)))
