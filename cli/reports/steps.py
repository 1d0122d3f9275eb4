"""Works out what a report says on a job's steps: their time over the job's own period, and where that time goes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stallwatch.analyzers.history.figures import BASELINE_MS, STEP_MS
from stallwatch.cli.reports.timeline import MS_A_STEP, Timeline, Track
from stallwatch.cli.step_text import phase_shares
from stallwatch.schema.history import Digest
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.steps import HotLine, StepSignal
from stallwatch.schema.verdicts import Verdict

HOST_TIME = "Phases are the host's time: on a GPU, the work is queued. All shares are of the job's wall time."
MAX_GRID_LINES = 5
# The scale ends at this many times the usual step time, so that a step that compiles does not flatten the rest.
MAX_PEAK, USUAL_QUANTILE = 3, 0.95


@dataclass(frozen=True)
class StepChart:
    """Holds a job's step time and baseline on one scale, over a time axis with the job's verdicts."""

    timeline: Timeline
    steps: Track
    baseline: Track | None
    grid: list[float]
    """Round values from 0 to the top of the scale."""

    @property
    def cut_peak(self) -> float | None:
        """Returns the highest step time, if it is beyond the scale."""
        peak = max(self.steps.values)
        return peak if peak > self.steps.full else None


@dataclass(frozen=True)
class Phase:
    """Holds one phase's share of a job's wall time, and its heaviest lines."""

    name: str
    share: float
    lines: Sequence[HotLine]


@dataclass(frozen=True)
class StepSection:
    """Holds all that a report shows of one job's steps. An answer with no history has no chart."""

    job: JobSignal
    chart: StepChart | None
    phases: Sequence[Phase]


def _grid(highest: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(highest / MAX_GRID_LINES))
    spacing = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * MAX_GRID_LINES >= highest)
    return [spacing * line for line in range(math.ceil(highest / spacing) + 1)]


def _while_stepping(stretch: Sequence[Digest], job: str) -> Sequence[Digest]:
    """Cuts a stretch down to the time from a job's first step until it was last watched."""
    watched = [
        index
        for index, digest in enumerate(stretch)
        if any(one.id == job and one.steps for one in digest.answer.signals.jobs or ())
    ]
    return stretch[watched[0] : watched[-1] + 1] if watched else ()


def _chart(job: JobSignal, stretches: Sequence[Sequence[Digest]], verdicts: Sequence[Verdict]) -> StepChart | None:
    if not (own := [digests for stretch in stretches if (digests := _while_stepping(stretch, job.id))]):
        return None
    held = {span.id for digests in own for digest in digests for span in digest.spells}
    timeline = Timeline(own, [one for one in verdicts if one.job in (job.id, None) and one.id in held], [job])
    keys = (STEP_MS, job.id), (BASELINE_MS, job.id)
    points = timeline.points(keys)
    steps, baseline = (points.get(key, []) for key in keys)
    times = sorted(value for run in steps for _, value in run)
    if not times or times[-1] <= 0:
        return None
    usual = times[int(USUAL_QUANTILE * (len(times) - 1))] or times[-1]
    grid = _grid(max([min(times[-1], MAX_PEAK * usual), *(value for run in baseline for _, value in run)]))
    return StepChart(
        timeline,
        Track("mean step time", MS_A_STEP, steps, grid[-1]),
        Track("its baseline", MS_A_STEP, baseline, grid[-1]) if baseline else None,
        grid,
    )


def step_section(
    job: JobSignal, steps: StepSignal, stretches: Sequence[Sequence[Digest]], verdicts: Sequence[Verdict]
) -> StepSection:
    phases = [
        Phase(name, share, [line for line in steps.lines if line.phase == name])
        for name, share in phase_shares(steps).items()
    ]
    return StepSection(job, _chart(job, stretches, verdicts), phases)
