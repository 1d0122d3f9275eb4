"""Works out what a report says on a server's requests: their latency and rate over the server's own period."""

from collections.abc import Sequence
from dataclasses import dataclass

from stallwatch.analyzers.history.request_series import P50_MS, P99_MS, PER_S, USUAL_P99_MS
from stallwatch.analyzers.history.slim import SlimDigest
from stallwatch.cli.reports.charts import grid_for, own_timeline
from stallwatch.cli.reports.timeline import MS_A_REQUEST, Timeline, Track
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Verdict


@dataclass(frozen=True)
class LatencyChart:
    """Holds a server's p99, median and baseline on one scale, and its rate, over a time axis with its verdicts."""

    timeline: Timeline
    p99: Track
    p50: Track
    baseline: Track | None
    rate: Track
    grid: list[float]
    """Round values from 0 to the top of the scale."""

    @property
    def cut_peak(self) -> float | None:
        """Returns the highest p99, if it is beyond the scale."""
        peak = max(self.p99.values)
        return peak if peak > self.p99.full else None


@dataclass(frozen=True)
class RequestSection:
    """Holds all that a report shows of one server. An answer with no history has no chart."""

    job: JobSignal
    chart: LatencyChart | None


def _chart(
    job: JobSignal, stretches: Sequence[Sequence[SlimDigest]], verdicts: Sequence[Verdict]
) -> LatencyChart | None:
    if not (timeline := own_timeline(job, stretches, verdicts, "requests")):
        return None
    keys = [(name, job.id) for name in (P99_MS, P50_MS, USUAL_P99_MS, PER_S)]
    points = timeline.points(keys)
    p99, p50, baseline, rate = (points.get(key, []) for key in keys)
    if not (rate and p50 and (grid := grid_for(p99, baseline))):
        return None
    return LatencyChart(
        timeline,
        Track("p99 latency", MS_A_REQUEST, p99, grid[-1]),
        Track("median latency", MS_A_REQUEST, p50, grid[-1]),
        Track("baseline of the p99", MS_A_REQUEST, baseline, grid[-1]) if baseline else None,
        Track("requests a second", "", rate),
        grid,
    )


def request_section(
    job: JobSignal, stretches: Sequence[Sequence[SlimDigest]], verdicts: Sequence[Verdict]
) -> RequestSection:
    return RequestSection(job, _chart(job, stretches, verdicts))
