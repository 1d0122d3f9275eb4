"""Decides whether a server's latency has risen well over its baseline, beyond chance and for long enough.

A queue that is near its capacity has long slow spells by chance. So a rise for which nothing else speaks needs much
more evidence than one that comes with more load, or longer replies.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from stallwatch.analyzers.serving.baseline import Baseline, work_s
from stallwatch.analyzers.serving.course import NOW_REQUESTS, NOW_S, Course, is_raised
from stallwatch.analyzers.serving.totals import Totals, latest_of, pooled
from stallwatch.analyzers.serving.workload import SURE, SURE_LOAD, Growth, clients_of, growth_of, growths_of

# A rise has to show in each of so many parts of its time, and in so many requests.
PARTS, LEAST_REQUESTS = 4, 12
# With fewer requests there is no p99 to speak of.
TAIL_REQUESTS = 150
# A baseline of fewer may not have met the rare long requests, so a p99 with no cause must rise so much further.
KNOWN_TAIL_REQUESTS, FAR_TAIL = 1000, 3.0
# In standard errors: the rise that is needed with a sure cause, with more work for each request, and with neither.
WITH_CAUSE, WITH_WORK, ALONE = 2.0, 3.0, 6.0
# Factors of the work for each request: one that counts, and one that a few giant requests do not reach.
MORE_WORK, PLAIN_WORK = 1.25, 1.5
# No queue forms by chance if arrivals are less bursty than this, and the logarithms of the times vary by less.
RANDOM, EVEN = 0.3, 0.3
# A spell of chance lasts for fewer multiples of its latency than the first, and seldom raises that by the second.
LONG_SPELL, DEEP_SPELL = 50.0, 12.0
# Requests come in bursts if their number in a tick varies so many times as much as by chance, and as it used to.
BURSTY = 3.5
CLIMBING, ANSWERED_SHARE = 1.2, 0.95


class Thresholds(NamedTuple):
    """Holds the factors by which the p50 or the p99 must have risen, and for how long."""

    p50: float
    p99: float
    lasts_s: float
    unexplained: float = 1.0
    """The least factor for a rise with no known cause."""


class Rise(NamedTuple):
    """Describes a lasting rise of a server's latency."""

    since: float
    totals: Totals
    growths: list[Growth]
    """What the clients ask more of, the largest rise first."""


def _p50_factor(baseline: Baseline, totals: Totals) -> float:
    """Returns how much the median has risen. That of a mix of two kinds jumps by chance, so the rest has to follow."""
    typical = math.exp(totals.log_mean - baseline.log_latency.mean)
    return min((totals.quantile_s(0.5) or 0.0) / baseline.p50_s, typical**1.5)


def _has_tail(baseline: Baseline, totals: Totals, factor: float) -> bool:
    return 100 * totals.count_over(factor * baseline.p99_s) >= max(1, totals.count)


def _errors(baseline: Baseline, parts: list[Totals], p50: float, p99: float) -> float:
    """Returns the rise in standard errors, or 0 unless the p50 or the p99 is up by its factor, and in every part."""
    whole, usual, found = pooled(parts), baseline.log_latency, 0.0
    if _p50_factor(baseline, whole) >= p50 and all(_p50_factor(baseline, one) >= math.sqrt(p50) for one in parts):
        found = (whole.log_mean - usual.mean) / max(usual.error(whole.count), 0.005)
    has_tails = min(whole.count, baseline.totals.count) >= TAIL_REQUESTS and _has_tail(baseline, whole, p99)
    if has_tails and all(_has_tail(baseline, one, math.sqrt(p99)) for one in parts):
        found = max(found, *(_tail_errors(baseline, whole, factor * baseline.p99_s) for factor in (1.0, p99)))
    return found


def _tail_errors(baseline: Baseline, now: Totals, seconds: float) -> float:
    """Compares the shares of the requests that took longer than this. The root of a share has a known variance."""
    before = baseline.totals
    rise = math.sqrt(now.count_over(seconds) / now.count) - math.sqrt((before.count_over(seconds) + 0.5) / before.count)
    return 2 * rise / (_clumping(baseline) * math.sqrt(1 / now.count + 1 / before.count))


def _clumping(baseline: Baseline) -> float:
    """Returns how much more the means of its requests vary than if each were independent of the others."""
    return max(1.0, baseline.log_latency.spread / max(baseline.log_spread, 0.05))


def _come_in_bursts(baseline: Baseline, now: Totals) -> bool:
    per_tick = now.started / now.in_flight.total()
    is_uneven = now.burstiness > max(BURSTY, BURSTY * baseline.totals.burstiness, per_tick / 4)
    return is_uneven and not clients_of(now)


