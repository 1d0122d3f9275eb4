"""Puts a job's training steps into words: their time, where it goes, and how a stall changed it."""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import asdict, replace

from stallwatch.schema.signals import JobSignal
from stallwatch.schema.steps import StepChange, StepSignal
from stallwatch.schema.verdicts import Evidence, Verdict, unix_time
from stallwatch.text import count, duration, figure, percent, rate_text, some_of, step_time
from stallwatch.util.request_text import change_line, dated_summary
from stallwatch.util.step_figures import has_paused, phase_times
from stallwatch.util.times import local_time

# A smaller rise is within the error of a measured step time.
LEAST_RISE = 0.04
LEAST_SHARE = 0.005
# A job that has just ended took a few seconds to exit, which is not worth a word.
LEAST_PAUSE_S = 10.0
MAX_RANKS, MAX_LINES = 8, 2
MAX_JOBS, MAX_JOBS_IN_FULL = 8, 2
# The remark is one of a list that follows a semicolon.
_STEP_REMARK = re.compile(
    r"steps take [\d.]+ m?s, up from [\d.]+ m?s, |[;,] steps take [\d.]+ m?s, up from [\d.]+ m?s$"
)
_STEP_EVIDENCE = ("a step takes", "a step took")
_COUNTED_BY = {
    "backward": "backward passes, as no optimizer is seen",
    "executions": "JAX's executions",
    "output": "the job's output",
}
_PLACES = {
    "input": "for input",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
    "checkpoint": "on checkpoints",
    "evaluation": "in evaluation",
    "other": "between its phases",
}


def _pace_sentence(verdict: Verdict, change: StepChange) -> str:
    pace = f"Steps {'took' if verdict.until else 'take'} {step_time(change.now_s)}"
    if not change.before_s:
        return f"{pace}."
    if change.now_s < (1 + LEAST_RISE) * change.before_s:
        return f"{pace}, against a baseline of {step_time(change.before_s)}."
    since, until = (iso and local_time(unix_time(iso), "%H:%M") for iso in (verdict.since, verdict.until))
    when = f" since {since}" if not until else f" at {since}" if since == until else f", between {since} and {until}"
    return f"{pace}, up from {step_time(change.before_s)}{when}."


def _growth_sentence(change: StepChange, *, past: bool) -> str | None:
    if not (change.phase and change.grown_s):
        return None
    several = len(change.ranks) > 1
    numbers = some_of(map(str, change.ranks), MAX_RANKS)
    who = f"Ranks {numbers}" if several else f"Rank {numbers}" if numbers else "The job"
    verb, past_verb = ("wait", "waited") if change.phase == "input" else ("spend", "spent")
    does = past_verb if past else verb if several else f"{verb}s"
    return f"{who} {does} {step_time(change.grown_s)} a step more {_PLACES.get(change.phase, f'in {change.phase}')}."


def change_sentence(verdict: Verdict) -> str | None:
    """Tells how a stall changed its job's steps, and what that has cost. None if the steps are unknown."""
    if not (change := verdict.steps):
        return None
    past, unexplained = bool(verdict.until), change.unexplained_share or 0.0
    hours = verdict.lost.gpu_hours if verdict.lost else None
    whose = "its" if change.phase and change.grown_s and len(change.ranks) < 2 else "the job's"
    parts = [_pace_sentence(verdict, change), _growth_sentence(change, past=past)]
    if unexplained >= LEAST_SHARE:
        parts.append(f"{percent(unexplained)} of {whose} time {'was' if past else 'is'} unexplained.")
    if hours:
        parts.append(f"That {'cost' if past else 'has cost'} {figure(hours)} GPU-hour{'' if hours == 1 else 's'}.")
    return " ".join(filter(None, parts))


def cause_text(verdict: Verdict) -> str:
    """Returns a verdict's summary without its remark on the step time, to go with `change_sentence`."""
    return _STEP_REMARK.sub("", verdict.summary) if verdict.steps else dated_summary(verdict)


def what_rows(verdict: Verdict) -> list[tuple[str, str]]:
    """Returns the labels and texts that say what happened: the cause, and what it did to the steps or requests."""
    what, change = cause_text(verdict), verdict.steps
    if not change:
        return [("what", what), *([("server", line)] if (line := change_line(verdict)) else [])]
    if change.grown_s and f"{change.phase} phase takes {step_time(change.grown_s)}" in what:
        verdict = replace(verdict, steps=replace(change, phase=None))  # a slowdown's summary has said it
    grown = ", ".join(function for function in change.functions if function not in what)
    return [("what", what), ("steps", change_sentence(verdict) or ""), *([("grew", grown)] if grown else [])]


