"""Decides whether a server's latency has risen well over its baseline, beyond chance and for long enough.

A queue that is near its capacity has long slow spells by chance, so its latency alone proves little. A rise counts
when something that drives the queue has changed too: the arrivals, the size of the requests, or the server's speed.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from stallwatch.analyzers.serving.baseline import Baseline
from stallwatch.analyzers.serving.course import Course, is_raised
from stallwatch.analyzers.serving.drivers import Drivers
from stallwatch.analyzers.serving.totals import Totals, latest_of, pooled
from stallwatch.analyzers.serving.workload import Growth, clients_of

# A rise has to show in each of so many parts of its time, and in so many requests.
PARTS, LEAST_REQUESTS = 4, 12
# With fewer requests there is no p99 to speak of.
TAIL_REQUESTS = 150
# A baseline of fewer may not have met the rare long requests, so a p99 with no cause must rise so much further.
KNOWN_TAIL_REQUESTS, FAR_TAIL = 1000, 3.0
# In standard errors: the rise that is needed beside a change in what drives the queue, and with none.
WITH_CAUSE, ALONE = 2.0, 6.0
# No queue forms by chance if arrivals are less bursty than this, and the logarithms of the times vary by less.
RANDOM, EVEN = 0.3, 0.3
# A spell of chance lasts for fewer multiples of its latency than the first, and seldom raises that by the second.
LONG_SPELL, DEEP_SPELL = 50.0, 12.0
# Requests come in bursts if their number in a tick varies so many times as much as by chance, and as it used to.
BURSTY = 3.5
# A stretch of blocks as short as this is tested so many times while they are all replaced.
SHORT_BLOCK_S, TESTS_PER_STRETCH = 5.0, 8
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


def _errors(baseline: Baseline, parts: list[Totals], whole: Totals, p50: float, p99: float) -> float:
    """Returns the rise in standard errors, or 0 unless the p50 or the p99 is up by its factor, and in every part."""
    usual, found = baseline.log_latency, 0.0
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
    per_tick = now.started / now.ticks
    is_uneven = now.burstiness > max(BURSTY, BURSTY * baseline.totals.burstiness, per_tick / 4)
    return is_uneven and not clients_of(now)


def _is_the_clients_own(baseline: Baseline, now: Totals) -> bool:
    """Tells whether most of a rise is time in which clients were slow to send requests, or to take replies."""
    usual = baseline.totals
    return now.client_s / now.count - usual.client_s / usual.count > max(0.0, now.mean_s - usual.mean_s) / 2


def _in_parts(blocks: list[Totals]) -> list[Totals]:
    cuts = sorted({len(blocks) * part // PARTS for part in range(PARTS + 1)})
    return [pooled(blocks[start:end]) for start, end in pairwise(cuts)]


def _stretches(run: list[Totals], lasts_s: float) -> Iterator[list[Totals]]:
    """Yields ever longer ends of a run of blocks. A slight rise needs a longer one to show."""
    size = max(PARTS, len(latest_of(run, lasts_s, LEAST_REQUESTS)))
    if sum(one.span_s for one in run) < lasts_s:
        return
    while size <= len(run):
        yield run[-size:]
        size = min(2 * size, len(run)) if size < len(run) else size + 1


def _is_due(course: Course, stretch: list[Totals]) -> bool:
    """Spaces the tests of a long stretch of short blocks, which cost much and change little with one more."""
    return stretch[-1].span_s > SHORT_BLOCK_S or course.blocks % max(1, len(stretch) // TESTS_PER_STRETCH) == 0


def _run_of(course: Course, baseline: Baseline) -> list[Totals]:
    first = next((index for index, one in enumerate(course.held) if is_raised(baseline, one)), len(course.held))
    return [] if course.is_idle else course.held[first:]


def new_rise(course: Course, least: Thresholds, *, has_cause: bool = False) -> Rise | None:
    """Returns the rise, if it is enough to open a verdict. `has_cause` says that the server itself shows a reason."""
    if (baseline := course.baseline) is None:
        return None
    run = _run_of(course, baseline)
    for stretch in _stretches(run, least.lasts_s):
        if not _is_due(course, stretch):
            continue
        parts = _in_parts(stretch)
        whole = pooled(parts)
        errors = _errors(baseline, parts, whole, least.p50, least.p99)
        if not errors or _come_in_bursts(baseline, whole) or _is_the_clients_own(baseline, whole):
            continue
        drivers = Drivers(baseline, course.learnt, course.held[: -len(run)], stretch)
        growths = drivers.growths(parts)
        if has_cause or any(one.is_sure for one in growths):
            counts = errors * _clumping(baseline) >= WITH_CAUSE
        else:
            counts = _stands_alone(baseline, pooled(run), parts, drivers, least)
        if counts:
            return Rise(run[0].end - run[0].span_s, whole, growths)
    return None


def _stands_alone(baseline: Baseline, run: Totals, parts: list[Totals], drivers: Drivers, least: Thresholds) -> bool:
    """Tells whether a rise with no sure cause is more than a queue's slow spell, a burst's backlog or slower cores."""
    p50, p99 = max(least.p50, least.unexplained), max(least.p99, least.unexplained)
    whole = pooled(parts)
    errors = _errors(baseline, parts, whole, p50, p99)
    if not errors or _come_in_bursts(baseline, run):
        return False
    if factor := drivers.slowdown():
        is_slight = whole.mean_s < 2 * least.unexplained * baseline.mean_s
        may_be_cores = is_slight and factor < least.unexplained
        return errors * _clumping(baseline) >= WITH_CAUSE and not may_be_cores
    if baseline.totals.count < KNOWN_TAIL_REQUESTS:
        errors = _errors(baseline, parts, whole, p50, FAR_TAIL * p99)
    at_random = max(baseline.totals.burstiness, run.burstiness) > RANDOM and not clients_of(run)
    may_queue = at_random or baseline.log_spread > EVEN
    spell_s = max(min(whole.mean_s, DEEP_SPELL * baseline.mean_s), baseline.mean_s * (1 + _clumping(baseline) ** 2))
    is_no_spell = whole.span_s >= LONG_SPELL * spell_s or not may_queue
    return errors >= ALONE and is_no_spell and drivers.is_surely_slower()


def lasting_rise(course: Course, least: Thresholds) -> Rise | None:
    """Returns the rise of an open verdict, for as long as half of the threshold is left of it."""
    if (baseline := course.baseline) is None or not (run := _run_of(course, baseline)):
        return None
    now = pooled(course.now(baseline))
    if _p50_factor(baseline, now) < math.sqrt(least.p50) and not _has_tail(baseline, now, math.sqrt(least.p99)):
        return None
    stretch = latest_of(run, least.lasts_s, 10 * LEAST_REQUESTS)
    parts = _in_parts(stretch)
    growths = Drivers(baseline, course.learnt, [], stretch).growths(parts)
    return Rise(run[0].end - run[0].span_s, pooled(parts), growths)


def is_overloaded(course: Course) -> bool:
    """Tells whether a server fails to keep up: its latency still climbs, or its requests are refused or given up."""
    parts = _in_parts(course.held)
    climbs = parts[-1].mean_s > CLIMBING * parts[len(parts) // 2 - 1].mean_s
    return climbs or parts[-1].count < ANSWERED_SHARE * parts[-1].started
