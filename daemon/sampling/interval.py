"""Lengthens the ticks of a healthy node that nobody watches. A tick's overhead hardly depends on its length."""

from collections.abc import Sequence

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.config import Config
from stallwatch.daemon.sampling.budget import longer_tick_s
from stallwatch.samples import Jobs
from stallwatch.schema.verdicts import Verdict

# The first ticks are short, since they find the jobs and their symbols.
FIRST_TICKS = 10


class AdaptiveInterval:
    """Keeps the ticks short for a while after anything has happened, and long otherwise."""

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
        sample = engine.window.latest(Jobs)
        jobs = {job.id for job in sample.jobs} if sample else set()
        changed = bool(changes or jobs - self._jobs) or dropped > self._dropped
        self._jobs, self._dropped, self._short_ticks_left = jobs, dropped, max(0, self._short_ticks_left - 1)
        stalls = any(verdict.kind == "stall" for verdict in engine.open_verdicts())
        if changed or stalls or engine.shows_loss or engine.needs_more_samples():
            self.speed_up()
