"""Turns running totals into differences."""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Counters(Generic[K]):
    def __init__(self) -> None:
        self._last: Mapping[K, int | None] = {}

    def advance(self, totals: Mapping[K, int | None]) -> dict[K, int]:
        """The rise of each total since the last call. One that is new, unknown, or was reset or wrapped is left out."""
        last, self._last = self._last, totals
        return {
            key: total - before
            for key, total in totals.items()
            if total is not None and (before := last.get(key)) is not None and total >= before
        }
