"""Answers the cases' questions about a job's steps: how they compare with its baseline, and what grew."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import astuple, replace

from stallwatch.analyzers.case import CannotTell, NotApplicable, Unjudgeable, lacks
from stallwatch.analyzers.queries import step_lines
from stallwatch.analyzers.queries.jobs import NO_JOB, current_jobs
from stallwatch.analyzers.window import Window
from stallwatch.samples import Baseline, Job, Jobs, JobSteps, Pace, Phases, RankSteps, StepRun, Steps
from stallwatch.schema.steps import StepChange
from stallwatch.util.step_times import bucket_of, quantile_s

# Steps must have grown by this share for a phase or a rank to be named.
LEAST_GROWTH = 0.04
# Step times are given as medians if those show this part of the slowdown that the means show.
MEDIANS_SHOW = 0.75
# The ends of runs and of blocks are rounded differently.
ROUNDING_S = 0.001
NO_STEPS = CannotTell("the job has made no training step", "look again while it trains", idle=True)
PAUSED = CannotTell("the job makes no steps at the moment", "look again while it trains", idle=True)


def steps_in(sample: Steps | None, job: Job) -> JobSteps | None:
    return next((one for one in sample.jobs if one.id == job.id), None) if sample else None


def steps_of(window: Window, job: Job) -> JobSteps | None:
    return steps_in(window.latest(Steps), job)


def stepping_jobs(window: Window) -> list[tuple[Job, JobSteps] | CannotTell]:
    """Returns each job of a framework with its steps, or why they are unknown. With no such job it ends the case."""
    sample, jobs = window.latest(Steps), [job for job in current_jobs(window) if job.ranks]
    if sample is None:
        raise Unjudgeable(lacks(window, Steps))
    found = [(job, steps) for job in jobs if (steps := steps_in(sample, job))]
    if not found:
        raise Unjudgeable(NotApplicable() if jobs else NO_JOB)
    return [
        (job, steps)
        if any(rank.counted_by for rank in steps.ranks)
        else CannotTell(steps.reason, steps.enable)
        if steps.reason
        else NO_STEPS
        for job, steps in found
    ]


class Stretch(NamedTuple):
    """Holds the steps that one rank made in some stretch of time."""

    rank: RankSteps
    runs: list[StepRun]
    waited_share: float
    """The share of that time in which it waited for other ranks."""
    times: Counter[int]
    """The steps of the ticks that hold these runs, as in `RankSteps`."""

    @property
    def steps(self) -> int:
        return sum(run.count for run in self.runs)

    @property
    def pace(self) -> Pace:
        mean_s = sum(run.training_s for run in self.runs) / self.steps
        median_s = quantile_s(self.times, 0.5) or mean_s
        if bucket_of(median_s) == bucket_of(mean_s):  # the mean is the more exact
            median_s = mean_s
        timed = [astuple(run.phases) for run in self.runs if run.phases]
        scale = mean_s / (sum(map(sum, timed)) or 1.0)
        phases = Phases(*(scale * sum(column) for column in zip(*timed, strict=True))) if timed else None
        return Pace(mean_s=mean_s, median_s=median_s, phases=phases, waited_s=self.waited_share * mean_s)

    def lost_share(self, baseline: Baseline) -> float:
        """Returns the share of the time that it lost against a baseline, with its pauses and an overdue step."""
        span_s, count = sum(run.span_s for run in self.runs), self.steps
        if self.rank.idle_s > span_s / count:
            span_s, count = span_s + self.rank.idle_s, count + 1
        return 1 - count * baseline.pace.mean_s / span_s

    def error(self, baseline: Baseline) -> float:
        """Returns how far `lost_share` varies by chance."""
        return max(baseline.block_spread, baseline.step_spread / float(self.steps**0.5))


def stretches_of(window: Window, job: Job, start: float, begun_after: float, until: float = math.inf) -> list[Stretch]:
    """Returns each rank's steps that ended after `start`, or else its latest. Ranks that have none are left out.

    Steps that began well before `begun_after` do not count, nor do those that ended after `until` if there are others.
    """
    latest = window.latest(Steps)
    if latest is None or (steps := steps_in(latest, job)) is None:
        return []
    seconds = latest.clock - start + window.interval_s
    earlier = [rank for one in window.last(Steps, seconds) if (of_job := steps_in(one, job)) for rank in of_job.ranks]
    samples = (one for one in window.last(Jobs, latest.clock - start) if one.clock - (one.span_s or 0.0) < until)
    ticks = [one for sample in samples for one in sample.jobs if one.id == job.id]
    stretches = []
    for rank in steps.ranks:
        own = [one for one in earlier if one.pid == rank.pid and one.runs]
        runs = [run for one in own for run in one.runs if run.end > start]
        runs = [run for run in runs if run.end <= until + ROUNDING_S] or runs
        runs = [run for run in runs or filter(None, [rank.last]) if run.end - 0.75 * run.span_s >= begun_after]
        threads = [thread for one in ticks for thread in one.ranks if thread.pid == rank.pid]
        waited_s = sum(wait.wait_s for thread in threads for wait in thread.waits if wait.kind == "rank")
        wall_s = sum(thread.ledger.wall_s for thread in threads if thread.ledger)
        if sum(run.training_s for run in runs) > 0 and all(run.count for run in runs):
            times = Counter[int]()
            for one in own:
                if runs[0].end <= one.runs[len(one.runs) // 2].end <= runs[-1].end:
                    times.update(one.times)
            stretches.append(Stretch(rank, runs, waited_s / (wall_s or 1.0), times))
    return stretches


class _Growth(NamedTuple):
    """Compares one rank's steps with its baseline."""

    rank: RankSteps
    now: Pace
    before: Pace

    @property
    def step_s(self) -> float:
        return self.now.mean_s - self.before.mean_s

    @property
    def own_work_s(self) -> float:
        return self.step_s - (self.now.waited_s - self.before.waited_s)


