"""Answers questions about servers: which jobs are, what their baselines are, and how their latency has changed."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stallwatch.analyzers.serving.baseline import Baseline
from stallwatch.analyzers.serving.course import Course
from stallwatch.analyzers.serving.totals import Totals, latest_of, pooled, totals_of
from stallwatch.analyzers.serving.workload import load_trend
from stallwatch.analyzers.window import Window
from stallwatch.samples.requests import JobRequests, Requests, ServerMetrics, ServerReading
from stallwatch.schema.requests import LatencyChange

# A change is described from the requests of at most this time, or from more if they are fewer than this.
DESCRIBE_S, DESCRIBE_REQUESTS = 30.0, 60


def servers_of(window: Window) -> dict[str, JobRequests]:
    """Returns the latest interval of each job that is a server, by the job's id."""
    sample = window.latest(Requests)
    return window.per_tick("servers", lambda: {one.id: one for one in sample.jobs}) if sample else {}


def is_server(window: Window, job: str) -> bool:
    return job in servers_of(window)


def readings_of(window: Window, job: str, seconds: float) -> list[ServerReading]:
    """Returns what a server's own metrics showed in the last `seconds`, oldest first."""
    return [one for sample in window.last(ServerMetrics, seconds) for one in sample.servers if one.job == job]


@dataclass
class _Learnt:
    clock: float = -math.inf
    courses: dict[str, Course] = field(default_factory=dict)


def _update(window: Window) -> dict[str, Course]:
    """Passes each new sample to its servers' courses, and forgets the servers that have ended."""
    learnt = window.learnt(None, "courses of servers", _Learnt)
    for sample in [one for one in window.series(Requests) if one.clock > learnt.clock]:
        learnt.courses = {one.id: learnt.courses.get(one.id) or Course() for one in sample.jobs}
        scraped = (one for one in window.series(ServerMetrics) if learnt.clock < one.clock <= sample.clock)
        readings = {reading.job: reading for one in scraped for reading in one.servers}
        for one in sample.jobs:
            if sample.span_s and not one.reason:
                tick = totals_of(sample.clock, sample.span_s, one, readings.get(one.id))
                course = learnt.courses[one.id]
                course.add(tick, is_stalled=window.has_stall(one.id), has_silent_worker=bool(one.silent_workers))
        learnt.clock = sample.clock
    return learnt.courses


def course_of(window: Window, job: str) -> Course | None:
    """Returns all that has been learnt of a server. It is brought up to date once a tick."""
    return window.per_tick("courses of servers", lambda: _update(window)).get(job)


def baseline_of(window: Window, job: str) -> Baseline | None:
    """Returns a server's figures while it was healthy, or None until they are learnt."""
    course = course_of(window, job)
    return course.baseline if course else None


class Comparison(NamedTuple):
    """Compares a server's latest requests with its baseline. With none, all that rests on it is None."""

    change: LatencyChange
    """Its `added_s`, `cause` and `replicas_help` are left to the caller."""
    now: Totals
    baseline: Baseline | None = None
    rise_s: float | None = None
    """How much longer the mean request takes. It may be negative."""
    error_s: float | None = None
    """The standard error of that, had nothing changed."""
    load: Literal["more", "same", "less"] | None = None
    """A fixed set of clients is the same load, although a slower server gets fewer requests from it."""


def comparison_of(baseline: Baseline | None, now: Totals) -> Comparison:
    change = LatencyChange(
        p50_s=_rounded(now.quantile_s(0.5)),
        p99_s=_rounded(now.quantile_s(0.99)),
        per_s=_rounded(now.per_s) or 0.0,
        before_p50_s=_rounded(baseline.p50_s) if baseline else None,
        before_p99_s=_rounded(baseline.p99_s) if baseline else None,
        before_per_s=_rounded(baseline.per_s.mean) if baseline else None,
    )
    if not (baseline and now.count):
        return Comparison(change, now, baseline)
    rise_s, error_s = now.mean_s - baseline.mean_s, baseline.latency_s.error(now.count)
    return Comparison(change, now, baseline, rise_s, error_s, load_trend(baseline, now))


def compare(window: Window, job: str, since: float) -> Comparison | None:
    """Compares the requests of the ticks that ended after the clock `since` with the baseline. None if there are none.

    Of a long stretch, only the last `DESCRIBE_S` count.
    """
    if (course := course_of(window, job)) is None:
        return None
    ticks = latest_of([one for one in course.ticks if one.end > since], DESCRIBE_S, DESCRIBE_REQUESTS)
    key = ("latency", job, len(ticks))
    return window.per_tick(key, lambda: comparison_of(course.baseline, pooled(ticks))) if ticks else None


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")
