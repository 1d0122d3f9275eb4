"""Sums a server's requests and its own metrics over a period, for the public signals."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from stallwatch.analyzers.serving.starts import start_signal
from stallwatch.analyzers.window import Window
from stallwatch.samples.requests import JobRequests, Requests, ServerMetrics, ServerReading
from stallwatch.schema.history import UsualRequests
from stallwatch.schema.requests import RequestSignal, ServerSignal, StartSignal
from stallwatch.schema.signals import JobSignal
from stallwatch.util import step_times

# An answer on the latest tick covers this long, since one tick holds too few requests for a percentile.
LIVE_S = 10.0
MAX_SERVERS = 256
# A digest's histogram is made up to so many times coarser, until it has so few buckets. A week has 10,000 digests.
MAX_STRIDE, DIGEST_BUCKETS = 7, 64
NO_REQUEST = "none of its requests has been seen"

T = TypeVar("T")


def _rounded(value: float | None) -> float | None:
    return value and float(f"{value:.4g}")


def _last(values: Iterable[T | None]) -> T | None:
    return next((value for value in reversed(list(values)) if value is not None), None)


def _mean(weighted: Iterable[tuple[float | None, float]]) -> float | None:
    """Returns the weighted mean of the values that are known."""
    known = [(value, weight) for value, weight in weighted if value is not None and weight]
    return _rounded(sum(v * weight for v, weight in known) / sum(weight for _, weight in known)) if known else None


class RequestSum:
    """Sums the requests of one server."""

    def __init__(self) -> None:
        self._times, self._first_byte_times = Counter[int](), Counter[int]()
        self._count = self._started = self._abandoned = self._in_flight = 0
        self._span_s = self._total_s = self._busy_s = self._flight_s = self._silent_s = self._reply_bytes = 0.0
        self._ports: tuple[int, ...] = ()
        self.unknown: str | None = None
        """Why its latest requests could not be told apart."""

    def add(self, tick: JobRequests, span_s: float) -> None:
        self.unknown = tick.reason
        if tick.reason:
            return
        self._times.update(tick.times)
        self._first_byte_times.update(tick.first_byte_times)
        self._count += tick.count
        self._started += tick.started
        self._abandoned += tick.abandoned
        self._span_s += span_s
        self._total_s += tick.total_s
        self._busy_s += tick.busy_s
        self._flight_s += tick.flight_s
        self._reply_bytes += tick.reply_bytes
        self._in_flight, self._silent_s, self._ports = tick.in_flight, tick.silent_s, tick.ports or self._ports

    def add_signal(self, part: RequestSignal) -> None:
        """Adds a period that has been summed already."""
        as_tick = JobRequests(
            id="",
            ports=part.ports,
            started=round(part.span_s * part.arrived_per_s),
            count=part.count,
            times=part.times,
            total_s=part.count * (part.mean_s or 0.0),
            first_byte_times=part.first_byte_times,
            reply_bytes=part.count * (part.mean_reply_bytes or 0),
            in_flight=part.in_flight,
            busy_s=part.span_s * part.busy_share,
            flight_s=part.span_s * part.mean_in_flight,
            silent_s=part.silent_s,
            abandoned=part.abandoned,
        )
        self.add(as_tick, part.span_s)

    def signal(self, usual: UsualRequests | None = None) -> RequestSignal | None:
        if self.unknown:
            return None

        def per_second(amount: float) -> float:
            return float(f"{amount / self._span_s:.4g}") if self._span_s else 0.0

        return RequestSignal(
            count=self._count,
            per_s=per_second(self._count),
            in_flight=self._in_flight,
            p50_s=_rounded(step_times.quantile_s(self._times, 0.5)),
            p99_s=_rounded(step_times.quantile_s(self._times, 0.99)),
            first_byte_p50_s=_rounded(step_times.quantile_s(self._first_byte_times, 0.5)),
            first_byte_p99_s=_rounded(step_times.quantile_s(self._first_byte_times, 0.99)),
            baseline_p50_s=_rounded(usual.p50_s) if usual else None,
            baseline_p99_s=_rounded(usual.p99_s) if usual else None,
            baseline_per_s=_rounded(usual.per_s) if usual else None,
            span_s=round(self._span_s, 3),
            times=dict(sorted(self._times.items())),
            first_byte_times=dict(sorted(self._first_byte_times.items())),
            mean_s=_rounded(self._total_s / self._count) if self._count else None,
            mean_reply_bytes=round(self._reply_bytes / self._count) if self._count else None,
            mean_in_flight=per_second(self._flight_s),
            busy_share=min(1.0, per_second(self._busy_s)),
            silent_s=round(self._silent_s, 1),
            abandoned=self._abandoned,
            ports=self._ports,
            arrived_per_s=per_second(self._started),
        )


def _coarse(times: dict[int, int]) -> dict[int, int]:
    merged = times
    for stride in range(3, MAX_STRIDE + 1, 2):
        if len(merged) > DIGEST_BUCKETS:
            merged = Counter[int]()
            for bucket, count in times.items():
                merged[stride * round(bucket / stride)] += count
    return dict(merged)


def with_coarse_times(job: JobSignal) -> JobSignal:
    """Returns a job with histograms that are small enough to keep. A percentile of them is off by under 4%."""
    if not (own := job.requests):
        return job
    return replace(job, requests=replace(own, times=_coarse(own.times), first_byte_times=_coarse(own.first_byte_times)))


def _of_reading(reading: ServerReading) -> ServerSignal:
    return ServerSignal(
        server=reading.server,
        running=reading.running,
        waiting=reading.waiting,
        kv_cache_share=reading.kv_cache_share,
        preemptions=reading.preemptions,
        first_token_s=reading.first_token_s,
        between_tokens_s=reading.between_tokens_s,
        queue_s=reading.queue_s,
        finished=reading.finished,
        latency_s=reading.latency_s,
    )


def merge_readings(parts: Sequence[ServerSignal | None]) -> ServerSignal | None:
    """Returns a server's own figures of consecutive periods, oldest first, as those of one."""
    if not (known := [part for part in parts if part]):
        return None

    def total(name: str) -> float | None:
        values = [value for part in known if (value := getattr(part, name)) is not None]
        return sum(values) if values else None

    # A first token can come in a period in which no request ends.
    means = {
        name: _mean((getattr(part, name), part.finished or 1.0) for part in known)
        for name in ("first_token_s", "between_tokens_s", "queue_s", "latency_s")
    }
    return replace(known[-1], preemptions=total("preemptions"), finished=total("finished"), **means)


