"""Sums ticks up into a digest."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.analyzers.answer.requests import with_coarse_times
from stallwatch.analyzers.engine.charges import Charge
from stallwatch.analyzers.history.figures import weighted_figures
from stallwatch.analyzers.history.names import names_in
from stallwatch.analyzers.history.playback import Playback
from stallwatch.analyzers.history.request_series import request_figures
from stallwatch.analyzers.window import KEEP_S
from stallwatch.config import Config
from stallwatch.samples import Jobs, Stack
from stallwatch.schema.history import Backdated, Digest, Series, Tick, VerdictSpan
from stallwatch.util.profiles import sum_stacks

STEP_S = 10.0
MAX_ON_CPU_STACKS, MAX_OFF_CPU_STACKS = 400, 150
RARE, OTHER_PROCESSES = "[rarer stacks]", "[other processes]"


def _mean(weighted: Sequence[tuple[float, float]]) -> float:
    return math.fsum(value * weight for value, weight in weighted) / sum(weight for _, weight in weighted)


def _series(ticks: Sequence[Tick], step_s: float) -> tuple[tuple[float, ...], tuple[Series, ...]]:
    """Returns the end time of each step, and each figure's mean by step. With a `step_s` of 0, a step is one tick."""
    ends: dict[int, float] = {}
    ticks_of: defaultdict[int, list[Tick]] = defaultdict(list)
    values: defaultdict[tuple[str, str], dict[int, list[tuple[float, float]]]] = defaultdict(dict)
    for index, tick in enumerate(ticks):
        step = int((tick.frame.clock - ticks[0].frame.clock) / step_s + 0.01) if step_s else index
        ends[step] = tick.frame.time
        ticks_of[step].append(tick)
        for (name, subject, value), weight in weighted_figures(tick.frame):
            values[name, subject].setdefault(step, []).append((value, weight))
    for step, some in ticks_of.items():
        for name, subject, value in request_figures(some):
            values[name, subject][step] = [(value, 1)]
    series = []
    for (name, subject), by_step in values.items():
        means = tuple(float(f"{_mean(by_step[step]):.3g}") if step in by_step else None for step in ends)
        series.append(Series(name=name, subject=subject, values=means))
    return tuple(round(end, 1) for end in ends.values()), tuple(series)


def _verdict_spans(ticks: Sequence[Tick], charges: Iterable[Charge]) -> tuple[VerdictSpan, ...]:
    """Returns a span for each verdict that was open, and one more each time that it passed to another job."""
    times: defaultdict[tuple[str, str | None], list[float]] = defaultdict(list)
    for tick in ticks:
        for verdict in tick.verdicts:
            if verdict.state == "open":
                times[verdict.id, verdict.job].append(tick.frame.time)
    charged: defaultdict[tuple[str, str | None], list[Charge]] = defaultdict(list)
    for charge in charges:
        charged[charge.verdict, charge.job].append(charge)
    return tuple(
        VerdictSpan(
            id=name,
            first_time=open_at[0],
            last_time=open_at[-1],
            lost_s=round(sum(one.lost_s for one in charged[name, job]), 3),
            lost_gpu_s=round(sum(one.lost_s * one.gpus for one in charged[name, job]), 3),
            job=job,
            backdated=tuple(
                Backdated(clock=one.clock, lost_s=one.lost_s)
                for one in charged[name, job]
                if one.clock < ticks[0].frame.clock
            ),
        )
        for (name, job), open_at in times.items()
    )


def _heaviest(stacks: Sequence[Stack], most: int | None) -> tuple[Stack, ...]:
    """Keeps the `most` heaviest stacks. The rest are merged by process, so that their time still counts."""
    ranked = sorted(stacks, key=lambda stack: -stack.count)
    rest: Counter[tuple[int, str]] = Counter()
    for stack in ranked[most:] if most else ():
        rest[stack.pid, stack.name] += stack.count
    processes = dict(rest.most_common(most))
    if others := rest.total() - sum(processes.values()):
        processes[0, OTHER_PROCESSES] = others
    rare = (Stack(pid=pid, tid=0, name=name, frames=(RARE,), count=us) for (pid, name), us in processes.items())
    return (*ranked[:most], *rare)


def digest_of(
    ticks: Sequence[Tick], config: Config, host: str, configuration: Mapping[str, str], *, fine: bool = False
) -> Digest:
    """Summarises ticks, of which the first must be a keyframe.

    A `fine` digest has every tick's figures and every stack.
    """
    playback, builder = Playback(config, host), AnswerBuilder(whole=True)
    charges: list[Charge] = []
    for tick in ticks:
        builder.add(playback.step(tick))
        charges += playback.charges.latest
    answer = builder.answer(playback, configuration, KEEP_S, repeats=True)
    if answer.signals.jobs and not fine:
        jobs = tuple(map(with_coarse_times, answer.signals.jobs))
        answer = replace(answer, signals=replace(answer.signals, jobs=jobs))
    samples = [sample for tick in ticks for sample in tick.frame.samples]
    of_jobs = [sample for sample in samples if isinstance(sample, Jobs)]
    members: defaultdict[str, set[int]] = defaultdict(set)
    for job in (job for sample in of_jobs for job in sample.jobs):
        members[job.id].update(job.pids)
    times, series = _series(ticks, 0 if fine else STEP_S)
    traced = any(sample.waiting is not None for sample in of_jobs)
    return Digest(
        first_time=ticks[0].frame.time,
        last_time=ticks[-1].frame.time,
        watched_s=round(ticks[-1].frame.clock - ticks[0].frame.clock + (ticks[0].frame.tick_s or config.interval_s), 3),
        answer=answer,
        sight=dict(builder.coverage),
        spells=_verdict_spans(ticks, charges),
        times=times,
        series=series,
        on_cpu=_heaviest(sum_stacks(samples), None if fine else MAX_ON_CPU_STACKS),
        off_cpu=_heaviest(sum_stacks(of_jobs, off_cpu=True), None if fine else MAX_OFF_CPU_STACKS) if traced else None,
        members={job: tuple(sorted(pids)) for job, pids in members.items()},
        names={name: kind for sample in (*ticks[0].carried, *samples) for name, kind in names_in(sample) if name},
    )
