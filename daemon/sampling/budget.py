"""Holds the daemon's own CPU time to a budget, by shedding detail in steps."""

import logging
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from stallwatch.config import BudgetConfig

log = logging.getLogger("stallwatch")

# A step back may double the cost, so it takes this many periods in a row under this share of the budget.
CALM_PERIODS, CALM_SHARE = 4, 0.4
# Beyond this a crash would lose more of the history than is promised.
LONGEST_TICK_S = 4.0


class Step(NamedTuple):
    """All probes slow down together: the cases set their samples of one tick side by side."""

    fewer_stacks: int
    longer_ticks: int


STEPS = (Step(1, 1), Step(4, 1), Step(4, 2), Step(4, 4))


def longer_tick_s(interval_s: float, factor: float) -> float:
    return max(interval_s, min(LONGEST_TICK_S, interval_s * factor))


def own_cpu_s(children: Iterable[int]) -> float:
    ended, total_s = os.times(), time.process_time()
    for pid in children:
        with suppress(OSError):
            total_s += time.clock_gettime(~pid << 3 | 2)  # the id of its CPU clock
    return total_s + ended.children_user + ended.children_system


class CpuBudget:
    def __init__(self, config: BudgetConfig, interval_s: float) -> None:
        self._config, self._interval_s = config, interval_s
        self._since: tuple[float, float] | None = None
        self._calm = 0
        self._passed_with = 0.0
        self.level = 0

    @property
    def fewer_stacks(self) -> int:
        return STEPS[self.level].fewer_stacks

    @property
    def tick_s(self) -> float:
        return longer_tick_s(self._interval_s, STEPS[self.level].longer_ticks)

    @property
    def shedding(self) -> str | None:
        if not self.level:
            return None
        slower = f", and probes are read every {self.tick_s:g} s" if self.tick_s > self._interval_s else ""
        return (
            f"stallwatch took {self._passed_with:.2%} of a core, over its budget of {self._config.cpu_share:.2%}:"
            f" stacks are sampled at a quarter of the rate{slower}"
        )

    def is_due(self, clock: float) -> bool:
        return self._since is None or clock - self._since[0] >= self._config.period_s

    def review(self, clock: float, cpu_s: float) -> None:
        since, self._since = self._since, (clock, cpu_s)
        if since is None:
            return
        share = (cpu_s - since[1]) / (clock - since[0])
        self._calm = self._calm + 1 if share < CALM_SHARE * self._config.cpu_share else 0
        if share > self._config.cpu_share:
            self._passed_with = share
            self._go_to(min(self.level + 1, len(STEPS) - 1))
        elif self._calm >= CALM_PERIODS:
            self._calm = 0
            self._go_to(max(0, self.level - 1))

    def _go_to(self, level: int) -> None:
        if level != self.level:
            self.level = level
            log.warning("%s", self.shedding or "stallwatch is within its budget again, and back to full detail")