def as_server(job: JobSignal) -> JobSignal:
    """Leaves out of a server's figures what only means something for a trainer. With nothing to do, it is not paused.

    A job that both trains and serves keeps its steps. JAX's executions are no sign of training.
    """
    if not job.is_server:
        return job
    if job.steps and job.steps.counted_by != "executions":
        return job
    ranks = tuple(replace(rank, steps=None) for rank in job.ranks)
    pause = job.pause if job.requests and job.requests.in_flight else None
    return replace(job, steps=None, steps_unknown=None, goodput=None, pause=pause, ranks=ranks)


class ServerTotals:
    """Sums the requests and the own metrics of each server. With `jobs`, it follows only those."""

    def __init__(self, jobs: Collection[str] = ()) -> None:
        self._wanted = jobs
        self._sums: dict[str, RequestSum] = {}
        self._readings: dict[tuple[str | None, str], ServerSignal | None] = {}
        """By job and source."""
        self._usual: dict[str, UsualRequests] = {}
        self._starts: dict[str, StartSignal | None] = {}
        self._added: tuple[Requests | None, ServerMetrics | None] = None, None

    def add_tick(self, window: Window, baselines: Mapping[str, UsualRequests]) -> "ServerTotals":
        """Adds the window's latest samples, unless they are the ones that were added last."""
        requests, metrics = window.latest(Requests), window.latest(ServerMetrics)
        if requests and requests is not self._added[0]:
            self._add_requests(requests)
        if metrics and metrics is not self._added[1]:
            self._add_metrics(metrics)
        self._added = requests, metrics
        self._usual = {job: usual for job, usual in (self._usual | dict(baselines)).items() if job in self._sums}
        self._starts = {job: start_signal(window, job) or self._starts.get(job) for job in self._sums}
        return self

    def add_last(self, window: Window, seconds: float, baselines: Mapping[str, UsualRequests]) -> "ServerTotals":
        """Adds the samples of the last `seconds`, or with none given, of the last `LIVE_S`."""
        for requests in window.last(Requests, seconds or LIVE_S):
            self._add_requests(requests)
        for metrics in window.last(ServerMetrics, max(seconds, LIVE_S)):
            self._add_metrics(metrics)
        self._usual = dict(baselines)
        return self

    def _add_requests(self, sample: Requests) -> None:
        for tick in (one for one in sample.jobs if not self._wanted or one.id in self._wanted):
            total = self._sums[tick.id] = self._sums.pop(tick.id, RequestSum())
            total.add(tick, sample.span_s or 0.0)
        for gone in list(self._sums)[: -max(MAX_SERVERS, len(sample.jobs))]:
            del self._sums[gone]

    def _add_metrics(self, sample: ServerMetrics) -> None:
        for reading in (one for one in sample.servers if not self._wanted or one.job in self._wanted):
            key = reading.job, reading.source
            self._readings[key] = merge_readings([self._readings.pop(key, None), _of_reading(reading)])
        for gone in list(self._readings)[: -max(MAX_SERVERS, len(sample.servers))]:
            del self._readings[gone]

    def of_no_job(self) -> tuple[ServerSignal, ...]:
        """Returns the own metrics of the servers whose job is not known."""
        tied = {source for job, source in self._readings if job}
        loose = ((source, one) for (_, source), one in self._readings.items() if source not in tied)
        return tuple(replace(one, source=source) for source, one in loose if one)

    def fill(self, window: Window, job: JobSignal) -> JobSignal:
        """Returns the job with its figures as a server, if it is one."""
        total, server = self._sums.get(job.id), _last(one for key, one in self._readings.items() if key[0] == job.id)
        if not (total or server):
            return job
        missing = window.missing(Requests)
        unknown = total.unknown if total else missing.reason if missing else NO_REQUEST
        requests = total.signal(self._usual.get(job.id)) if total else None
        start = start_signal(window, job.id) or self._starts.get(job.id)
        return as_server(replace(job, requests=requests, requests_unknown=unknown, server=server, start=start))
