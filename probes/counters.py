"""Turns running totals into differences."""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Counters(Generic[K]):
    """Remembers the last value of each counter, to tell by how much it has risen."""

    def __init__(self) -> None:
        self._last: Mapping[K, int | None] = {}

    def advance(self, totals: Mapping[K, int | None]) -> dict[K, int]:
        """Returns each total's rise since the last call, but not of one that is new, unknown, reset or wrapped."""
        last, self._last = self._last, totals
        return {
            key: total - before
            for key, total in totals.items()
            if total is not None and (before := last.get(key)) is not None and total >= before
        }
