"""Sums up a trace's timeline: the figures that a user sees, and the steps that the cases judge."""

import re
from bisect import bisect_left
from statistics import median

from msgspec.structs import replace

from stallwatch.probes.files.jobs.names import MAX_RANKS, rank_in_path
from stallwatch.probes.files.reader import Reading, known
from stallwatch.probes.files.traces.gaps import Ranges
from stallwatch.probes.files.traces.launches import Launches, Mark, step_marks
from stallwatch.probes.files.traces.roles import Role
from stallwatch.probes.files.traces.sites import find_sites
from stallwatch.probes.files.traces.split import Split
from stallwatch.probes.files.traces.timeline import Timeline
from stallwatch.samples.traces import RankTrace, TraceStep, Use

# A first step that is so much longer than the others is a warm-up, or holds the profiler's own start.
WARM_UP_FACTOR = 1.5
# With more of its kernels missing, a trace's idle time means nothing.
MAX_UNRECORDED_SHARE = 0.2
_DISTRIBUTED = re.compile(r'"distributedInfo"\s*:\s*\{')
_GPU = re.compile(r'"deviceProperties"\s*:\s*\[[^\]]{0,2000}?"name"\s*:\s*"([^"]{1,80})"')
_HOST = re.compile(r'"host_name"\s*:\s*"([\w.-]{1,253})"', re.ASCII)


def _number(key: str, text: str) -> int | None:
    found = re.search(rf'"{key}"\s*:\s*(\d{{1,19}})', text, re.ASCII)
    return int(found[1]) if found else None


def _identity(file: str, header: str) -> RankTrace:
    """Returns what the header says of the process."""
    distributed, host = _DISTRIBUTED.search(header), _HOST.search(header)
    about = header[distributed.end() :] if distributed else ""
    rank, world_size = _number("rank", about), _number("world_size", about)
    if rank is None or rank >= MAX_RANKS:
        rank = rank_in_path(file)
    return RankTrace(source=file, rank=rank, world_size=world_size, host=host[1] if host else None)


def _unix_time(header: str, timestamp_us: float) -> float | None:
    """Newer traces count from a base in their header, and older ones from 1970."""
    time = (_number("baseTimeNanoseconds", header) or 0) / 1e9 + timestamp_us / 1e6
    return time if 1.5e9 < time < 4e9 else None


def _without_gpu(timeline: Timeline, marks: list[Mark], trace: RankTrace) -> RankTrace:
    if not (timeline.operators or timeline.calls or marks):
        why = "it is no trace of PyTorch's profiler" if timeline.events else "the trace has no events"
        return replace(trace, unjudged=trace.partial or why)
    why = f"{trace.partial} before the GPU's events" if trace.partial else "the trace has no events of a GPU"
    threads = {one.thread for role in (Role.STEP, Role.OPTIMIZER) for one in timeline.ranges(role)}
    loaders = Ranges(one for one in timeline.ranges(Role.LOADER) if one.thread in threads)
    shares = [loaders.overlap(one.start, one.end)[0] / (one.end - one.start) for one in marks if one.end > one.start]
    step_s = median(one.end - one.start for one in marks) / 1e6 if marks else None
    return replace(trace, unjudged=why, step_s=step_s, loading_share=median(shares) if shares else None)


def _add_first_batch(split: Split, marks: list[Mark], steps: list[int]) -> None:
    """Adds the wait for input before the GPU's first operation, unless it may be the loader's start.

    That is so if no later step has such a wait. Any other time before that operation may be the profiler's own.
    """
    first, *later = steps
    mark = marks[first - 1]
    waited_us, event = split.gaps.loaders.overlap(mark.start, split.first_us)
    others_us = [split.stretches[step].micros["input"] for step in later]
    if event and (max(others_us) >= waited_us / 4 if later else mark.number):
        split.stretches[first].micros["input"] += waited_us
        split.blame("input", waited_us, event, first)


def _add_edges(split: Split, marks: list[Mark], steps: list[int]) -> None:
    """Gives the first step the gap that begins the second, as far as the GPU also idles at the steps' outer edges.

    A gap that comes between all steps is otherwise seen once too seldom, and in two steps would seem not to recur.
    """
    first, second = (split.stretches[step].micros for step in steps[:2])
    before_us = max(0.0, split.first_us - marks[steps[0] - 1].start - first["input"])
    left_us = before_us + max(0.0, marks[steps[-1] - 1].end - split.last_us)
    uses: tuple[Use, ...] = ("sync", "host")
    for use in uses:
        added_us = min(left_us, max(0.0, second[use] - first[use]))
        first[use], left_us = first[use] + added_us, left_us - added_us


