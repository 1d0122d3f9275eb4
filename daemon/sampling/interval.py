"""Lengthens the ticks of a calm node that nobody watches. Most of the daemon's cost is that of a tick, however long."""

from collections.abc import Sequence

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.config import Config
from stallwatch.daemon.sampling.budget import longer_tick_s
from stallwatch.samples import Jobs
from stallwatch.schema.verdicts import Verdict

# The first ticks find the jobs and their code.
FIRST_TICKS = 10


class AdaptiveInterval:
    def __init__(self, config: Config) -> None:
        self._interval_s = config.interval_s
        self._calm_s = longer_tick_s(config.interval_s, config.budget.calm_factor)
        self._alert_ticks = config.tracker.confirm_intervals + 2
        self._ticks_left = FIRST_TICKS
        self._jobs: set[str] = set()
        self._dropped = 0

    @property
    def tick_s(self) -> float:
        return self._interval_s if self._ticks_left else self._calm_s

    def speed_up(self) -> None:
        self._ticks_left = max(self._ticks_left, self._alert_ticks)

    def review(self, engine: Engine, changes: Sequence[Verdict], dropped: int) -> None:
        """After each tick. A risk that only stays open is calm: it may do so for months."""
        sample = engine.window.latest(Jobs)
        jobs = {job.id for job in sample.jobs} if sample else set()
        changed = bool(changes or jobs - self._jobs) or dropped > self._dropped
        self._jobs, self._dropped, self._ticks_left = jobs, dropped, max(0, self._ticks_left - 1)
        stalls = any(verdict.kind == "stall" for verdict in engine.open_verdicts())
        if changed or stalls or engine.shows_loss or engine.suspicious():
            self.speed_up()
