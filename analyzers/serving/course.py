"""Follows one server from tick to tick: which of its requests go into its baseline, and which may be a rise.

Ticks are gathered into blocks of a few requests. A block is held back for some seconds, in which a stall may yet be
found, and for as long as it and the latest ones are slow. The blocks that are held back for that reason are the rise.
"""

import math

from stallwatch.analyzers.serving.baseline import Baseline, Level
from stallwatch.analyzers.serving.totals import Totals, latest_of, pooled
from stallwatch.analyzers.serving.workload import is_same_work

BLOCK_S, BLOCK_REQUESTS = 1.9, 3
HOLD_S = 5.0
# A server is overloaded if so many times as many requests arrive as end.
OVERLOAD = 2.0
# A gap is idle time, and no part of any rate, if it lasts this long and so many requests were due in it.
IDLE_S, IDLE_REQUESTS, LONGEST_GAP_S = 5.0, 7.0, 90.0
# Requests are held back if they take so many times as long as usual, or a hundredth of them this multiple of the p99.
RAISED, RAISED_TAIL = 1.12, 1.3
# What is meant by "now": the latest time, and at least so many requests.
NOW_S, NOW_REQUESTS, MOST_NOW_REQUESTS, NOW_ERROR = 6.0, 10, 100, 0.15
KEEP_S, KEEP_REQUESTS, MAX_TICKS = 40.0, 100, 1200
MAX_HELD, MAX_LEVELS = 48, 6


def is_raised(baseline: Baseline, totals: Totals) -> bool:
    """Tells whether requests look slower than usual. That may well be chance."""
    is_slower = totals.log_mean - baseline.log_latency.mean >= math.log(RAISED)
    return is_slower or 100 * totals.count_over(RAISED_TAIL * baseline.p99_s) >= max(1, totals.count)


def now_requests(baseline: Baseline) -> int:
    """Returns how many requests it takes to know their typical time to `NOW_ERROR`, within bounds."""
    needed = round((baseline.log_latency.spread / NOW_ERROR) ** 2)
    return max(NOW_REQUESTS, min(needed, MOST_NOW_REQUESTS, baseline.totals.count // 2))


class Course:
    """Holds what has been learnt of one server."""

    def __init__(self) -> None:
        self.ticks: list[Totals] = []
        """The latest, without idle time."""
        self.held: list[Totals] = []
        """The blocks that are not yet part of the baseline, oldest first."""
        self.blocks = 0
        """How many have been held so far. Nothing new can be said of a rise until that grows."""
        self._levels = [Level()]
        """The first is in use."""
        self._block = Totals()
        self._gap = Totals()
        self._is_warm = False
        self.stalled_at = -math.inf
        self.hung_at: float | None = None
        """When the server was last found to hang."""

    @property
    def baseline(self) -> Baseline | None:
        return self._levels[0].baseline

    @property
    def is_idle(self) -> bool:
        """Tells whether the server has had no request for longer than chance explains."""
        if self._gap.span_s < IDLE_S:
            return False
        started, span_s = sum(one.started for one in self.ticks), sum(one.span_s for one in self.ticks)
        per_s = started / span_s if started > 2 else 0.0
        return self._gap.span_s > LONGEST_GAP_S or self._gap.span_s * per_s > IDLE_REQUESTS

    def add(self, tick: Totals, *, is_stalled: bool, has_silent_worker: bool = False) -> None:
        """Takes the next tick. `is_stalled` says that the server has an open stall.

        A tick is left out if any of its requests waited through a hang, since no later cause explains their times.
        While a worker is silent, those that end are the other workers'.
        """
        if is_stalled:
            self.stalled_at = tick.end
        if self.hung_at is not None and not has_silent_worker and tick.count_over(tick.end - self.hung_at):
            return
        if not (tick.started or tick.count or tick.flight_s):
            self._gap.add(tick)
            if self.held and self.is_idle:
                self._release(len(self.held))
            return
        parts = [self._gap, tick] if self._gap.span_s and self.ticks and not self.is_idle else [tick]
        self.ticks, self._gap = latest_of([*self.ticks[-MAX_TICKS:], *parts], KEEP_S, KEEP_REQUESTS), Totals()
        for part in parts:
            self._block.add(part)
        block = self._block
        # A block outlasts its requests, but in an overload their latency grows almost as fast as it does.
        least_s = BLOCK_S if self.baseline and block.started >= OVERLOAD * block.count else max(BLOCK_S, block.mean_s)
        if block.count >= BLOCK_REQUESTS and block.times and block.span_s >= least_s:
            self._block = Totals()
            if self._is_warm:
                self._hold(block)
            self._is_warm = True

    @property
    def learnt(self) -> list[Totals]:
        """The latest blocks of the baseline, as `Level.latest` holds them."""
        return self._levels[0].latest

    def now(self, baseline: Baseline) -> list[Totals]:
        """Returns the fewest of the latest blocks that tell whether the server is slow at present."""
        return latest_of(self.held, NOW_S, now_requests(baseline))

    def resume(self, earlier: "Course") -> None:
        """Takes over the baseline that was learnt of the same server before, if there was one."""
        if earlier.baseline:
            self._levels = earlier._levels

    def settle(self) -> None:
        """Makes the rise the new baseline. The old one is kept, for when the load returns to its level."""
        level = Level()
        for block in self.held[len(self.held) // 4 :]:
            level.learn(block)
        if level.baseline:
            self._levels, self.held = [level, *self._levels[: MAX_LEVELS - 1]], []

    def _hold(self, block: Totals) -> None:
        held = self.held
        held.append(block)
        self.blocks += 1
        if len(held) > MAX_HELD:  # the latest stay short, to show at once when a rise ends
            index = min(range(MAX_HELD * 3 // 4), key=lambda at: held[at].span_s + held[at + 1].span_s)
            held[index].add(held.pop(index + 1))
        if len(self._levels) > 1:
            self._choose_level()
        ripe = sum(one.end <= block.end - HOLD_S for one in held)
        if len(self._levels) > 1:  # it takes longer to see that they belong to another
            ripe = len(held) - len(latest_of(held, 3 * NOW_S, 5 * NOW_REQUESTS))
        if baseline := self.baseline:
            now = self.now(baseline)
            if now_requests(baseline) > NOW_REQUESTS:
                ripe = min(ripe, len(held) - len(now))
            if ripe and is_raised(baseline, pooled(now)):
                ripe = next((index for index in range(ripe) if is_raised(baseline, held[index])), ripe)
        self._release(ripe)

    def _release(self, count: int) -> None:
        """Learns from the oldest blocks, except those that came before the end of a stall."""
        for block in self.held[:count]:
            if block.end - block.span_s >= self.stalled_at:
                self._levels[0].learn(block)
        del self.held[:count]

    def _choose_level(self) -> None:
        """Goes back to an earlier baseline if it fits what the clients ask now, and the one in use does not."""
        now = pooled(latest_of(self.ticks, 2 * NOW_S, 3 * NOW_REQUESTS))
        fitting = next((one for one in self._levels if one.baseline and is_same_work(one.baseline, now)), None)
        if fitting and fitting is not self._levels[0]:
            self._levels, self.held = [fitting, *(one for one in self._levels if one is not fitting)], []