def other_evidence(verdict: Verdict) -> list[Evidence]:
    """Returns a verdict's evidence without the step times, which `change_sentence` gives."""
    return [one for one in verdict.evidence if not (verdict.steps and one.name.startswith(_STEP_EVIDENCE))]


def _figures(steps: StepSignal) -> Iterator[str]:
    if steps.count:
        yield count(steps.count, "step") + (f" of {step_time(steps.median_s)}" if steps.median_s else "")
        if steps.per_s > 0:
            yield rate_text(steps.per_s)
        if steps.p99_s and steps.count > 1:
            yield f"p99 {step_time(steps.p99_s)}"
    elif steps.median_s:
        yield f"the latest step took {step_time(steps.median_s)}"
    if steps.baseline_s:
        yield f"baseline {step_time(steps.baseline_s)}"


def steps_line(job: JobSignal) -> str | None:
    """Gives a job's steps in one line: number, median, rate, p99, baseline and goodput. None if they are unknown."""
    if not (steps := job.steps):
        return None
    goodput = [] if job.goodput is None else [f"goodput {percent(job.goodput)}"]
    parts = [", ".join([*_figures(steps), *goodput])]
    if has_paused(steps) and (not steps.count or steps.idle_s >= LEAST_PAUSE_S):
        parts.append(f"no step in the last {duration(steps.idle_s)}")
    if steps.counted_by != "optimizer":
        parts.append(f"counted by {_COUNTED_BY.get(steps.counted_by, steps.counted_by)}")
    return "; ".join(filter(None, parts)) or "no step yet"


def phase_shares(steps: StepSignal) -> dict[str, float]:
    """Returns the share of each phase that has at least 0.5%, in the order of a step."""
    shares = asdict(steps.phases) if steps.phases else {}
    return {phase: share for phase, share in shares.items() if share >= LEAST_SHARE}


def phases_line(steps: StepSignal) -> str:
    """Lists the phases' shares in one line. It is empty if they are unknown."""
    return ", ".join(f"{percent(share)} {phase}" for phase, share in phase_shares(steps).items())


def phase_lines(steps: StepSignal) -> Iterator[str]:
    """Yields a line for each phase: its share, its time in a step, and the heaviest of the job's own lines in it."""
    times = phase_times(steps)
    for phase, share in phase_shares(steps).items():
        lines = sorted((line for line in steps.lines if line.phase == phase), key=lambda line: -line.share)
        heaviest = ", ".join(f"{percent(line.share)} in {line.function}" for line in lines[:MAX_LINES])
        each = f", {step_time(times[phase])} a step" if times else ""
        yield f"{percent(share)} {phase}{each}" + (f": {heaviest}" if heaviest else "")


def step_lines(jobs: Iterable[JobSignal]) -> Iterator[str]:
    """Yields the steps of each job and where their time goes, and then why those of the others are unknown.

    The jobs that lose most come first. Of many, the later ones have their phases in one line, and the last are counted.
    """
    jobs = sorted(jobs, key=lambda job: -job.lost_s)
    known = [(job, job.steps) for job in jobs if job.steps]
    for index, (job, steps) in enumerate(known[:MAX_JOBS]):
        yield f"{job.id} ({job.name}): {steps_line(job)}" if len(jobs) > 1 else steps_line(job) or ""
        if len(known) <= MAX_JOBS_IN_FULL or (index < MAX_JOBS_IN_FULL and job.lost_s):
            yield from (f"- {line}" for line in phase_lines(steps))
        elif line := phases_line(steps):
            yield f"- {line}"
    if rest := known[MAX_JOBS:]:
        yield f"and {count(len(rest), 'more job')}, which --json lists"
    if any(job.gpus and steps.phases for job, steps in known):
        yield "Phases are the host's time: a wait for the GPU counts where the host waits."
    yield from _unknown_lines(jobs)


def _unknown_lines(jobs: Sequence[JobSignal]) -> Iterator[str]:
    """Yields a line for each reason why steps or their phases are unknown, which names those jobs."""
    by_reason: dict[tuple[str, str], list[str]] = {}
    for job in jobs:
        if job.steps_unknown:
            by_reason.setdefault(("phases unknown" if job.steps else "unknown", job.steps_unknown), []).append(job.id)
    for (what, why), ids in by_reason.items():
        yield f"{what} for {some_of(ids)}: {why}" if len(jobs) > 1 else f"{what}: {why}"
