"""Compares the training steps of the two sides of a `diff`: their time, their phases and the goodput."""

from collections.abc import Iterator
from typing import NamedTuple

from stallwatch.schema.differences import Change, Side
from stallwatch.schema.steps import StepSignal
from stallwatch.text import percent, step_time
from stallwatch.util.step_figures import phase_times, wall_s

# Of a step's time in A, or of the goodput. Two runs of one job differ by less.
LEAST_CHANGE = 0.05
LEAST_PHASE_SHARE = 0.005


class Row(NamedTuple):
    """Holds one figure of both sides, and whether it differs enough to count as a change."""

    change: Change
    differs: bool


def are_comparable(a: Side, b: Side) -> bool:
    """Tells whether both sides have steps of one kind. A backward pass may be only a part of an optimizer's step."""
    if not (a.steps and b.steps and a.steps.median_s and b.steps.median_s):
        return False
    return (a.steps.counted_by == "backward") == (b.steps.counted_by == "backward")


def _time_row(name: str, label: str, old: float, new: float, step_s: float) -> Row:
    differs = abs(new - old) >= LEAST_CHANGE * step_s
    gap = f" ({'+' if new > old else '-'}{step_time(abs(new - old))})" if differs else ""
    text = f"{label}: {step_time(old)} in A, {step_time(new)} in B{gap}"
    return Row(Change("steps", name, round(old, 6), round(new, 6), text), differs)


def _phase_pairs(a: StepSignal, b: StepSignal) -> dict[str, tuple[float, float]]:
    old, new = phase_times(a), phase_times(b)
    return {phase: (old[phase], new[phase]) for phase in old if phase in new}


def step_rows(a: Side, b: Side) -> Iterator[Row]:
    """Yields every figure that both sides have: the median and the mean step, each phase, and the goodput."""
    if not (a.steps and b.steps and are_comparable(a, b)):
        return
    old, new = a.steps.median_s or 0.0, b.steps.median_s or 0.0
    yield _time_row("median_s", "median step", old, new, old)
    old, new = wall_s(a.steps) or old, wall_s(b.steps) or new
    yield _time_row("mean_s", "mean step, with pauses", old, new, old)
    for phase, (before, after) in _phase_pairs(a.steps, b.steps).items():
        if max(before / old, after / new) >= LEAST_PHASE_SHARE:
            yield _time_row(phase, f"{phase} phase", before, after, old)
    if a.goodput is not None and b.goodput is not None:
        text = f"goodput: {percent(a.goodput)} in A, {percent(b.goodput)} in B"
        yield Row(Change("steps", "goodput", a.goodput, b.goodput, text), abs(b.goodput - a.goodput) >= LEAST_CHANGE)


def step_changes(a: Side, b: Side) -> list[Change]:
    return [row.change for row in step_rows(a, b) if row.differs]


def steps_headline(a: Side, b: Side, programs: tuple[str, str]) -> str | None:
    """Says how the steps' time has changed, and in which phase most. None if it is the same or unknown."""
    changes = {change.name: change for change in step_changes(a, b)}
    # A pause that keeps returning, such as a checkpoint, moves only the mean.
    if not (a.steps and b.steps and (change := changes.get("median_s") or changes.get("mean_s"))):
        return None
    old, new = float(change.a or 0), float(change.b or 0)
    sign, way, grew = (1, "up", "grew") if new > old else (-1, "down", "shrank")
    # The phases are parts of the mean step, so one may grow by more than the median does.
    mean, of_phase = (" on average", "") if change.name == "mean_s" else ("", " in the mean step")
    median = "" if mean else "a median of "
    text = f"Steps take {median}{step_time(new)}{mean} in B, {way} from {step_time(old)} in A"
    gaps = {phase: sign * (after - before) for phase, (before, after) in _phase_pairs(a.steps, b.steps).items()}
    if phase := max((name for name in gaps if name in changes and gaps[name] > 0), key=gaps.__getitem__, default=None):
        text += f"; the phase that {grew} most is {phase}, by {step_time(gaps[phase])}{of_phase}"
    return text if programs[0] == programs[1] else f"{text} (A runs {programs[0]}, and B {programs[1]})"
