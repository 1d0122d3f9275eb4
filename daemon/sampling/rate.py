"""Decides how much the daemon samples: the length of a tick, bursts, and what is shed to stay within the CPU budget."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.analyzers.registry import CASES
from stallwatch.analyzers.window import KEEP_S
from stallwatch.config import Config
from stallwatch.daemon.sampling.budget import CpuBudget, longer_tick_s, own_cpu_s
from stallwatch.daemon.sampling.quick_check import QuickCheck
from stallwatch.probes.pacing import Rates
from stallwatch.probes.probe import Context
from stallwatch.probes.queues.probe import QueueState
from stallwatch.samples import Job
from stallwatch.schema.verdicts import Verdict

# The first ticks are short, since they find the jobs and their symbols.
FIRST_TICKS = 10
# A quick check that shows a change ends the tick under way, which may hold too little of it, and adds a short one.
TICKS_AFTER_QUICK_CHECK = 2
# A loss is steady once it has shown in so many ticks, which with the short ticks after them is enough for any case.
STEADY_AFTER_TICKS = 12


class _Sightings(NamedTuple):
    ticks: int = 0
    last_time: float = 0.0


class AdaptiveInterval:
    """Keeps the ticks short for a while after anything has happened, and long otherwise.

    A tick's overhead hardly depends on its length.
    """

    def __init__(self, config: Config) -> None:
        self._interval_s = config.interval_s
        self._long_tick_s = longer_tick_s(config.interval_s, config.budget.calm_factor)
        self._alert_ticks = config.tracker.confirm_intervals + 2
        self._short_ticks_left = FIRST_TICKS
        self._jobs: set[str] = set()
        self._dropped = 0
        self._losses: dict[tuple[str, str], _Sightings] = {}
        """By case and job, the losses that have shown within the last minute."""

    @property
    def tick_s(self) -> float:
        return self._interval_s if self._short_ticks_left else self._long_tick_s

    def speed_up(self, ticks: int | None = None) -> None:
        """Makes so many ticks short, starting with the one under way; by default, enough to confirm a stall."""
        self._short_ticks_left = max(self._short_ticks_left, ticks or self._alert_ticks)

    def update(self, engine: Engine, changes: Sequence[Verdict], dropped: int) -> None:
        """Counts a tick, and speeds up if anything happened in it.

        A verdict that only stays as it is does not count, since it may do so for days.
        """
        jobs = {job.id for job in current_jobs(engine.window)}
        changed = bool(changes or jobs - self._jobs) or dropped > self._dropped
        self._jobs, self._dropped, self._short_ticks_left = jobs, dropped, max(0, self._short_ticks_left - 1)
        self._losses = {loss: seen for loss, seen in self._losses.items() if abs(engine.time - seen.last_time) < KEEP_S}
        for loss in engine.losses:
            self._losses[loss] = _Sightings(self._losses.get(loss, _Sightings()).ticks + 1, engine.time)
        if changed or not self._is_steady(engine) or engine.needs_more_samples():
            self.speed_up()

    def _is_steady(self, engine: Engine) -> bool:
        """Tells whether each open stall showed in this tick, and each loss is an old one of a job with a stall.

        A hang is never steady: on a wide node, long ticks take too few stacks to tell it from work.
        """
        stalls = [one for one in engine.tracker.entries() if (one.verdict.kind, one.verdict.state) == ("stall", "open")]
        stalled = {one.verdict.job for one in stalls}
        return all(one.last_seen_time == engine.time and not CASES[one.verdict.case].event for one in stalls) and all(
            job in stalled and self._losses[case, job].ticks > STEADY_AFTER_TICKS for case, job in engine.losses
        )


class RateController:
    """Owns the sampling rate, and publishes it to the probes as `Context.rates`.

    An `embedded` daemon shares its process with a command. So its overhead cannot be measured and it has no budget,
    and its ticks are always short.
    """

    def __init__(self, context: Context, *, embedded: bool) -> None:
        self._context, self._embedded = context, embedded
        self._interval = AdaptiveInterval(context.config)
        self._budget = CpuBudget(context.config.budget, context.config.interval_s)
        self._tick_s = self._burst_until = self._next_burst = 0.0
        self._bursting = self._has_stall = False
        self._quick_check = QuickCheck(context.host, context.config.tracker.min_loss_share)
        self._jobs: Sequence[Job] = ()
        self.next_quick_check = math.inf

    @property
    def shedding(self) -> str | None:
        return self._budget.shedding

    def burst(self, seconds: float) -> None:
        """Samples at the higher rate for at least so long from now."""
        self._burst_until, self._bursting = max(self._burst_until, time.monotonic() + seconds), True
        self._publish()

    def after_tick(self, clock: float, engine: Engine, changes: Sequence[Verdict], dropped: int) -> None:
        """Adapts the rates to what a tick showed. `dropped` is the running total of events that the probes lost."""
        profile = self._context.config.profile
        alarmed = engine.needs_more_samples() or any(
            verdict.alarming and verdict.state == "open" for verdict in changes
        )
        if alarmed and clock >= self._next_burst:
            self._next_burst = clock + profile.burst_every_s
            self.burst(profile.burst_s)
        self._context.shared(QueueState).losing_jobs = frozenset(engine.losing_jobs)
        self._bursting = clock < self._burst_until
        if not self._embedded and self._budget.is_due(clock):
            self._budget.update(time.monotonic(), own_cpu_s(self._context.helpers))
        self._publish()
        self._interval.update(engine, changes, dropped)
        if any(verdict.state == "closed" for verdict in changes):  # or its return would look familiar
            self._quick_check.forget()
        self._jobs = current_jobs(engine.window)
        self._has_stall = any(verdict.kind == "stall" for verdict in engine.open_verdicts())

    def check_quickly(self, *, has_clients: bool, has_ticked: bool) -> None:
        """Makes a quick check once an interval, while a client or an open stall waits for news of a change.

        The checks keep time with the ticks, so that a short tick needs no wake-up for one.
        """
        now, interval_s = time.monotonic(), self._context.config.interval_s
        if not (has_clients or self._has_stall):
            self._quick_check.forget()
            self.next_quick_check = math.inf
        elif has_ticked or now >= self.next_quick_check:
            # The kernel adds to a running thread's time only every few milliseconds, which blurs a short span.
            is_due = now - self._quick_check.read_at > interval_s / 2
            if is_due and self._quick_check.shows_change(self._jobs, now):
                self._interval.speed_up(TICKS_AFTER_QUICK_CHECK)
            self.next_quick_check = now + interval_s

    def choose_tick_s(self, *, has_clients: bool, is_awaited: bool) -> float:
        """Returns the length of the tick under way. It is short if a client awaits it, as far as the budget allows.

        Beside a server, any client or stall makes it short: the server's times follow its load, and tell a quick check
        nothing.
        """
        is_blind = (has_clients or self._has_stall) and any(job.serves for job in self._jobs)
        if is_awaited or self._embedded or is_blind:
            self._interval.speed_up()
        self._tick_s = max(self._interval.tick_s, self._budget.tick_s)
        self._publish()
        return self._tick_s

    def _publish(self) -> None:
        self._context.rates = Rates(self._tick_s, self._bursting, self._budget.stack_divisor)
