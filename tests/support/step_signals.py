"""Simulated step figures, put into answers as they would be after a look at a training job."""

from msgspec.structs import replace

from stallwatch.schema.steps import HotLine, PhaseShares, StepChange, StepSignal
from stallwatch.util.step_times import bucket_of
from support.history import THROTTLED
from support.samples import Player, job, rank

USUAL_MS = dict.fromkeys(PhaseShares.__struct_fields__, 0) | {
    "input": 15,
    "forward": 90,
    "backward": 165,
    "optimizer": 30,
}
LINES = (
    HotLine("input", "main (app/train.py:40)", 0.01),
    HotLine("input", "read_shard (app/data.py:12)", 0.27),
    HotLine("backward", "step (app/train.py:52)", 0.4),
)
SLOWER = StepChange(now_s=0.412, before_s=0.3, phase="input", grown_s=0.105, ranks=(5,), unexplained_share=0.09)


def steps(count=100, **changes):
    """Steps of 300 ms. `changes` are the milliseconds of a phase, or fields of the signal."""
    phases = USUAL_MS | {name: changes.pop(name) for name in USUAL_MS if name in changes}
    wall_s = sum(phases.values()) / 1000
    step_s = round(wall_s - (phases["checkpoint"] + phases["evaluation"]) / 1000, 6)
    made = StepSignal(
        count=count,
        per_s=1 / wall_s if count else 0.0,
        median_s=step_s,
        p99_s=1.1 * step_s,
        baseline_s=0.3,
        phases=PhaseShares(**{name: ms / 1000 / wall_s for name, ms in phases.items()}),
        counted_by="optimizer",
        span_s=count * wall_s,
        times={bucket_of(step_s): count},
    )
    return replace(made, **changes)


def with_jobs(answer, *jobs):
    return replace(answer, signals=replace(answer.signals, jobs=jobs))


def training(signal, *of_ranks, **fields):
    """An answer on one healthy job with these steps. Unless ranks have their own, it has one rank."""
    of_ranks = of_ranks or (signal,)
    answer = Player().play(5, job(*(rank(70 + n, rank=n) for n in range(len(of_ranks))))).answer()
    (one,) = answer.signals.jobs
    ranks = tuple(replace(own, steps=its) for own, its in zip(one.ranks, of_ranks, strict=True))
    return with_jobs(answer, replace(one, **{"steps": signal, "ranks": ranks, "name": "train.py"} | fields))


def stall(change=SLOWER, gpu_hours=14.0, **fields):
    """A verdict that has slowed the steps."""
    (verdict,) = Player().play(5, THROTTLED).answer().verdicts
    return replace(verdict, steps=change, lost=replace(verdict.lost, gpu_hours=gpu_hours), **fields)
