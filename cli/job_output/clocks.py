"""Turns the lines of one kind, and the times at which they arrived, into steps.

The wall clock has the last word, since a printed time may be smoothed, or leave out the wait for input. A line may
stand for many steps, and many ranks may print the same step.
"""

from collections import deque
from collections.abc import Sequence
from statistics import fmean, median_low
from typing import NamedTuple

from stallwatch.probes.files.results.step_lines import StepLine

# Numbers that are lower than the highest one are a new start, and no late rank's, once they have risen so often.
RISES_OF_A_RESTART, MAX_HELD = 3, 64
# How many steps a line stands for is learnt from so many lines, and again if they come to stand for this share of it.
FIRST_LINES, LEARNT_LINES, FEWER_SHARE = 3, 5, 0.7
# Where nothing else tells, up to so many lines at once are of one step, and more have waited in a buffer.
MOST_RANKS = 8
# A printed time holds while the wall clock is within this share of it.
JITTER_SHARE = 0.05


class Run(NamedTuple):
    """Sums consecutive steps. `end` is on the monotonic clock."""

    end: float
    steps: int
    span_s: float


def _ending_at(end: float, parts: Sequence[tuple[int, float]], earliest: float) -> list[Run]:
    """Lays steps with their spans one before the other. Those that began before `earliest` are of an earlier run."""
    runs = []
    for steps, span_s in reversed(parts):
        if end - span_s / 2 < earliest:
            break
        runs.append(Run(end, steps, span_s))
        end -= span_s
    return runs[::-1]


class NumberedClock:
    """Times the steps between rising step numbers."""

    def __init__(self, started: float) -> None:
        self._at, self._number = started, -1
        self._held: list[tuple[float, StepLine]] = []
        """The lines with lower numbers, since the last rise."""
        self._has_risen = False

    def is_stuck(self, at: float, seconds: float) -> bool:
        """Tells whether the number has never changed in several steps of this length, as a batch's size would not."""
        return not self._has_risen and self._number >= 0 and at - self._at > 1.5 * seconds

    def add(self, at: float, lines: Sequence[StepLine]) -> list[Run]:
        """Takes the lines that arrived together."""
        if runs := self._rise(at, lines):
            return runs
        last, held = lines[-1], self._held
        if self._at < at and last.number != (held[-1][1].number if held else self._number):
            self._held = held = [*held[-MAX_HELD:], (at, last)]
        numbers = [line.number or 0 for _, line in held]
        if sum(map(int.__lt__, numbers, numbers[1:])) < RISES_OF_A_RESTART:
            return []
        for held_at, line in held:  # the time in which the numbers start again is no step's
            if (line.number or 0) <= self._number:
                self._at, self._number = held_at, line.number or 0
            runs += self._rise(held_at, [line])
        self._held = []
        return runs

    def _rise(self, at: float, lines: Sequence[StepLine]) -> list[Run]:
        is_first, parts = self._number < 0, []
        for line in lines:
            if (number := line.number or 0) > self._number:
                steps = number - self._number if self._number >= 0 else 1
                parts.append((steps, steps * (line.seconds or 0.0)))
                self._has_risen, self._number = self._number >= 0, number
        if not parts:
            return []
        before, self._at, self._held = self._at, at, []
        is_timed = all(span_s for _, span_s in parts)
        if is_first:
            return _ending_at(at, parts, before) if is_timed else []
        if not is_timed:
            return [Run(at, sum(steps for steps, _ in parts), at - before)]
        scale = (at - before) / sum(span_s for _, span_s in parts)
        return _ending_at(at, [(steps, scale * span_s) for steps, span_s in parts], before)


class TimedClock:
    """Counts the steps of lines that give a time and no number, by how often that time fits between them."""

    def __init__(self, started: float) -> None:
        self._until, self._is_first = started, True
        self._fits: deque[int] = deque(maxlen=LEARNT_LINES)
        self._per_line: int | None = None
        self._held: list[tuple[float, float]] = []
        """When lines came and what they printed, while it is unknown how many steps one stands for."""

    def add(self, at: float, lines: Sequence[StepLine], *, after_loss: bool = False) -> list[Run]:
        """Takes the lines that arrived together. `after_loss` says that some before them were not read."""
        times = [line.seconds for line in lines if line.seconds]
        if self._is_first or after_loss:
            times = times if len(times) > MOST_RANKS else times[-1:]
            runs = _ending_at(at, [(1, seconds) for seconds in times], self._until)
            if runs:
                self._until, self._is_first, self._held = at, False, []
            return runs
        seconds = fmean(times)
        if (fit := round((at - (self._held[-1][0] if self._held else self._until)) / seconds)) < 1:
            return []  # another rank's line on the same step
        self._held.append((at, seconds))
        per_line = self._learn(fit)
        if len(self._fits) < FIRST_LINES and fit > len(times):
            return []
        held, self._held = self._held, []
        return [self._run(*one, per_line) for one in held]

    def _learn(self, fit: int) -> int:
        """Returns how many steps a line stands for. That must not grow, or a stall would pass for more steps."""
        self._fits.append(fit)
        usual = median_low(self._fits)
        if len(self._fits) == LEARNT_LINES and (self._per_line is None or usual < FEWER_SHARE * self._per_line):
            self._per_line = usual
        return self._per_line or usual

    def _run(self, at: float, seconds: float, per_line: int) -> Run:
        wall_s = at - self._until
        steps = max(1, min(per_line, round(wall_s / seconds)))
        span_s = steps * seconds if wall_s <= (1 + JITTER_SHARE) * steps * seconds else wall_s
        self._until += span_s
        return Run(self._until, steps, span_s)


class LineClock:
    """Takes each arrival of lines for one step, where the user's pattern finds neither a number nor a time."""

    def __init__(self) -> None:
        self._at: float | None = None

    def add(self, at: float, *, after_loss: bool = False) -> list[Run]:
        before, self._at = self._at, at
        return [] if before is None or after_loss else [Run(at, 1, at - before)]
