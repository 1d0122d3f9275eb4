"""Adds up a server's requests over a stretch of time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from stallwatch.samples.requests import JobRequests, ServerReading
from stallwatch.util.step_times import GROWTH, bucket_of, quantile_s

_LOG_GROWTH = math.log(GROWTH)


def _add_counts(counts: dict[int, int], more: dict[int, int]) -> None:
    if not counts:
        counts.update(more)
        return
    for key, count in more.items():
        counts[key] = counts.get(key, 0) + count


@dataclass(slots=True)
class Totals:
    """Holds the requests of a stretch that ends at the clock `end`. The fields of `JobRequests` mean the same here."""

    end: float = 0.0
    span_s: float = 0.0
    started: int = 0
    count: int = 0
    times: dict[int, int] = field(default_factory=dict)
    total_s: float = 0.0
    client_s: float = 0.0
    log_sum: float = 0.0
    """The sum of the logarithms of the requests' times. Their mean hardly moves with a few very long requests."""
    log_squares: float = 0.0
    reply_bytes: int = 0
    request_bytes: int = 0
    busy_s: float = 0.0
    flight_s: float = 0.0
    abandoned: int = 0
    tokens: float = 0.0
    finished: float = 0.0
    """The tokens and requests that the server's own metrics count."""
    started_squares: float = 0.0
    """The sum over the ticks of the squared arrivals, each divided by its tick's length."""
    in_flight: dict[int, int] = field(default_factory=dict)
    """The ticks, by the requests that were in flight at their end."""

    def add(self, later: "Totals") -> None:
        self.end = later.end
        self.span_s += later.span_s
        self.started += later.started
        self.count += later.count
        self.total_s += later.total_s
        self.client_s += later.client_s
        self.log_sum += later.log_sum
        self.log_squares += later.log_squares
        self.reply_bytes += later.reply_bytes
        self.request_bytes += later.request_bytes
        self.busy_s += later.busy_s
        self.flight_s += later.flight_s
        self.abandoned += later.abandoned
        self.tokens += later.tokens
        self.finished += later.finished
        self.started_squares += later.started_squares
        _add_counts(self.times, later.times)
        _add_counts(self.in_flight, later.in_flight)

    @property
    def ticks(self) -> int:
        return sum(self.in_flight.values())

    @property
    def per_s(self) -> float:
        """The rate of arrivals."""
        return self.started / self.span_s if self.span_s else 0.0

    @property
    def mean_s(self) -> float:
        return self.total_s / self.count if self.count else 0.0

    @property
    def log_mean(self) -> float:
        return self.log_sum / self.count if self.count else 0.0

    @property
    def concurrency(self) -> float:
        """The mean number of requests in flight."""
        return self.flight_s / self.span_s if self.span_s else 0.0

    @property
    def busy_share(self) -> float:
        return min(1.0, self.busy_s / self.span_s) if self.span_s else 0.0

    @property
    def has_open_streams(self) -> bool:
        """Tells whether requests stay open beside those that end, as event streams and long polls do.

        The time in flight then exceeds that of the requests that ended by more than the unfinished ones can explain.
        """
        unfinished_s = 3 * max(self.in_flight, default=0) * self.mean_s
        return bool(self.count) and self.flight_s - self.total_s > self.span_s / 2 + unfinished_s

    @property
    def burstiness(self) -> float:
        """The variance of the arrivals in a tick over their mean: 0 at a fixed pace, 1 at random, more in bursts."""
        return (self.started_squares / self.per_s - self.started) / max(1, self.ticks - 1) if self.per_s else 0.0

    def quantile_s(self, share: float) -> float | None:
        return quantile_s(self.times, share)

    def count_over(self, seconds: float) -> int:
        """Counts the requests that took longer."""
        limit = bucket_of(seconds)
        return sum(count for bucket, count in self.times.items() if bucket > limit)


def totals_of(clock: float, span_s: float, requests: JobRequests, reading: ServerReading | None = None) -> Totals:
    """Returns the totals of one tick."""
    has_tokens = reading and reading.generated_tokens is not None and reading.finished is not None
    return Totals(
        end=clock,
        span_s=span_s,
        started=requests.started,
        count=requests.count,
        times=dict(requests.times),
        total_s=requests.total_s,
        client_s=requests.client_s,
        log_sum=_LOG_GROWTH * sum(bucket * count for bucket, count in requests.times.items()),
        log_squares=_LOG_GROWTH**2 * sum(bucket * bucket * count for bucket, count in requests.times.items()),
        reply_bytes=requests.reply_bytes,
        request_bytes=requests.request_bytes,
        busy_s=requests.busy_s,
        flight_s=requests.flight_s,
        abandoned=requests.abandoned,
        tokens=(reading.generated_tokens or 0.0) if reading and has_tokens else 0.0,
        finished=(reading.finished or 0.0) if reading and has_tokens else 0.0,
        started_squares=requests.started**2 / span_s,
        in_flight={requests.in_flight: 1},
    )


def pooled(parts: Iterable[Totals]) -> Totals:
    """Returns the sum of stretches, which come oldest first."""
    whole = Totals()
    for part in parts:
        whole.add(part)
    return whole


def latest_of(parts: list[Totals], seconds: float, count: int) -> list[Totals]:
    """Returns the fewest of the latest stretches that cover this time and so many requests, or else all."""
    for index in reversed(range(len(parts))):
        seconds, count = seconds - parts[index].span_s, count - parts[index].count
        if seconds <= 0 and count <= 0:
            return parts[index:]
    return parts
