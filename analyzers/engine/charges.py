"""Keeps what each tick cost each job. The lost time of any period is a sum of these charges."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from stallwatch.analyzers.window import KEEP_S


class Charge(NamedTuple):
    """Holds the time that one verdict's cause took from one job in one tick."""

    verdict: str
    job: str
    clock: float
    """The clock of the frame that ends the tick."""
    lost_s: float
    gpus: int


class Charges:
    """Keeps the charges that were made in the last minute.

    A stall takes several ticks to confirm, so the step that opens a verdict also charges earlier ticks.
    """

    def __init__(self) -> None:
        self._clocks: deque[float] = deque()
        self._by_step: deque[list[Charge]] = deque()

    def begin_step(self, clock: float) -> None:
        self._clocks.append(clock)
        self._by_step.append([])
        while len(self._clocks) > 1 and self._clocks[1] < clock - KEEP_S:
            self._clocks.popleft()
            self._by_step.popleft()

    def add(self, charge: Charge) -> None:
        self._by_step[-1].append(charge)

    def tick_of(self, sample_clock: float) -> float:
        """Returns the clock of the frame that brought a sample. A frame is stamped after all of its samples."""
        return self._clocks[min(bisect_left(self._clocks, sample_clock), len(self._clocks) - 1)]

    @property
    def latest(self) -> list[Charge]:
        """Returns the charges that the latest step made."""
        return self._by_step[-1] if self._by_step else []

    def __iter__(self) -> Iterator[Charge]:
        return (charge for step in self._by_step for charge in step)
