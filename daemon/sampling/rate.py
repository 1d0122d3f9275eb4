"""Decides how much the daemon samples: the length of a tick, bursts, and what is shed to stay within the CPU budget."""

import time
from collections.abc import Sequence

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.config import Config
from stallwatch.daemon.sampling.budget import CpuBudget, longer_tick_s, own_cpu_s
from stallwatch.probes.pacing import Rates
from stallwatch.probes.probe import Context
from stallwatch.probes.queues.probe import QueueState
from stallwatch.schema.verdicts import Verdict

# The first ticks are short, since they find the jobs and their symbols.
FIRST_TICKS = 10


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

    @property
    def tick_s(self) -> float:
        return self._interval_s if self._short_ticks_left else self._long_tick_s

    def speed_up(self) -> None:
        self._short_ticks_left = max(self._short_ticks_left, self._alert_ticks)

    def update(self, engine: Engine, changes: Sequence[Verdict], dropped: int) -> None:
        """Counts a tick, and speeds up if anything happened in it.

        A risk that only stays open does not count, since it may do so for months.
        """
        jobs = {job.id for job in current_jobs(engine.window)}
        changed = bool(changes or jobs - self._jobs) or dropped > self._dropped
        self._jobs, self._dropped, self._short_ticks_left = jobs, dropped, max(0, self._short_ticks_left - 1)
        stalls = any(verdict.kind == "stall" for verdict in engine.open_verdicts())
        if changed or stalls or engine.shows_loss or engine.needs_more_samples():
            self.speed_up()


class RateController:
    """Owns the sampling rate, and publishes it to the probes as `Context.rates`.

    An `embedded` daemon shares its process with a command. So its overhead cannot be measured and it has no budget,
    and it always counts as watched.
    """

    def __init__(self, context: Context, *, embedded: bool) -> None:
        self._context, self._embedded = context, embedded
        self._interval = AdaptiveInterval(context.config)
        self._budget = CpuBudget(context.config.budget, context.config.interval_s)
        self._tick_s = self._burst_until = self._next_burst = 0.0
        self._bursting = False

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

    def choose_tick_s(self, *, has_clients: bool) -> float:
        """Returns the length of the tick that is under way. A client shortens it, as far as the budget allows."""
        if has_clients or self._embedded:
            self._interval.speed_up()
        self._tick_s = max(self._interval.tick_s, self._budget.tick_s)
        self._publish()
        return self._tick_s

    def _publish(self) -> None:
        self._context.rates = Rates(self._tick_s, self._bursting, self._budget.stack_divisor)
