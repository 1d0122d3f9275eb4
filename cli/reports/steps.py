"""Works out what a report says on a job's steps: their time over the job's own period, and where that time goes."""

from collections.abc import Sequence
from dataclasses import dataclass

from stallwatch.analyzers.history.figures import BASELINE_MS, STEP_MS
from stallwatch.analyzers.history.slim import SlimDigest
from stallwatch.cli.reports.charts import grid_for, own_timeline
from stallwatch.cli.reports.timeline import MS_A_STEP, Timeline, Track
from stallwatch.cli.step_text import phase_shares
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.steps import HotLine, StepSignal
from stallwatch.schema.verdicts import Verdict

HOST_TIME = "Phases are the host's time: on a GPU, the work is queued. All shares are of the job's wall time."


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


def _chart(job: JobSignal, stretches: Sequence[Sequence[SlimDigest]], verdicts: Sequence[Verdict]) -> StepChart | None:
    if not (timeline := own_timeline(job, stretches, verdicts, "steps")):
        return None
    keys = (STEP_MS, job.id), (BASELINE_MS, job.id)
    points = timeline.points(keys)
    steps, baseline = (points.get(key, []) for key in keys)
    if not (grid := grid_for(steps, baseline)):
        return None
    return StepChart(
        timeline,
        Track("mean step time", MS_A_STEP, steps, grid[-1]),
        Track("its baseline", MS_A_STEP, baseline, grid[-1]) if baseline else None,
        grid,
    )


def step_section(
    job: JobSignal, steps: StepSignal, stretches: Sequence[Sequence[SlimDigest]], verdicts: Sequence[Verdict]
) -> StepSection:
    phases = [
        Phase(name, share, [line for line in steps.lines if line.phase == name])
        for name, share in phase_shares(steps).items()
    ]
    return StepSection(job, _chart(job, stretches, verdicts), phases)