def _phase_that_grew(growths: Sequence[_Growth]) -> tuple[str | None, float | None]:
    rows = [
        [now_s - before_s for now_s, before_s in zip(astuple(one.now.phases), astuple(one.before.phases), strict=True)]
        for one in growths
        if one.now.phases and one.before.phases
    ]
    if not rows:
        return None, None
    grown_s, phase = max(zip(map(fmean, zip(*rows, strict=True)), Phases.__struct_fields__, strict=True))
    return phase, round(grown_s, 6)


def _has_grown(growths: Sequence[_Growth]) -> bool:
    return sum(one.step_s for one in growths) >= LEAST_GROWTH * sum(one.before.mean_s for one in growths)


def _growths(stretches: Sequence[Stretch]) -> list[_Growth]:
    return [_Growth(one.rank, one.pace, one.rank.baseline.pace) for one in stretches if one.rank.baseline]


def times_of(stretches: Sequence[Stretch]) -> StepChange:
    """Returns only the step times: medians, or means if the slowdown is in too few steps for medians to show it."""
    return _times_of(stretches, _growths(stretches))


def _times_of(stretches: Sequence[Stretch], growths: Sequence[_Growth]) -> StepChange:
    if not growths:
        return StepChange(now_s=round(fmean(one.pace.median_s for one in stretches), 6))
    now_s, before_s = fmean(one.now.median_s for one in growths), fmean(one.before.median_s for one in growths)
    if _has_grown(growths):
        mean_s, mean_before_s = fmean(one.now.mean_s for one in growths), fmean(one.before.mean_s for one in growths)
        if now_s / before_s - 1 < max(LEAST_GROWTH, MEDIANS_SHOW * (mean_s / mean_before_s - 1)):
            now_s, before_s = mean_s, mean_before_s
    elif not all(one.rank.baseline and one.rank.baseline.healthy for one in growths):
        return StepChange(now_s=round(now_s, 6))  # a baseline that was learnt during the stall is not from before it
    return StepChange(now_s=round(now_s, 6), before_s=round(before_s, 6))


def change_of(window: Window, job: Job, stretches: Sequence[Stretch], blamed: Collection[int] = ()) -> StepChange:
    """Compares the steps with the baseline. `blamed` are the ranks that a case has found at fault."""
    times = _times_of(stretches, growths := _growths(stretches))
    if not (growths and _has_grown(growths)):
        return times
    grown_s, most_s = max(one.step_s for one in growths), max(one.own_work_s for one in growths)
    late = [one for one in growths if one.rank.rank in blamed]
    late = late or [one for one in growths if one.own_work_s >= max(most_s, grown_s / 2) / 2] or growths
    phase, phase_s = _phase_that_grew(late)
    start = min(run.end - run.span_s for one in stretches for run in one.runs)
    paces = {one.rank.pid: one.now.mean_s for one in late}
    lines = step_lines.grown_lines(window, job, paces, start, grown_s)
    if phase == "forward" and lines and not late[0].rank.has_loader:  # only its stacks tell forward from the rest
        phase = "forward" if lines[0].phase == "forward" else "other"
    return replace(
        times,
        phase=phase,
        grown_s=phase_s,
        ranks=tuple(one.rank.rank for one in late if one.rank.rank is not None) if len(late) < len(growths) else (),
        functions=tuple(line.function for line in lines),
    )


def ranks_with_new_work(window: Window, job: Job, least_growth: float, seconds: float) -> tuple[int, ...]:
    """Returns the ranks in whose own code the steps of the last `seconds` have grown by that share of the baseline.

    It is empty if they have grown less, or on all ranks alike.
    """
    steps = steps_of(window, job)
    paces = [(one.recent, one.baseline) for one in steps.ranks] if steps else []
    is_slower = (now and usual and now.mean_s >= (1 + least_growth) * usual.pace.mean_s for now, usual in paces)
    if not (paces and all(is_slower)):
        return ()
    start = window.require_latest(Steps).clock - seconds
    stretches = stretches_of(window, job, start, start)
    change = change_of(window, job, stretches) if stretches else None
    return change.ranks if change and change.functions else ()
