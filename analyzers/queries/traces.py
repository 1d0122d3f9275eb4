"""Measures shares of the steps' time in a job's traces, and finds the ranks that the others wait for."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from stallwatch.samples.traces import RankTrace, Traces, TraceStep, Use

# The steps of ranks in lockstep take equally long, but for the edges of their traces.
MAX_PACE_RATIO = 1.5
# Ranks whose time in collectives differs by less than this share of the steps' time are equal.
LEAST_LAG_SHARE = 0.05


class Cost(NamedTuple):
    """Holds what one cause takes of a rank's steps, or of the mean rank's."""

    seconds: float
    span_s: float
    steady_share: float
    """The share without the worst step. Where no steps are marked, that without the longest event."""

    @property
    def share(self) -> float:
        return self.seconds / self.span_s

    def recurs(self, least_share: float) -> bool:
        """Tells whether it reaches this share, and not only in one step."""
        return self.share >= least_share and self.steady_share >= least_share / 2


class Lag(NamedTuple):
    """Holds the ranks that come late to the collectives, and what that costs the others."""

    late: list[RankTrace]
    waiting: list[RankTrace]
    cost: Cost


def judged_ranks(traces: Traces) -> list[RankTrace]:
    return [rank for rank in traces.ranks if rank.steps]


def seconds_in(step: TraceStep, uses: tuple[Use, ...]) -> float:
    return sum(step.seconds.get(use, 0.0) for use in uses)


def _cost(rank: RankTrace, steps: Sequence[TraceStep], lost_s: Sequence[float], uses: tuple[Use, ...]) -> Cost:
    total_s, spans_s = sum(lost_s), [step.span_s for step in steps]
    if len(steps) > 1:
        worst = lost_s.index(max(lost_s))
        return Cost(total_s, sum(spans_s), (total_s - lost_s[worst]) / sum(spans_s[:worst] + spans_s[worst + 1 :]))
    once_s = 0.0 if rank.step_s else max((rank.sites[use].longest_s for use in uses if use in rank.sites), default=0.0)
    return Cost(total_s, spans_s[0], max(0.0, total_s - once_s) / spans_s[0])


def _mean(costs: Sequence[Cost]) -> Cost:
    span_s = fmean(one.span_s for one in costs)
    return Cost(span_s * fmean(one.share for one in costs), span_s, fmean(one.steady_share for one in costs))


def cost_of(ranks: Sequence[RankTrace], uses: tuple[Use, ...]) -> Cost:
    """Returns what these uses take of the mean rank's time."""
    return _mean([_cost(rank, rank.steps, [seconds_in(step, uses) for step in rank.steps], uses) for rank in ranks])


def peer_groups(traces: Traces) -> list[list[RankTrace]]:
    """Groups the ranks that make as many collectives a step, at one pace. The stages of a pipeline may differ."""
    alike: defaultdict[float, list[RankTrace]] = defaultdict(list)
    for rank in judged_ranks(traces):
        alike[median(step.collectives for step in rank.steps)].append(rank)
    groups = []
    for collectives, ranks in alike.items():
        common = _common_steps(ranks)
        # A first step begins with its rank's first kernel, which is later on a late rank.
        paces_s = [sum(step.span_s for step in steps[1:]) for steps in common]
        in_lockstep = collectives and common[0] and max(paces_s) <= MAX_PACE_RATIO * min(paces_s)
        groups += [ranks] if in_lockstep else [[rank] for rank in ranks]
    return groups


def _common_steps(ranks: Sequence[RankTrace]) -> list[list[TraceStep]]:
    """Returns, for each rank, the steps that all have. Steps with no number are counted from the end."""
    numbered = [
        {at if step.number is None else step.number: step for at, step in enumerate(rank.steps, -len(rank.steps))}
        for rank in ranks
    ]
    common = sorted(set(numbered[0]).intersection(*numbered))
    return [[steps[number] for number in common] for steps in numbered]


def _in_collectives_s(ranks: Sequence[RankTrace]) -> list[list[float]]:
    return [[step.seconds.get("communication", 0.0) for step in steps] for steps in _common_steps(ranks)]


def transfer_cost(peers: Sequence[RankTrace]) -> Cost:
    """Returns the exposed communication of the rank that has least in each step. The others' excess is a wait."""
    least_s = [min(step) for step in zip(*_in_collectives_s(peers), strict=True)]
    return _cost(peers[0], _common_steps(peers)[0], least_s, ("communication",))


def lag_among(peers: Sequence[RankTrace]) -> Lag | None:
    """Returns the ranks, at most half, that a clear step in the time in collectives divides from the others.

    A collective ends for all ranks together, so the one that comes last spends least time in it. That needs no common
    clock.
    """
    if len(peers) < 2:
        return None
    times_s, steps = _in_collectives_s(peers), _common_steps(peers)
    order = sorted(range(len(peers)), key=lambda at: sum(times_s[at]))
    rises = [sum(times_s[more]) - sum(times_s[less]) for less, more in pairwise(order)][: len(peers) // 2]
    late, waiting = order[: (count := rises.index(max(rises)) + 1)], order[count:]
    waits_s = [
        max(0.0, min(step[at] for at in waiting) - max(step[at] for at in late)) for step in zip(*times_s, strict=True)
    ]
    cost = _cost(peers[waiting[0]], steps[waiting[0]], waits_s, ("communication",))
    # Ranks that take turns cancel out in the totals.
    if min(cost.share, max(rises) / cost.span_s) < LEAST_LAG_SHARE:
        return None
    return Lag([peers[at] for at in sorted(late)], [peers[at] for at in sorted(waiting)], cost)