def _in_parts(blocks: list[Totals]) -> list[Totals]:
    cuts = sorted({len(blocks) * part // PARTS for part in range(PARTS + 1)})
    return [pooled(blocks[start:end]) for start, end in pairwise(cuts)]


def _stretches(run: list[Totals], lasts_s: float) -> Iterator[list[Totals]]:
    """Yields ever longer ends of a run of blocks, each in `PARTS` parts. A slight rise needs a longer one to show."""
    size = max(PARTS, len(latest_of(run, lasts_s, LEAST_REQUESTS)))
    if sum(one.span_s for one in run) < lasts_s:
        return
    while size <= len(run):
        yield _in_parts(run[-size:])
        size = min(2 * size, len(run)) if size < len(run) else size + 1


def _run_of(course: Course, baseline: Baseline) -> list[Totals]:
    first = next((index for index, one in enumerate(course.held) if is_raised(baseline, one)), len(course.held))
    return [] if course.is_idle else course.held[first:]


def new_rise(course: Course, least: Thresholds, *, has_cause: bool = False) -> Rise | None:
    """Returns the rise, if it is enough to open a verdict. `has_cause` says that the server itself shows a reason."""
    if (baseline := course.baseline) is None:
        return None
    run = _run_of(course, baseline)
    for parts in _stretches(run, least.lasts_s):
        whole, errors = pooled(parts), _errors(baseline, parts, least.p50, least.p99)
        if not errors or _come_in_bursts(baseline, whole):
            continue
        growths = growths_of(baseline, *parts)
        is_sure = has_cause or any(one.errors >= (SURE_LOAD if one.is_load else SURE) for one in growths)
        if errors * _clumping(baseline) >= WITH_CAUSE if is_sure else _stands_alone(baseline, run, parts, least):
            return Rise(run[0].end - run[0].span_s, whole, growths)
    return None


def _stands_alone(baseline: Baseline, run: list[Totals], parts: list[Totals], least: Thresholds) -> bool:
    """Tells whether a rise with no sure cause is more than a queue's slow spell, a burst's backlog or slower cores."""
    whole, factors = pooled(run), (max(least.p50, least.unexplained), max(least.p99, least.unexplained))
    if baseline.totals.count < KNOWN_TAIL_REQUESTS:
        factors = factors[0], FAR_TAIL * factors[1]
    if _come_in_bursts(baseline, whole):
        return False
    errors, work = _errors(baseline, parts, *factors), growth_of("work", baseline.work_s, work_s, parts)
    at_random = max(baseline.totals.burstiness, whole.burstiness) > RANDOM and not clients_of(whole)
    may_queue = at_random or baseline.log_spread > EVEN
    has_outlasted = whole.span_s >= LONG_SPELL * min(whole.mean_s, DEEP_SPELL * baseline.mean_s)
    if work.errors >= SURE and work.now >= MORE_WORK * work.before:
        is_slight = whole.mean_s < 2 * least.unexplained * baseline.mean_s
        may_be_cores = is_slight and work.now < least.unexplained * work.before
        is_plain = not at_random or (work.now >= PLAIN_WORK * work.before and work.errors >= 2 * SURE)
        return errors >= WITH_WORK and not may_be_cores and (is_plain or has_outlasted)
    is_long = has_outlasted and whole.span_s >= LONG_SPELL * baseline.mean_s * (1 + _clumping(baseline) ** 2)
    return errors >= ALONE and (is_long or not may_queue)


def lasting_rise(course: Course, least: Thresholds) -> Rise | None:
    """Returns the rise of an open verdict, for as long as half of the threshold is left of it."""
    if (baseline := course.baseline) is None or not (run := _run_of(course, baseline)):
        return None
    now = pooled(latest_of(course.held, NOW_S, NOW_REQUESTS))
    if _p50_factor(baseline, now) < math.sqrt(least.p50) and not _has_tail(baseline, now, math.sqrt(least.p99)):
        return None
    parts = _in_parts(latest_of(run, least.lasts_s, 10 * LEAST_REQUESTS))
    return Rise(run[0].end - run[0].span_s, pooled(parts), growths_of(baseline, *parts))


def is_overloaded(course: Course) -> bool:
    """Tells whether a server fails to keep up: its latency still climbs, or its requests are refused or given up."""
    parts = _in_parts(course.held)
    climbs = parts[-1].mean_s > CLIMBING * parts[len(parts) // 2 - 1].mean_s
    return climbs or parts[-1].count < ANSWERED_SHARE * parts[-1].started
