"""Collects the figures of one kind in a training log, and finds the steady speed that they show."""

from array import array
from collections.abc import Callable, Sequence
from itertools import takewhile
from statistics import fmean, median

from stallwatch.probes.files.results.quantities import Figure, Unreadable

MAX_VALUES = 1_000_000
WARM_UP_SHARE, PAUSE_SHARE = 0.1, 0.001


def max_outliers(steps: int) -> int:
    """Returns how many of these steps may be left out as pauses, or as lines that another writer has torn."""
    return (steps >= 8) + int(PAUSE_SHARE * steps)


def steady_time(times: Sequence[float]) -> float:
    """Returns the mean without the warm-up and the rare pauses. A median would hide a stall that keeps returning."""
    usual = median(times)
    slow_start = min(len(list(takewhile(lambda one: one > 1.5 * usual, times))), max(3, len(times) // 5))
    kept = sorted(times[max(slow_start, round(WARM_UP_SHARE * len(times)), len(times) > 2) :])
    pauses = min(max_outliers(len(kept)), sum(one > 3 * usual for one in kept))
    return fmean(kept[: len(kept) - pauses])


class Series:
    """Keeps each figure under both decimal marks, since only the whole log can tell what `1,100` means."""

    def __init__(self) -> None:
        self._with_point, self._with_comma = array("d"), array("d")
        self._votes_for_point = 0
        """How many more figures can only have a decimal point than can only have a decimal comma."""
        self._first_unsure: str | None = None
        self._first_unreadable: str | None = None
        self._unreadable = self.zeros = 0
        self.unit, self.scale = "", 1.0

    def __len__(self) -> int:
        return len(self._with_point) + self._unreadable

    def add(self, figure: Figure, cite: Callable[[], str]) -> None:
        """Adds a figure. `cite` gives its line, for a message."""
        with_point = figure.with_comma if figure.with_point is None else figure.with_point
        with_comma = figure.with_point if figure.with_comma is None else figure.with_comma
        if not (with_point and with_comma):
            self.zeros += bool(self._with_point)  # at the start, it only has no figure yet
            return
        if not 1e-15 < with_point < 1e15 or len(self._with_point) >= MAX_VALUES:
            return
        if not self._with_point:
            self.scale = figure.scale
        if figure.unit and self.unit not in ("", figure.unit):
            raise Unreadable(f"it is in {figure.unit}, and earlier lines are in {self.unit}")
        self.unit = self.unit or figure.unit
        self._with_point.append(with_point)
        self._with_comma.append(with_comma)
        self._votes_for_point += (figure.with_comma is None) - (figure.with_point is None)
        if figure.is_unsure and with_point != with_comma and not self._first_unsure:
            self._first_unsure = cite()

    def add_unreadable(self, error: Unreadable, cite: Callable[[], str]) -> None:
        self._unreadable += 1
        self._first_unreadable = self._first_unreadable or f"{cite()}: {error}"

    def values(self) -> Sequence[float]:
        """Returns the figures. Raises `Unreadable`, with a line and the reason, if they cannot be relied on."""
        if self._unreadable > max_outliers(len(self._with_point)):
            raise Unreadable(self._first_unreadable)
        if self._votes_for_point:
            return self._with_point if self._votes_for_point > 0 else self._with_comma
        # With 990 beside 1.010, only one reading keeps the figures together.
        by_point, by_comma = (max(values) / min(values) for values in (self._with_point, self._with_comma))
        if by_point > 100 * by_comma:
            return self._with_comma
        if self._first_unsure and by_comma <= 100 * by_point:
            raise Unreadable(f"{self._first_unsure}: the comma could mark decimals or thousands")
        return self._with_point
