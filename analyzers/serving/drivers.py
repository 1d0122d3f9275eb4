"""Tests what drives a server's queue for a change: the arrivals, the size of the requests, and the server's speed.

Requests that wait in a queue are slow together, but these three are close to independent from one request to the next.
So a test on them holds its level in a slow spell, where one on the latency does not.
"""

import math
from collections.abc import Sequence

from stallwatch.analyzers.serving.baseline import Baseline, Ratio
from stallwatch.analyzers.serving.shift import Measure, batches_of, shift_of
from stallwatch.analyzers.serving.totals import Totals, pooled
from stallwatch.analyzers.serving.workload import Growth, Size, growths_of, sizes_of
from stallwatch.util.step_times import seconds_of

# In standard errors: a rise that is beyond chance, however often it is looked for.
SURE = 4.5
# The same for the latency of requests of one size, which still holds their waits.
SURE_LATENCY = 6.5
# A server has slowed down if it surely needs this much more time for the same work.
SLOWER = 0.1


class Drivers:
    """Compares a stretch of blocks with those before the rise: the baseline's latest, and any `held` since."""

    def __init__(
        self, baseline: Baseline, learnt: Sequence[Totals], held: Sequence[Totals], stretch: Sequence[Totals]
    ) -> None:
        # The logarithm of a batch's mean grows with the batch, so the earlier ones must not be much smaller.
        requests = 0.6 * sum(one.count for one in stretch) / len(stretch)
        self._baseline = baseline
        self._before, self._now = batches_of([*learnt, *held], requests), batches_of(stretch, requests)

    def growths(self, parts: Sequence[Totals]) -> list[Growth]:
        """Returns what the clients ask more of, the largest rise first. `parts` make up the stretch."""
        likely = growths_of(self._baseline, *parts)
        found = {one.kind: one._replace(is_sure=one.is_load and one.errors >= SURE) for one in likely}
        sure = (self._sure_growth(size) for size in sizes_of(self._baseline, parts))
        found |= {one.kind: one for one in sure if one}
        return sorted(found.values(), key=lambda one: one.before / one.now)

    def slowdown(self) -> float | None:
        """Returns how many times as long the server takes for the same work, if it has surely slowed down.

        The time in which it is busy, for each request, holds no waits. But it hardly rises in a server that takes many
        requests at once. There the latency has to show it.
        """
        reply, _ = sizes_of(self._baseline, self._now)
        size = self._mean_of(reply.ratio)
        busy_s = self._mean_of(lambda one: (one.busy_s, one.count))
        if busy_s and not pooled(self._now).has_open_streams:
            work = shift_of(self._before, self._now, _log_of(busy_s), _log_of(size) if size else None)
            if work.errors_over(math.log1p(SLOWER)) >= SURE:
                return math.exp(work.rise)
        # A queue's wait wanders by seconds, so on a logarithmic scale a long one would look steady.
        latency = shift_of(self._before, self._now, lambda one: one.mean_s / self._baseline.mean_s, size)
        return 1 + latency.rise if latency.errors_over(SLOWER) >= SURE_LATENCY else None

    def is_surely_slower(self) -> bool:
        """Tells whether the typical or the slowest request of a batch takes longer. It does in a slow spell too.

        A short baseline may have missed the rare long requests, and this test allows for that.
        """
        measures: tuple[Measure, ...] = lambda one: one.log_mean, lambda one: math.log(seconds_of(max(one.times)))
        shifts = (shift_of(self._before, self._now, measure) for measure in measures)
        return any(one.errors_over(math.log1p(SLOWER)) >= SURE for one in shifts)

    def _sure_growth(self, size: Size) -> Growth | None:
        if not (self._now and (mean := self._mean_of(size.ratio))):
            return None
        errors = shift_of(self._before, self._now, _log_of(mean)).errors_over(math.log(size.least_factor) / 2)
        total, weight = map(sum, zip(*map(size.ratio, self._now), strict=True))
        has_grown = errors >= SURE and total / weight >= size.least_factor * size.usual.mean > 0
        return Growth(size.kind, size.usual.mean, total / weight, errors, is_sure=True) if has_grown else None

    def _mean_of(self, ratio: Ratio) -> Measure | None:
        """Returns the quotient as a measure, unless some batch lacks it."""

        def mean(batch: Totals) -> float:
            total, weight = ratio(batch)
            return total / weight

        return mean if all(min(ratio(one)) > 0 for one in (*self._before, *self._now)) else None


def _log_of(measure: Measure) -> Measure:
    return lambda batch: math.log(measure(batch))
