"""Follows the jobs' steps for the metrics: counters, gauges of the last minute, and productive GPU time."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from msgspec.structs import asdict

from stallwatch.analyzers.answer.steps import StepTotals, merge_steps
from stallwatch.analyzers.engine.charges import Charge
from stallwatch.analyzers.gpu_idle import most_idle_share
from stallwatch.analyzers.queries.steps import steps_in, steps_of
from stallwatch.analyzers.window import Window
from stallwatch.daemon.metrics.catalogue import Series, Value
from stallwatch.samples import Job, Jobs, JobSteps, Steps
from stallwatch.schema.steps import StepSignal

# A job's steps are summed in periods of this length. The gauges cover the last period and the one under way.
PERIOD_S = 30.0
NO_GPU, UNTIMED = "none", "untimed"


class _Period:
    """Sums one job's steps, GPU time and losses for a while."""

    def __init__(self, start: float, before: "_Period | None" = None) -> None:
        self.start, self.totals = start, StepTotals()
        self.gpu_s = self._lost_gpu_s = self._backdated_gpu_s = 0.0
        self._earlier: StepSignal | None = before.totals.of_job() if before else None
        self._earlier_goodput: float | None = before.goodput() if before else None

    def charge(self, charge: Charge) -> None:
        if charge.clock > self.start:
            self._lost_gpu_s += charge.lost_s * charge.gpus
        else:
            self._backdated_gpu_s += charge.lost_s * charge.gpus

    def goodput(self) -> float | None:
        """Returns its goodput, or the earlier one until a step has ended in it."""
        own = self.totals.goodput()
        return self._earlier_goodput if own is None else own

    def productive_gpu_s(self) -> float:
        """Follows `with_cost`. A loss that was found late has lowered the goodput of its own period already."""
        goodput, left_s = self.goodput(), self.gpu_s - self._lost_gpu_s
        return left_s - self._backdated_gpu_s if goodput is None else min(left_s, goodput * self.gpu_s)

    def gauges(self) -> dict[str, float | None]:
        own = self.totals.of_job()
        if not (steps := merge_steps([self._earlier, own])):
            return {}
        parts = ((self._earlier_goodput, self._earlier), (self.goodput(), own))
        known = [(share, one.span_s) for share, one in parts if share is not None and one and one.span_s]
        whole_s = sum(span_s for _, span_s in known)
        return {
            "step_median_seconds": steps.median_s,
            "step_p99_seconds": steps.p99_s,
            "step_baseline_seconds": own.baseline_s if own else None,
            "step_idle_seconds": steps.idle_s,
            "goodput_ratio": sum(share * span_s for share, span_s in known) / whole_s if whole_s else self.goodput(),
        }


def _is_stepping(steps: JobSteps | None) -> bool:
    return any(rank.counted_by for rank in steps.ranks) if steps else False


def _finished(steps: JobSteps, gpu: str) -> Iterator[tuple[Series, float]]:
    """Yields the steps that a job finished in one tick, and their seconds by phase, as means over its ranks."""
    ranks = [rank for rank in steps.ranks if rank.counted_by]
    yield ("steps_total", gpu), fmean(sum(run.count for run in rank.runs) for rank in ranks)
    for run in (run for rank in ranks for run in rank.runs):
        phases = asdict(run.phases) if run.phases else {UNTIMED: run.training_s}
        for phase, seconds in (phases | {"checkpoint": run.checkpoint_s, "evaluation": run.evaluation_s}).items():
            yield ("step_seconds_total", gpu, phase), max(0.0, seconds) / len(ranks)


class StepMetrics:
    """Labels each job with its first GPU, since a label of its own would make new series without end."""

    def __init__(self, bounded: Callable[[str], str]) -> None:
        """`bounded` gives the label for a GPU's address."""
        self._bounded = bounded
        self._jobs: Sequence[Job] = ()
        self._periods: dict[str, _Period] = {}
        self._ended_gpu_s = self._counted_gpu_s = 0.0
        """The productive GPU time of the periods that have ended, and that which the counter has been given."""

    def _label(self, job: Job) -> str:
        first = min((gpu for rank in job.ranks for gpu in rank.accelerators), default=None)
        return self._bounded(first) if first else NO_GPU

    def add(
        self, window: Window, sample: Jobs, jobs: Sequence[Job], charges: Sequence[Charge]
    ) -> Iterator[tuple[Series, float]]:
        """Takes one tick of the jobs, and yields what to add to the counters."""
        self._jobs, span_s, of_tick = jobs, sample.span_s or 0.0, window.latest(Steps)
        self._renew_periods(sample.clock - span_s)
        for job in jobs:
            period = self._periods[job.id]
            period.gpu_s += span_s * job.gpus
            if _is_stepping(steps_in(of_tick, job)):
                period.totals.add(window, sample, job, most_idle_share(window, job, sample.clock))
        for charge in (charge for charge in charges if charge.job in self._periods):
            self._periods[charge.job].charge(charge)
        # A counter cannot fall, so after a loss that was found late it stands still until that is made up.
        productive_s = self._ended_gpu_s + sum(period.productive_gpu_s() for period in self._periods.values())
        yield ("productive_gpu_seconds_total",), max(0.0, productive_s - self._counted_gpu_s)
        self._counted_gpu_s = max(self._counted_gpu_s, productive_s)

    def finished(self, sample: Steps) -> Iterator[tuple[Series, float]]:
        """Yields what one sample of steps adds to the counters."""
        for job in self._jobs:
            if (steps := steps_in(sample, job)) and _is_stepping(steps):
                yield from _finished(steps, self._label(job))

    def _renew_periods(self, start: float) -> None:
        before, self._periods = self._periods, {}
        for job in self._jobs:
            if (period := before.get(job.id)) and start - period.start < PERIOD_S:
                self._periods[job.id] = before.pop(job.id)
            else:
                self._periods[job.id] = _Period(start, period)
        self._ended_gpu_s += sum(period.productive_gpu_s() for period in before.values())

    def gauges(self, window: Window) -> Iterator[Value]:
        """Yields the gauges of each job whose steps are seen. Of jobs with one label, that with most ranks has them."""
        stepping = (job for job in self._jobs if _is_stepping(steps_of(window, job)))
        by_label = {self._label(job): job for job in sorted(stepping, key=lambda job: (len(job.ranks), job.id))}
        for label, job in by_label.items():
            yield from (((name, label), value) for name, value in self._periods[job.id].gauges().items())
