"""Collects the figures of one kind in a training log, and finds which decimal mark they have."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import mul, truediv

from stallwatch.probes.files.results.quantities import Figure, Unreadable
from stallwatch.probes.files.results.step_times import StepTimes, max_outliers

_LEAST, _MOST = 1e-15, 1e15


def _both_values(figure: Figure) -> tuple[float, float]:
    """Returns its value with a decimal point and with a decimal comma. Where it has only one, that is both."""
    with_point = figure.with_comma if figure.with_point is None else figure.with_point
    with_comma = figure.with_point if figure.with_comma is None else figure.with_comma
    return with_point or 0.0, with_comma or 0.0


def _vote_for_point(figure: Figure) -> int:
    return (figure.with_comma is None) - (figure.with_point is None)


@dataclass(frozen=True, eq=False)
class Notation:
    """Tells how to read the figures that are written alike, given their digits and point as one number."""

    of_one: Figure
    """The figure for which that number is 1."""
    is_inverse: bool
    """The figure falls as the number rises, as a step's time does with `4.00it/s`."""


class Series:
    """Keeps each figure under both decimal marks, since only the whole log can tell what `1,100` means.

    A throughput is kept as its inverse, the time of one sample or token.
    """

    def __init__(self, *, is_time: bool) -> None:
        self._is_time = is_time
        self._with_point = self._with_comma = StepTimes()
        """They are one object until a figure differs between them."""
        self._votes_for_point = 0
        """How many more figures can only have a decimal point than can only have a decimal comma."""
        self._first_unsure: str | None = None
        self._first_unreadable: str | None = None
        self._unreadable = self.zeros = 0
        self.unit, self.scale = "", 1.0

    def __len__(self) -> int:
        return len(self._with_point) + self._unreadable

    def _extend(self, with_point: list[float], with_comma: list[float]) -> None:
        if self._with_comma is self._with_point and with_comma != with_point:
            self._with_comma = self._with_point.copy()
        self._with_point.extend(with_point)
        if self._with_comma is not self._with_point:
            self._with_comma.extend(with_comma)

    def add(self, figure: Figure, cite: Callable[[], str]) -> None:
        """Adds a figure. `cite` gives its line, for a message."""
        with_point, with_comma = _both_values(figure)
        if not (with_point and with_comma):
            self.zeros += bool(self._with_point)  # at the start, it only has no figure yet
            return
        if not _LEAST < with_point < _MOST:
            return
        if not self._with_point:
            self.scale = figure.scale
        if figure.unit and self.unit not in ("", figure.unit):
            raise Unreadable(f"it is in {figure.unit}, and earlier lines are in {self.unit}")
        self.unit = self.unit or figure.unit
        self._extend(*([value if self._is_time else 1 / value] for value in (with_point, with_comma)))
        self._votes_for_point += _vote_for_point(figure)
        if figure.is_unsure and with_point != with_comma and not self._first_unsure:
            self._first_unsure = cite()

    def add_unreadable(self, error: Unreadable, cite: Callable[[], str]) -> None:
        self._unreadable += 1
        self._first_unreadable = self._first_unreadable or f"{cite()}: {error}"

    def add_many(self, numbers: list[float], notations: list[Notation], unreadable: int) -> bool:
        """Adds many figures at once, and so many unreadable ones.

        Returns False and adds nothing if they need `add`, as the first of the series or one that a message may cite.
        """
        zeros = numbers.count(0.0)
        if zeros:
            numbers, notations = list(filter(None, numbers)), list(compress(notations, numbers))
        if (numbers and not self._with_point) or (unreadable and not self._first_unreadable):
            return False
        if numbers:
            is_uniform = notations == notations[:1] * len(notations)
            counts = {notations[0]: len(notations)} if is_uniform else Counter(notations)
            if not all(map(self._is_routine, counts)):
                return False
            with_point, with_comma = self._times(numbers, notations, list(counts))
            if not _LEAST < min(with_point) <= max(with_point) < _MOST:
                return False
            self._extend(with_point, with_comma)
            self._votes_for_point += sum(count * _vote_for_point(one.of_one) for one, count in counts.items())
        self.zeros += zeros if self._with_point else 0
        self._unreadable += unreadable
        return True

    def _is_routine(self, notation: Notation) -> bool:
        figure = notation.of_one
        is_unsure = figure.is_unsure and len(set(_both_values(figure))) > 1
        return figure.unit in ("", self.unit) and not (is_unsure and not self._first_unsure)

    def _times(
        self, numbers: list[float], notations: Sequence[Notation], distinct: Sequence[Notation]
    ) -> tuple[list[float], list[float]]:
        """Returns the times that the numbers stand for, with a decimal point and with a decimal comma."""
        divides = {one: one.is_inverse == self._is_time for one in distinct}
        if all(divides.values()):
            numbers = list(map(truediv, repeat(1.0), numbers))
        elif any(divides.values()):
            numbers = [1 / number if divides[one] else number for number, one in zip(numbers, notations, strict=True)]

        def scaled(factors: dict[Notation, float]) -> list[float]:
            if set(factors.values()) == {1.0}:
                return numbers
            return list(map(mul, numbers, map(factors.__getitem__, notations)))

        by_point, by_comma = (
            {one: _both_values(one.of_one)[mark] ** (1 if self._is_time else -1) for one in distinct} for mark in (0, 1)
        )
        with_point = scaled(by_point)
        return with_point, with_point if by_comma == by_point else scaled(by_comma)

    def times(self) -> StepTimes:
        """Returns the times. Raises `Unreadable`, with a line and the reason, if they cannot be relied on."""
        if self._unreadable > max_outliers(len(self._with_point)):
            raise Unreadable(self._first_unreadable)
        if self._votes_for_point:
            return self._with_point if self._votes_for_point > 0 else self._with_comma
        # With 990 beside 1.010, only one reading keeps the figures together.
        by_point, by_comma = self._with_point.spread, self._with_comma.spread
        if by_point > 100 * by_comma:
            return self._with_comma
        if self._first_unsure and by_comma <= 100 * by_point:
            raise Unreadable(f"{self._first_unsure}: the comma could mark decimals or thousands")
        return self._with_point