def _judged_steps(split: Split, marks: list[Mark]) -> list[int]:
    """Returns the places among the stretches of the steps that have work, without a warm-up."""
    steps = [at for at, one in enumerate(split.stretches[: len(marks) + 1]) if at and one.operations and one.span_us]
    if not steps:
        return []
    _add_first_batch(split, marks, steps)
    if len(steps) > 1:
        _add_edges(split, marks, steps)
    spans = [split.stretches[step].span_us for step in steps]
    return steps[1:] if len(steps) > 1 and spans[0] > WARM_UP_FACTOR * median(spans[1:]) else steps


def _why_host_is_unseen(launches: Launches) -> str | None:
    if len(launches.processes) > 1:
        return "the trace joins several processes"
    return None if launches.are_tied else "the trace lacks the calls that launched its kernels"


def _with_gpu(timeline: Timeline, marks: list[Mark], launches: Launches, split: Split, trace: RankTrace) -> RankTrace:
    judged = _judged_steps(split, marks)
    places = judged or [at for at, one in enumerate(split.stretches) if one.operations and one.span_us]
    stretches = [split.stretches[at] for at in places]
    steps = tuple(
        TraceStep(
            seconds={use: micros / 1e6 for use, micros in one.micros.items() if micros > 0},
            number=marks[at - 1].number if judged else None,
            collectives=one.collectives,
        )
        for at, one in zip(places, stretches, strict=True)
    )
    # The host may run ahead of the GPU for all of a short trace, so the slower of the two sets the pace.
    paces = ([marks[at - 1].end - marks[at - 1].start for at in judged], [one.span_us for one in stretches])
    operations = sum(one.operations for one in split.stretches)
    missing = bisect_left(launches.unrecorded, split.last_us) - bisect_left(launches.unrecorded, split.first_us)
    if missing > MAX_UNRECORDED_SHARE * (operations + missing):
        return replace(trace, unjudged=f"the trace lacks the kernels of {missing:,} launches")
    if not any(step.seconds.keys() & {"compute", "communication"} for step in steps):
        return replace(trace, unjudged="the trace has no kernels")
    return replace(
        trace,
        steps=steps,
        step_s=max(map(median, paces)) / 1e6 if judged else None,
        sites=find_sites(timeline, split.costliest(set(places)), trace.source),
        launches=sum(one.operations for one in stretches),
        host_unseen=_why_host_is_unseen(launches),
        has_operators=any(role in (Role.OPERATOR, Role.LOADER) for role in timeline.roles),
    )


def _percentages(split: Split) -> dict[str, float]:
    """Returns the split from the GPU's first operation to its last, which is what other tools give too."""
    span_us = split.last_us - split.first_us
    compute, working, *_, busy = split.busy_us
    parts = {"compute": compute, "exposed_communication": working - compute, "copy": busy - working}
    parts["idle"] = span_us - busy
    return {f"{name}_percent": round(100 * max(0.0, part) / span_us, 1) for name, part in parts.items() if span_us > 0}


def summarize(file: str, header: str, timeline: Timeline, partial: str | None) -> Reading:
    """Returns the reading of a trace. Its one record is a `RankTrace`."""
    trace, marks = replace(_identity(file, header), partial=partial), step_marks(timeline)
    figures: dict[str, float] = {}
    if timeline.streams:
        launches = Launches(timeline, marks)
        split = Split(timeline, launches)
        trace = replace(_with_gpu(timeline, marks, launches, split, trace), time=_unix_time(header, split.first_us))
        figures = _percentages(split)
    else:
        trace = _without_gpu(timeline, marks, trace)
    gpu, gpus = _GPU.search(header), len({device for device, _ in timeline.streams})
    facts = known(
        rank=trace.rank,
        gpu=gpu[1] if gpu and gpus else None,
        gpus=gpus if gpus > 1 else None,
        steps=(len(trace.steps) or len(marks)) if trace.step_s else None,
        step_ms=round(1000 * trace.step_s, 3) if trace.step_s else None,
        **figures,
        note=trace.unjudged or partial,
    )
    return Reading(facts, records=[trace])
