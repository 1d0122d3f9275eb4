"""Caches that forget. A daemon sees new stacks and symbols for ever, and must not keep those of ended jobs."""

from collections.abc import Callable
from functools import lru_cache
from typing import Generic, TypeVar, cast

MAX_STACKS = 1024

F = TypeVar("F", bound=Callable[..., object])
K = TypeVar("K")
V = TypeVar("V")

_clears: list[Callable[[], None]] = []


def stack_cache(function: F) -> F:
    """Caches a function's results, until `forget_stacks`."""
    cached = lru_cache(MAX_STACKS)(function)
    _clears.append(cached.cache_clear)
    return cast(F, cached)


def forget_stacks() -> None:
    for clear in _clears:
        clear()


class RecentCache(Generic[K, V]):
    """Keeps the entries that were used in this period or the one before. A period ends early once it has `most`."""

    def __init__(self, period_s: float, most: int) -> None:
        self._period_s, self._most = period_s, most
        self._current: dict[K, V] = {}
        self._previous: dict[K, V] = {}
        self._ends_at = 0.0

    def __len__(self) -> int:
        return len(self._current) + len(self._previous)

    def get(self, key: K) -> V | None:
        value = self._current.get(key)
        if value is None and (value := self._previous.pop(key, None)) is not None:
            self.put(key, value)
        return value

    def put(self, key: K, value: V) -> V:
        if len(self._current) >= self._most:
            self._previous, self._current = self._current, {}
        self._current[key] = value
        return value

    def age(self, clock: float) -> None:
        """Ends the period if its time is over. Call it in each tick."""
        if clock >= self._ends_at:
            self._previous, self._current, self._ends_at = self._current, {}, clock + self._period_s

    def clear(self) -> None:
        self._previous, self._current = {}, {}
