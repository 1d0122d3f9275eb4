"""Takes a job's step time from a recording or a saved answer, as a result that compares with a training log's."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from stallwatch.cli.nodes.files import is_answer_or_recording, read_named_node
from stallwatch.daemon.history.excerpt import read_excerpt
from stallwatch.daemon.history.packed import packed_tick
from stallwatch.daemon.history.reader import is_history, open_history
from stallwatch.errors import StallwatchError
from stallwatch.probes.files.results.step_times import WARM_UP_SHARE, max_outliers
from stallwatch.samples import Steps
from stallwatch.schema.acceptance import Measure
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.steps import StepSignal
from stallwatch.schema.verdicts import Answer
from stallwatch.text import count, some_of
from stallwatch.util.step_times import quantile_s, seconds_of
from stallwatch.util.times import Range

MIN_STEPS = 5
MAX_SLOW_START_STEPS = 3

Times = Mapping[int, int]
"""A histogram of step times, as in `util.step_times`."""


def is_recorded(path: str) -> bool:
    """Tells whether the file is a recording or a saved answer. A log that only ends in an answer stays a log."""
    if is_history(Path(path)):
        return True
    with suppress(OSError):
        if is_answer_or_recording(path):
            with open(path, "rb") as file:
                return file.read(64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")
    return False


def _drop_slowest(times: Counter[int], most: int, over_s: float) -> None:
    for bucket in sorted(times, reverse=True):
        if seconds_of(bucket) > over_s:
            dropped = min(most, times[bucket])
            times[bucket], most = times[bucket] - dropped, most - dropped


def steady_step_s(parts: Sequence[Times]) -> float:
    """Returns the mean of consecutive histograms without the warm-up and the rare pauses, as is done for a log.

    Where their order does not tell the first tenth, a few slow steps are taken to be the start.
    """
    whole, passed, kept = sum(sum(part.values()) for part in parts), 0, Counter[int]()
    for part in parts:
        size = sum(part.values())
        if passed >= WARM_UP_SHARE * whole or passed + size > whole / 2:
            kept.update(part)
        passed += size
    usual_s = quantile_s(kept, 0.5) or 0.0
    if kept.total() == whole:
        _drop_slowest(kept, min(MAX_SLOW_START_STEPS, round(WARM_UP_SHARE * whole)), 1.5 * usual_s)
    _drop_slowest(kept, max_outliers(kept.total()), 3 * usual_s)
    return sum(seconds_of(bucket) * steps for bucket, steps in kept.items()) / kept.total()


def _training_job(name: str, answer: Answer) -> tuple[JobSignal, StepSignal]:
    """Returns the one job that made steps. Raises an error that says why there is none, or that there are several."""
    jobs, found = answer.signals.jobs or (), list[tuple[JobSignal, StepSignal]]()
    for job in jobs:
        if job.steps and not any(job.id in one.overlaps or one.id in job.overlaps for one, _ in found):
            found.append((job, job.steps))
    if not found:
        why = next((job.steps_unknown for job in jobs if job.steps_unknown), None)
        raise StallwatchError(f"{name}: it shows no job's steps" + (f": {why}" if why else ""))
    if len(found) > 1:
        raise StallwatchError(
            f"{name}: it has the steps of several jobs, {some_of(job.id for job, _ in found)}; give the output of"
            " `stallwatch analyze --json` or `stallwatch check --json` with `--pid` or `--cgroup`, which choose one"
        )
    return found[0]


def _times_by_tick(path: Path, job: str) -> list[list[Times]]:
    """Returns each rank's histograms in their order, or none if only digests are left of a part of the recording."""
    by_rank: defaultdict[int, list[Times]] = defaultdict(list)
    with open_history(path) as history:
        if not all(segment.detail_bytes for segment in history.segments):
            return []
        kind = packed_tick(Steps)
        ticks = (tick for segment in history.segments for tick in history.ticks(segment, kind))
        samples = (one for tick in ticks for one in tick.frame.samples)
        for steps in (steps for one in samples if isinstance(one, Steps) for steps in one.jobs if steps.id == job):
            for rank in (rank for rank in steps.ranks if rank.times):
                by_rank[rank.pid].append(rank.times)
    return list(by_rank.values())


def step_run(name: str, answer: Answer, recording: Path | None = None) -> tuple[Measure, Answer]:
    """Returns the step time of an answer's training job, and the answer with other jobs' stalls as notes.

    Of ranks that differ, the slowest counts. `name` stands for the run in an error message.
    """
    job, steps = _training_job(name, answer)
    series = (_times_by_tick(recording, job.id) if recording else []) or [[steps.times]]
    series = [[{bucket: n for bucket, n in part.items() if n > 0} for part in parts] for parts in series]
    sizes = [sum(sum(part.values()) for part in parts) for parts in series]
    if (made := min(steps.count, max(sizes))) < MIN_STEPS:
        raise StallwatchError(
            f"{name}: it has {count(made, 'step')} of {job.id}, and {MIN_STEPS} are needed; watch longer"
        )
    # A rank with far fewer steps has only just started, or has died.
    value = max(steady_step_s(parts) for parts, size in zip(series, sizes, strict=True) if 4 * size >= max(sizes))
    shape = {} if steps.counted_by == "output" else {"a step's mark": steps.counted_by}
    measure = Measure(
        kind="training", name="step time", unit="s", is_time=True, shape=shape, values=(value,), seconds=steps.span_s
    )
    own = (job.id, *job.overlaps)
    verdicts = (
        one if one.job in (None, *own) or one.drain else replace(one, kind="note", lost=None) for one in answer.verdicts
    )
    return measure, replace(answer, verdicts=tuple(verdicts))


def read_step_run(path: str) -> tuple[Measure, Answer]:
    """Returns what `step_run` does, for a recording or a saved answer."""
    if is_history(Path(path)):
        return step_run(path, read_excerpt(Path(path), Range()).answer, Path(path))
    return step_run(path, read_named_node(path))
