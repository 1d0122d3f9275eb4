"""Keeps the daemon's CPU overhead within a budget, by shedding detail level by level."""

import logging
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from stallwatch.config import BudgetConfig

log = logging.getLogger("stallwatch")

# Going back one level may double the overhead, so that takes this many periods in a row under this share of the budget.
LOW_PERIODS, LOW_SHARE = 4, 0.4
# With a longer tick, a crash would lose more of the history than is promised.
LONGEST_TICK_S = 4.0


class Level(NamedTuple):
    """Says what one level sheds. All probes slow down together, since cases compare the samples of one tick."""

    stack_divisor: int
    tick_factor: int


LEVELS = (Level(1, 1), Level(4, 1), Level(4, 2), Level(4, 4))


def longer_tick_s(interval_s: float, factor: float) -> float:
    """Returns the interval times `factor`, up to `LONGEST_TICK_S`, and never less than the interval."""
    return max(interval_s, min(LONGEST_TICK_S, interval_s * factor))


def own_cpu_s(children: Iterable[int]) -> float:
    """Returns the CPU time of this process, of these running children, and of all children that have ended."""
    ended, total_s = os.times(), time.process_time()
    for pid in children:
        with suppress(OSError):
            total_s += time.clock_gettime(~pid << 3 | 2)  # the id of its CPU clock
    return total_s + ended.children_user + ended.children_system


class CpuBudget:
    """Measures the overhead once a period, and chooses the level of shedding."""

    def __init__(self, config: BudgetConfig, interval_s: float) -> None:
        self._config, self._interval_s = config, interval_s
        self._period_start: tuple[float, float] | None = None
        self._low_periods = 0
        self._share_over_budget = 0.0
        self.level = 0

    @property
    def stack_divisor(self) -> int:
        return LEVELS[self.level].stack_divisor

    @property
    def tick_s(self) -> float:
        return longer_tick_s(self._interval_s, LEVELS[self.level].tick_factor)

    @property
    def shedding(self) -> str | None:
        """Tells the user what is being shed and why, or is None at full detail."""
        if not self.level:
            return None
        slower = f", and probes are read every {self.tick_s:g} s" if self.tick_s > self._interval_s else ""
        return (
            f"stallwatch took {self._share_over_budget:.2%} of a core, over its budget of {self._config.cpu_share:.2%}:"
            f" stacks are sampled at a quarter of the rate{slower}"
        )

    def is_due(self, clock: float) -> bool:
        return self._period_start is None or clock - self._period_start[0] >= self._config.period_s

    def update(self, clock: float, cpu_s: float) -> None:
        start, self._period_start = self._period_start, (clock, cpu_s)
        if start is None:
            return
        share = (cpu_s - start[1]) / (clock - start[0])
        self._low_periods = self._low_periods + 1 if share < LOW_SHARE * self._config.cpu_share else 0
        if share > self._config.cpu_share:
            self._share_over_budget = share
            self._go_to(min(self.level + 1, len(LEVELS) - 1))
        elif self._low_periods >= LOW_PERIODS:
            self._low_periods = 0
            self._go_to(max(0, self.level - 1))

    def _go_to(self, level: int) -> None:
        if level != self.level:
            self.level = level
            log.warning("%s", self.shedding or "stallwatch is within its budget again, and back to full detail")
