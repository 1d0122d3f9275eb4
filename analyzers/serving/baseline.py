"""Works out a server's usual figures, and how much they vary by chance, from batches of its healthy requests.

Requests in a queue are slow together, so the noise is taken from whole batches (the method of batch means).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from stallwatch.analyzers.serving.totals import Totals, pooled

LEAST_BATCHES, LEAST_REQUESTS, LEAST_S = 4, 15, 7.0
# Batches are joined to stay this few. The oldest is dropped while the others cover this time and so many requests.
MAX_BATCHES, MEMORY_S, MEMORY_REQUESTS = 24, 3600.0, 2000
# The first batches were warm-up if their requests took so many times as long as the later ones.
WARM_UP = 1.25
MAX_CORRELATION = 0.8
LATEST_BLOCKS = 160

Ratio = Callable[[Totals], tuple[float, float]]
"""Returns the sum and the count of which a figure is the quotient, such as bytes and requests."""


def reply_bytes(totals: Totals) -> tuple[float, float]:
    return totals.reply_bytes, totals.count


def request_bytes(totals: Totals) -> tuple[float, float]:
    return totals.request_bytes, totals.count


def reply_tokens(totals: Totals) -> tuple[float, float]:
    return totals.tokens, totals.finished


class Figure(NamedTuple):
    """Holds one usual figure of a server, with its noise."""

    mean: float
    spread: float
    """The standard error of a mean over `n` requests (for a rate, seconds) is this over the root of `n`."""
    weight: float
    """The `n` that it was learnt from."""

    def error(self, weight: float) -> float:
        """Returns the standard error of the difference between it and a new mean over `weight`."""
        return self.spread * math.sqrt(1 / self.weight + 1 / weight) if self.weight and weight else math.inf


def figure_of(batches: Sequence[Totals], ratio: Ratio, least_variance: float = 0.0) -> Figure:
    """Returns a figure over these batches. Its spread is widened where they are few, or resemble their neighbours."""
    parts = [(total, weight) for total, weight in map(ratio, batches) if weight]
    if len(parts) < 2:
        return Figure(0.0, 0.0, 0.0)
    whole = sum(weight for _, weight in parts)
    mean = sum(total for total, _ in parts) / whole
    residues = [(total - weight * mean) / math.sqrt(weight) for total, weight in parts]
    squares = sum(one * one for one in residues)
    alike = sum(one * other for one, other in pairwise(residues)) / squares if squares else 0.0
    alike = min(MAX_CORRELATION, max(0.0, alike + 1 / len(parts)))
    variance = max(least_variance, squares / (len(parts) - 1) * (1 + alike) / (1 - alike))
    return Figure(mean, math.sqrt(variance * (1 + 4 / (len(parts) - 1))), whole)


@dataclass(frozen=True)
class Baseline:
    """Holds a server's figures while it was healthy."""

    totals: Totals
    p50_s: float
    p99_s: float
    latency_s: Figure
    log_latency: Figure
    log_spread: float
    """The standard deviation of the logarithm of one request's time."""
    per_s: Figure
    reply_bytes: Figure
    request_bytes: Figure
    reply_tokens: Figure

    @property
    def mean_s(self) -> float:
        return self.latency_s.mean


def _baseline_of(batches: Sequence[Totals]) -> Baseline:
    whole = pooled(batches)
    log_variance = max(0.0, whole.log_squares / whole.count - whole.log_mean**2)
    return Baseline(
        totals=whole,
        p50_s=whole.quantile_s(0.5) or 0.0,
        p99_s=whole.quantile_s(0.99) or 0.0,
        latency_s=figure_of(batches, lambda one: (one.total_s, one.count), log_variance * whole.mean_s**2),
        log_latency=figure_of(batches, lambda one: (one.log_sum, one.count), log_variance),
        log_spread=math.sqrt(log_variance),
        per_s=figure_of(batches, lambda one: (one.started, one.span_s), whole.per_s * min(1.0, whole.burstiness)),
        reply_bytes=figure_of(batches, reply_bytes),
        request_bytes=figure_of(batches, request_bytes),
        reply_tokens=figure_of(batches, reply_tokens),
    )


def _is_enough(batches: Sequence[Totals]) -> bool:
    return (
        len(batches) >= LEAST_BATCHES
        and sum(one.count for one in batches) >= LEAST_REQUESTS
        and sum(one.span_s for one in batches) >= LEAST_S
    )


def _warm_up(batches: Sequence[Totals]) -> int:
    """Returns how many of the first batches were each clearly slower than all that came after."""
    means = [one.log_mean for one in batches]
    cuts = (cut for cut in reversed(range(1, len(means))) if _is_enough(batches[cut:]))
    return next((cut for cut in cuts if _are_apart(means[:cut], means[cut:])), 0)


def _are_apart(slow: Sequence[float], fast: Sequence[float]) -> bool:
    gap, width = sum(slow) / len(slow) - sum(fast) / len(fast), max(fast) - min(fast)
    return min(slow) > max(fast) and gap > max(math.log(WARM_UP), 1.5 * width)


class Level:
    """Learns the baseline of a server at one level of load."""

    def __init__(self) -> None:
        self.baseline: Baseline | None = None
        self.latest: list[Totals] = []
        """The blocks that were learnt last. Each one's histogram holds only its slowest request."""
        self._batches: list[Totals] = []
        self._new_requests = 0

    def learn(self, block: Totals) -> None:
        """Adds healthy requests. The baseline is worked out again once they have grown by a twentieth."""
        batches = self._batches
        batches.append(pooled([block]))
        self.latest.append(replace(block, times={max(block.times): 1}, in_flight={}))
        del self.latest[:-LATEST_BLOCKS]
        if len(batches) > MAX_BATCHES:
            index = min(range(len(batches) - 1), key=lambda at: batches[at].count + batches[at + 1].count)
            batches[index].add(batches.pop(index + 1))
        self._new_requests += block.count
        if (self.baseline and 20 * self._new_requests < self.baseline.totals.count) or not _is_enough(batches):
            return
        while sum(one.span_s for one in batches[1:]) > MEMORY_S and (
            sum(one.count for one in batches[1:]) > MEMORY_REQUESTS and _is_enough(batches[1:])
        ):
            del batches[0]
        del batches[: _warm_up(batches)]
        self.latest = [one for one in self.latest if one.end > batches[0].end - batches[0].span_s]
        self.baseline, self._new_requests = _baseline_of(batches), 0
