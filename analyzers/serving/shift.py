"""Tests whether a figure of a server's requests has shifted between two stretches, by Welch's t-test on batches.

The noise is taken from the batches of both stretches, so a giant request adds as much doubt as it adds to the figure.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from stallwatch.analyzers.serving.totals import Totals, pooled

# On each side, and in all. Fewer may agree closely by chance, as when each of the later ones holds just one giant.
LEAST_BATCHES, LEAST_IN_ALL = 4, 12
MAX_CORRELATION = 0.9
# Less is rounding.
LEAST_ERROR, LEAST_SQUARES = 0.001, 1e-12

Measure = Callable[[Totals], float]
"""Returns a figure of a batch that has requests."""


class Shift(NamedTuple):
    """Holds by how much a figure has risen, the standard error of that, and its degrees of freedom."""

    rise: float = 0.0
    error: float = math.inf
    freedom: float = 1.0

    def errors_over(self, least: float) -> float:
        """Returns how surely the rise is over `least`, as the deviation that is as rare in a normal distribution."""
        ratio = max(0.0, self.rise - least) / self.error
        return math.sqrt((self.freedom - 0.5) * math.log1p(ratio * ratio / self.freedom))


def batches_of(blocks: Sequence[Totals], requests: float) -> list[Totals]:
    """Joins blocks into batches of about so many requests. What is left over at the old end is dropped."""
    batches, end, count = [], len(blocks), 0
    for index in reversed(range(end)):
        count += blocks[index].count
        if count >= requests:
            batches.append(blocks[index] if end == index + 1 else pooled(blocks[index:end]))
            end, count = index, 0
    return batches[::-1]


def _centred(values: Sequence[float]) -> tuple[float, list[float]]:
    mean = sum(values) / len(values)
    return mean, [one - mean for one in values]


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return sum(one * other for one, other in zip(left, right, strict=True))


def _slope(sizes: Sequence[float], values: Sequence[float]) -> float:
    """Returns how much centred values rise with their centred sizes. Larger requests never take less."""
    squares = _dot(sizes, sizes)
    return max(0.0, _dot(sizes, values) / squares) if squares > LEAST_SQUARES else 0.0


def _residues(sizes: Sequence[float], values: Sequence[float]) -> list[float]:
    slope = _slope(sizes, values)
    return [value - slope * size for size, value in zip(sizes, values, strict=True)]


def _widening(*runs: Sequence[float]) -> float:
    """Returns how much more the mean of these residues varies than if each were independent of its neighbour."""
    squares, count = sum(_dot(one, one) for one in runs), sum(map(len, runs))
    alike = sum(one * other for run in runs for one, other in pairwise(run)) / squares if squares else 0.0
    alike += (len(runs) + 3 * alike) / count  # taking off the means hides some of it
    alike = min(MAX_CORRELATION, max(0.0, alike))
    return (1 + alike) / (1 - alike)


def shift_of(before: Sequence[Totals], now: Sequence[Totals], figure: Measure, size: Measure | None = None) -> Shift:
    """Compares two runs of batches. With `size`, it leaves out the part of the rise that larger requests explain."""
    if min(len(before), len(now)) < LEAST_BATCHES or len(before) + len(now) < LEAST_IN_ALL:
        return Shift()
    (old_mean, old), (new_mean, new) = (_centred([figure(one) for one in run]) for run in (before, now))
    rise, leverage = new_mean - old_mean, 0.0
    if size:
        (old_size, old_sizes), (new_size, new_sizes) = (_centred([size(one) for one in run]) for run in (before, now))
        sizes = old_sizes + new_sizes
        rise -= _slope(sizes, old + new) * (new_size - old_size)
        leverage = (new_size - old_size) ** 2 / squares if (squares := _dot(sizes, sizes)) > LEAST_SQUARES else 0.0
        # A slower server also takes longer for each byte, so each run's noise lies around a line of its own.
        old, new = _residues(old_sizes, old), _residues(new_sizes, new)
    fitted = 2 if size else 1
    freedom = len(old) + len(new) - 2 * fitted
    variance = max(LEAST_SQUARES, _dot(old + new, old + new) / freedom * _widening(old, new))
    new_variance = max(variance, _dot(new, new) / (len(new) - fitted) * _widening(new))
    of_old, of_new = variance / len(old), new_variance / len(new)
    welch_freedom = (of_old + of_new) ** 2 / (of_old**2 / (len(old) - fitted) + of_new**2 / (len(new) - fitted))
    error = math.sqrt(of_old + of_new + variance * leverage)
    return Shift(rise, max(LEAST_ERROR, error), min(freedom, welch_freedom))
