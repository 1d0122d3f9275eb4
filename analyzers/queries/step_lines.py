"""Tells from a job's Python stacks which of its own lines take the time of its steps."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stallwatch.analyzers.queries.phases import CHECKPOINT, EVALUATION, phase_named_by
from stallwatch.analyzers.queries.stacks import Frames
from stallwatch.analyzers.window import Window
from stallwatch.samples import Block, Job, Jobs, Profile
from stallwatch.util.caches import stack_cache

UNKNOWN = "unknown"
"""The phase of a stack that is in no call of PyTorch's that tells one. It is in `forward` or in `other`."""
MAX_LINES = 256
# A job's lines are learnt for so long while it keeps to its baseline, and compared once they have been for so long.
LEARN_S, ENOUGH_S = 120.0, 4.0
# A line is named if it has this share of the growth, and if that is so many standard errors of its samples.
GROWN_SHARE, GROWN_ERRORS = 0.25, 2.0

_CALLS = {
    "input": re.compile(r"__next__ \(data/dataloader\.py:"),
    "backward": re.compile(r"\b(backward|grad|_engine_run_backward) \((autograd/\w+|torch/_tensor)\.py:"),
    "forward": re.compile(r"\b_call_impl \(modules/module\.py:|(^|\.)(forward|training_step) \(|\(nn/functional\.py:"),
    "optimizer": re.compile(r"\(optim/optimizer\.py:"),
}
_PAUSES = {CHECKPOINT: "checkpoint", EVALUATION: "evaluation"}


class Line(NamedTuple):
    """Identifies a line of the job's own code, in one phase."""

    function: str
    """Empty where none of the frames is the job's own."""
    phase: str
    pause: str | None
    """The pause that its callers' names suggest."""


def _phase_of(frames: Frames) -> tuple[str, str | None]:
    phase = next((phase for phase, call in _CALLS.items() if any(map(call.search, frames))), UNKNOWN)
    named = next(filter(None, map(phase_named_by, frames)), None)
    return phase, None if phase in ("backward", "optimizer") else _PAUSES.get(named or "")


@stack_cache
def _line_of(own_line: str | None, frames: Frames) -> Line | None:
    return Line(own_line or "", *_phase_of(frames)) if frames and not frames[-1].startswith("[") else None


def lines_at(window: Window, sample: Jobs, tids: Collection[int]) -> Mapping[Line, float]:
    """Returns the seconds that these threads ran or waited in each line, in one tick."""

    def add_up() -> Mapping[Line, float]:
        stacks = [(one, one.count / 1e6) for one in sample.waiting or () if one.tid in tids]
        if profile := window.at(Profile, sample.clock):
            stacks += [(one, one.count / profile.hz) for tid in tids for one in window.stacks_of(profile, tid)]
        lines: defaultdict[Line, float] = defaultdict(float)
        for stack, seconds in stacks:
            if line := _line_of(stack.own_line, stack.python):
                lines[line] += seconds
        return lines

    return window.per_sample(sample, ("lines", *tids), add_up)


def shows_forward(window: Window, tids: Collection[int]) -> bool:
    """Tells whether a stack of these threads in the window is in a forward pass."""
    ticks = (lines_at(window, sample, tids) for sample in reversed(window.series(Jobs)))
    return any(line.phase == "forward" for lines in ticks for line in lines)


@dataclass
class LineTimes:
    """Sums the time of each line."""

    seconds: defaultdict[Line, float] = field(default_factory=lambda: defaultdict(float))
    wall_s: float = 0.0
    until: float = float("-inf")

    def add(self, window: Window, sample: Jobs, tids: Collection[int], weight: float = 1.0) -> None:
        """Adds one tick of some threads. Each second counts `weight` times."""
        self.wall_s += (sample.span_s or 0.0) * len(tids)
        self.until = sample.clock
        for line, seconds in lines_at(window, sample, tids).items():
            has_room = line in self.seconds or len(self.seconds) < MAX_LINES
            self.seconds[line if has_room else line._replace(function="")] += weight * seconds


def _usual(window: Window, job: Job) -> LineTimes:
    """Returns the lines of a job at its baseline. Their seconds are weighted by the step time."""
    return window.learnt(job.id, "usual lines", LineTimes)


def _usual_by_rank(window: Window, job: Job) -> dict[int, LineTimes]:
    """Returns the same for each rank by itself, by PID. One rank may always have more to do, such as logging."""
    return window.learnt(job.id, "usual lines by rank", dict[int, LineTimes])


def learn_usual_lines(window: Window, job: Job, step_s: float, blocks: Sequence[Block]) -> None:
    """Adds the new ticks within these blocks, in which the job kept to its baseline, to what its lines usually take."""
    usual, by_rank, tick_s = _usual(window, job), _usual_by_rank(window, job), window.ticks_s(1)
    for block in blocks:
        if usual.wall_s >= LEARN_S or block.end <= usual.until:
            continue
        start = block.end - block.training_s - tick_s
        for sample in window.series(Jobs):
            if usual.until < sample.clock <= block.end and start + (sample.span_s or 0.0) <= sample.clock:
                usual.add(window, sample, {rank.tid for rank in job.ranks}, step_s)
                for rank in job.ranks:
                    by_rank.setdefault(rank.pid, LineTimes()).add(window, sample, (rank.tid,), step_s)


def grown_lines(window: Window, job: Job, step_s: Mapping[int, float], start: float, grown_s: float) -> list[Line]:
    """Returns the lines that take most of the time by which the steps have grown, the largest first.

    `step_s` has the present step time of the ranks to look at, by PID, and `start` says since when.
    """
    usual, now, latest = _usual(window, job), LineTimes(), window.latest(Jobs)
    if latest is None or usual.wall_s < ENOUGH_S:
        return []
    mean_s, tids = sum(step_s.values()) / len(step_s), {rank.tid for rank in job.ranks if rank.pid in step_s}
    for sample in window.last(Jobs, latest.clock - start):
        now.add(window, sample, tids)
    profile, grown = window.latest(Profile), {}
    own = [times for pid, times in _usual_by_rank(window, job).items() if pid in step_s]
    own_wall_s = sum(times.wall_s for times in own) or 1.0
    for line, seconds in now.seconds.items() if now.wall_s else ():
        own_s = sum(times.seconds.get(line, 0.0) for times in own) / own_wall_s
        more_s = mean_s * seconds / now.wall_s - max(own_s, usual.seconds.get(line, 0.0) / usual.wall_s)
        error_s = mean_s * (seconds / profile.hz) ** 0.5 / now.wall_s if profile else 0.0
        if line.function and more_s >= max(GROWN_SHARE * grown_s, GROWN_ERRORS * error_s):
            grown[line] = more_s
    return sorted(grown, key=lambda line: -grown[line])[:3]
