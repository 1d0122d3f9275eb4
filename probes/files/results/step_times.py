"""Finds the steady pace in the times of a run's steps, however many there are."""

from array import array
from collections.abc import Iterable, Sequence
from heapq import nlargest
from itertools import chain, takewhile
from statistics import fmean, median
from typing import NamedTuple

WARM_UP_SHARE, PAUSE_SHARE = 0.1, 0.001
# A longer run is kept as stretches, so its warm-up is cut off to within a stretch.
MAX_EXACT_STEPS, STRETCH_STEPS = 200_000, 1000
_MAX_SLOW_IN_STRETCH, _MEDIAN_STRIDE = 100, 13


def max_outliers(steps: int) -> int:
    """Returns how many of these steps may be left out as pauses, or as lines that another writer has torn."""
    return (steps >= 8) + int(PAUSE_SHARE * steps)


def _warm_up_steps(times: Sequence[float], usual: float) -> int:
    slow_start = min(len(list(takewhile(lambda one: one > 1.5 * usual, times))), max(3, len(times) // 5))
    return max(slow_start, round(WARM_UP_SHARE * len(times)), len(times) > 2)


def steady_time(times: Sequence[float]) -> float:
    """Returns the mean without the warm-up and the rare pauses. A median would hide a stall that keeps returning."""
    usual = median(times)
    kept = sorted(times[_warm_up_steps(times, usual) :])
    pauses = min(max_outliers(len(kept)), sum(one > 3 * usual for one in kept))
    return fmean(kept[: len(kept) - pauses])


class _Stretch(NamedTuple):
    """Sums up consecutive steps."""

    steps: int
    total: float
    usual: float
    shortest: float
    longest: float
    slow: Sequence[float]
    """The slowest of those that may be pauses."""


def _stretch(times: Sequence[float]) -> _Stretch:
    usual, longest = median(times[::_MEDIAN_STRIDE]), max(times)
    slow = sorted(filter((2 * usual).__lt__, times))[-_MAX_SLOW_IN_STRETCH:] if longest > 2 * usual else []
    return _Stretch(len(times), sum(times), usual, min(times), longest, array("d", slow))


class StepTimes:
    """Collects step times in their order. A million of them take about 0.3 MB."""

    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []
        self._latest: list[float] = []

    def __len__(self) -> int:
        return STRETCH_STEPS * len(self._stretches) + len(self._latest)

    def copy(self) -> "StepTimes":
        other = StepTimes()
        other._stretches, other._latest = self._stretches.copy(), self._latest.copy()
        return other

    def extend(self, times: Iterable[float]) -> None:
        latest = self._latest
        latest += times
        if len(latest) > (STRETCH_STEPS if self._stretches else MAX_EXACT_STEPS):
            whole = len(latest) - len(latest) % STRETCH_STEPS
            self._stretches += (_stretch(latest[at : at + STRETCH_STEPS]) for at in range(0, whole, STRETCH_STEPS))
            del latest[:whole]

    def _all_stretches(self) -> list[_Stretch]:
        return [*self._stretches, *([_stretch(self._latest)] if self._latest else [])]

    @property
    def total(self) -> float:
        return sum(one.total for one in self._all_stretches())

    @property
    def spread(self) -> float:
        """The longest time over the shortest."""
        stretches = self._all_stretches()
        return max(one.longest for one in stretches) / min(one.shortest for one in stretches)

    def steady(self) -> float:
        """Returns what `steady_time` does."""
        if not self._stretches:
            return steady_time(self._latest)
        stretches = self._all_stretches()
        usual = median(medians := [one.usual for one in stretches])
        kept = stretches[_warm_up_steps(medians, usual) :]
        steps, slow = sum(one.steps for one in kept), chain.from_iterable(one.slow for one in kept)
        pauses = nlargest(max_outliers(steps), (one for one in slow if one > 3 * usual))
        return (sum(one.total for one in kept) - sum(pauses)) / (steps - len(pauses))
