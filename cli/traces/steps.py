"""Draws one job in a trace: a track of steps and phases for each rank, and its step time as a counter."""

from collections.abc import Iterator
from itertools import pairwise

from msgspec.structs import asdict

from stallwatch.analyzers.history.figures import BASELINE_MS, STEP_MS, step_figures
from stallwatch.cli.traces.events import Child, TraceWriter, Track
from stallwatch.samples import JobSteps, RankSteps, StepRun
from stallwatch.schema.history import Digest, Series
from stallwatch.schema.signals import rank_label

COUNTERS = {STEP_MS: "step time", BASELINE_MS: "baseline"}


def _phases(run: StepRun, end: float) -> Iterator[Child]:
    """Lays a run's phases out one after the other. Their lengths are measured, and their order is not."""
    start = end - run.span_s
    training = asdict(run.phases) if run.phases else {"": run.training_s}
    for name, seconds in (training | {"evaluation": run.evaluation_s, "checkpoint": run.checkpoint_s}).items():
        if name and seconds:
            yield name, start, start + seconds
        start += seconds


class JobTrace:
    """Adds a job's steps to its process in a trace, from samples where they are kept, and else from digests."""

    def __init__(self, writer: TraceWriter, title: str) -> None:
        self._writer, self.pid = writer, writer.process(title)
        self._tracks: dict[tuple[int, int], Track] = {}
        self._counted: dict[str, tuple[float, float]] = {}
        """By counter, its latest time and value."""
        self.has_steps = False

    def add_steps(self, job: JobSteps, clock: float, offset_s: float) -> None:
        """Adds one tick's steps. `offset_s` turns a time on the monotonic `clock` into one in the trace."""
        for rank in sorted(job.ranks, key=lambda one: (one.rank is None, one.rank, one.pid)):
            if (key := (rank.pid, rank.started)) not in self._tracks and rank.counted_by:
                self._tracks[key] = self._writer.track(self.pid, rank_label(rank.rank, rank.pid))
            for run in rank.runs if key in self._tracks else ():
                self._add_run(self._tracks[key], rank, run, run.end + offset_s)
        began = min((run.end - run.span_s for rank in job.ranks for run in rank.runs), default=clock)
        for (name, _, value), _ in step_figures(job):
            self._count(name, began + offset_s, value)

    def _add_run(self, track: Track, rank: RankSteps, run: StepRun, end: float) -> None:
        if run.count > 0:
            name = "step" if run.count == 1 else f"{run.count} steps, summed"
            mean_ms = round(1000 * run.training_s / run.count, 3)
            details = {"steps": run.count, "mean_step_ms": mean_ms, "counted_by": rank.counted_by}
            self._writer.slice(track, "step", (name, end - run.span_s, end), details, list(_phases(run, end)))

    def add_series(self, digest: Digest, series: Series, shift_s: float) -> None:
        """Adds a digest's means to a counter. `shift_s` turns a wall time into one in the trace."""
        for (began, _), value in zip(pairwise((digest.first_time, *digest.times)), series.values, strict=False):
            if value is not None:
                self._count(series.name, began + shift_s, value)

    def _count(self, name: str, moment: float, value: float) -> None:
        """Sets a counter. It holds its value until the next, so `moment` is where the steps of a mean began."""
        last_moment, last_value = self._counted.get(name, (0.0, None))
        self.has_steps |= name == STEP_MS
        if name == STEP_MS or value != last_value:
            moment = max(moment, last_moment + 1e-3)
            self._counted[name] = moment, value
            self._writer.counter(self.pid, COUNTERS[name], moment, value)
