"""Follows the servers' requests for the metrics: histograms, gauges of the last minute, and what stalls them."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from stallwatch.analyzers.answer.requests import RequestSum
from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.engine.repeats import overlaps_among
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.analyzers.window import KEEP_S, Window
from stallwatch.daemon.metrics.catalogue import Buckets, Series, Value
from stallwatch.daemon.metrics.steps import NO_GPU
from stallwatch.samples.requests import JobRequests, Requests
from stallwatch.schema.verdicts import Verdict
from stallwatch.util.step_times import seconds_of

EDGES_S = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0, 1.5, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0)
MAX_SERVERS = 16
# The series of a server that has gone are dropped after this long, which leaves room for new ones.
FORGET_S = 600.0
_OTHER = ("other", "other")
_NOT_OF_THE_HOST = ("request-latency", "job-hang")

Labels = tuple[str, str]
"""A server's first GPU and its lowest port."""


@dataclass
class _Histogram:
    """Counts requests by the first edge that their time does not pass."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(EDGES_S) + 1))
    sum_s: float = 0.0

    def add(self, times: Mapping[int, int]) -> None:
        for bucket, requests in times.items():
            self.counts[bisect_left(EDGES_S, seconds := seconds_of(bucket))] += requests
            self.sum_s += requests * seconds

    def buckets(self) -> Buckets:
        return list(zip((*map(str, EDGES_S), "+Inf"), accumulate(self.counts), strict=True)), self.sum_s


@dataclass
class _Counters:
    """Holds all that adds up under one set of labels."""

    seen_clock: float = 0.0
    is_known: bool = False
    whole: _Histogram = field(default_factory=_Histogram)
    first_byte: _Histogram = field(default_factory=_Histogram)
    started: int = 0
    abandoned: int = 0


def _is_of_the_host(verdict: Verdict) -> bool:
    """Tells whether a verdict is a stall that the host causes. A server with unknown requests can have one too."""
    if verdict.kind != "stall" or verdict.silenced:
        return False
    return verdict.requests.cause == "host" if verdict.requests else verdict.case not in _NOT_OF_THE_HOST


class RequestMetrics:
    """Labels each server with its first GPU and its port, since a label of its own would make series without end."""

    def __init__(self) -> None:
        self._counters: dict[Labels, _Counters] = {}
        self._servers: dict[Labels, list[JobRequests]] = {}
        """Those of the latest sample."""

    def add(self, window: Window, sample: Requests) -> None:
        self._counters = {key: one for key, one in self._counters.items() if sample.clock - one.seen_clock < FORGET_S}
        self._servers = {}
        if not sample.jobs:
            return
        jobs = {job.id: job for job in current_jobs(window)}
        repeated = overlaps_among(list(jobs.values()))
        for server in (one for one in sample.jobs if one.id not in repeated):
            ranks = jobs[server.id].ranks if server.id in jobs else ()
            gpu = min((gpu for rank in ranks for gpu in rank.accelerators), default=NO_GPU)
            labels = gpu, str(min(server.ports, default="none"))
            if labels not in self._counters and len(self._counters) >= MAX_SERVERS:
                labels = _OTHER
            self._servers.setdefault(labels, []).append(server)
            counters = self._counters.setdefault(labels, _Counters())
            counters.seen_clock = sample.clock
            if not server.reason:
                counters.is_known = True
                counters.whole.add(server.times)
                counters.first_byte.add(server.first_byte_times)
                counters.started += server.started
                counters.abandoned += server.abandoned

    def histograms(self) -> Iterator[tuple[Series, Buckets]]:
        for labels, counters in self._counters.items():
            if counters.is_known:
                yield ("request_duration_seconds", *labels), counters.whole.buckets()
                yield ("request_first_byte_seconds", *labels), counters.first_byte.buckets()

    def values(self, engine: Engine) -> Iterator[Value]:
        """Yields the counters and gauges. Of servers with the same labels, the busiest gives the percentiles."""
        for labels, counters in self._counters.items():
            if counters.is_known:
                yield ("requests_total", *labels), counters.started
                yield ("requests_abandoned_total", *labels), counters.abandoned
        if not (self._servers and engine.window.latest(Requests)):
            return
        stalled = {verdict.job for verdict in engine.open_verdicts() if _is_of_the_host(verdict)}
        totals, baselines = self._last_minute(engine.window), engine.baselines()
        for labels, servers in self._servers.items():
            yield ("server_host_stalled", *labels), any(one.id in stalled for one in servers)
            signals = (totals[one.id].signal(baselines.get(one.id)) for one in servers)
            if known := [signal for signal in signals if signal]:
                busiest = max(known, key=lambda signal: signal.count)
                gauges = {
                    "requests_in_flight": sum(signal.in_flight for signal in known),
                    "request_median_seconds": busiest.p50_s,
                    "request_p99_seconds": busiest.p99_s,
                    "request_baseline_median_seconds": busiest.baseline_p50_s,
                    "request_baseline_p99_seconds": busiest.baseline_p99_s,
                }
                yield from (((name, *labels), value) for name, value in gauges.items())

    def _last_minute(self, window: Window) -> dict[str, RequestSum]:
        totals = {one.id: RequestSum() for servers in self._servers.values() for one in servers}
        for sample in window.last(Requests, KEEP_S):
            for one in (one for one in sample.jobs if one.id in totals):
                totals[one.id].add(one, sample.span_s or 0.0)
        return totals
