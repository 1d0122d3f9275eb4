"""Finds the steps in a job's output. Of the kinds of line that show some, it follows one."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stallwatch.cli.job_output.clocks import LineClock, NumberedClock, Run, TimedClock
from stallwatch.probes.files.reader import MAX_LINE_CHARS
from stallwatch.probes.files.results.patterns import OwnPattern
from stallwatch.probes.files.results.step_lines import HINT, StepLine, read_step_line

# Lines that come within this time arrived together: from several ranks, or out of a buffer.
TOGETHER_S = 0.01
MAX_TOGETHER, MAX_KINDS = 4096, 64
# So many step lines at once have waited in the job's buffer, or are of more ranks than a node has.
BUFFERED_LINES = 32
# Another kind of line must have shown steps so often, while the one that is followed showed none, to take its place.
RIVAL_ARRIVALS = 3
_DRAWN_BAR = re.compile(rb" \[\d+:\d\d[^\[]*\] *(?:\x1b\[[\d;]*[A-Za-z])*$")


class _Lines:
    """Cuts one stream into lines. A progress bar's line ends only when the next begins, so it is given early."""

    def __init__(self) -> None:
        self._open, self._open_at = b"", 0.0

    def cut(self, at: float, data: bytes, *, after_loss: bool) -> Iterator[tuple[float, bytes]]:
        """Yields each line with the time at which its last character came."""
        first, *others = data.replace(b"\r", b"\n").replace(b"\x08", b"\n").split(b"\n")
        if after_loss:
            self._open = b""
        elif first:
            self._open, self._open_at = (self._open + first[:MAX_LINE_CHARS])[:MAX_LINE_CHARS], at
        if others:
            yield self._open_at, self._open
            self._open, self._open_at = others.pop()[:MAX_LINE_CHARS], at
            yield from ((at, line[:MAX_LINE_CHARS]) for line in others if line)
        if b"/" in self._open and _DRAWN_BAR.search(self._open):
            yield self._open_at, self._open
            self._open = b""


@dataclass
class _Kind:
    """Follows the lines of one kind."""

    numbered: NumberedClock
    timed: TimedClock
    plain: LineClock = field(default_factory=LineClock)
    losses: int = 0
    """How often output had been lost when its latest lines came."""
    covered_s: float = 0.0
    """The time of all its steps."""
    alone_arrivals: int = 0
    alone_s: float = 0.0
    """How often it has shown steps since the kind that is followed last did, and their time."""
    full_bars: int = 0
    is_full: bool = False

    def add(self, at: float, lines: Sequence[StepLine], losses: int) -> list[Run]:
        after_loss, self.losses, last = losses > self.losses, losses, lines[-1]
        self.full_bars, self.is_full = self.full_bars + (last.is_last and not self.is_full), last.is_last
        if last.number is None and last.seconds is None:
            runs = self.plain.add(at, after_loss=after_loss)
        else:
            runs = [] if last.number is None else self.numbered.add(at, lines)
            if last.seconds and (last.number is None or self.numbered.is_stuck(at, last.seconds)):
                runs = [] if last.kind.startswith("bar") else self.timed.add(at, lines, after_loss=after_loss)
        self.covered_s += sum(run.span_s for run in runs)
        return runs

    @property
    def claim_s(self) -> float:
        """Returns for how long it may be silent before another kind takes its place. A bar that ran once is done."""
        return 0.0 if self.is_full and self.full_bars == 1 else self.covered_s


class StepReader:
    """Takes a job's output in pieces, and gives its steps. Its memory is bounded, whatever the job prints."""

    def __init__(self, started: float, own: OwnPattern | None = None) -> None:
        self._started, self._own = started, own
        self._streams: defaultdict[int, _Lines] = defaultdict(_Lines)
        self._kinds: dict[str, _Kind] = {}
        self._followed: _Kind | None = None
        self._together: list[StepLine] = []
        self._first_at = self._last_at = started
        self._losses = 0
        self._runs: list[tuple[int, Run]] = []
        self.series = 0
        """Rises when another kind of line is followed, whose steps do not compare with the earlier ones."""
        self.has_matched = self.is_buffered = False

    def feed(self, at: float, stream: int, data: bytes, *, after_loss: bool = False) -> None:
        """Takes what a stream gave at that time. `after_loss` says that some of it before was skipped."""
        if after_loss:
            self._end_arrival()
            self._losses += 1
        for line_at, line in self._streams[stream].cut(at, data, after_loss=after_loss):
            is_likely = line and (self._own or HINT.search(line.lower()))
            if is_likely and (found := read_step_line(line.decode(errors="replace"), self._own)):
                self._add(line_at, found)

    def take(self, now: float) -> list[tuple[int, Run]]:
        """Returns the new steps, each with its series. All output from before `now` must have been fed."""
        if now - self._first_at > TOGETHER_S:
            self._end_arrival()
        runs, self._runs = self._runs, []
        return runs

    def _add(self, at: float, line: StepLine) -> None:
        if at - self._first_at > TOGETHER_S:
            self._end_arrival()
        if not self._together:
            self._first_at = max(at, self._last_at + 1e-6)
        self._last_at, self.has_matched = max(at, self._first_at, self._last_at), True
        if len(self._together) >= MAX_TOGETHER:
            del self._together[-1]
        self._together.append(line)

    def _end_arrival(self) -> None:
        by_kind: defaultdict[str, list[StepLine]] = defaultdict(list)
        for line in self._together:
            by_kind[line.kind].append(line)
        self._together = []
        for name, lines in by_kind.items():
            self.is_buffered |= len(lines) >= BUFFERED_LINES
            kind = self._kind(name)
            if (runs := kind.add(self._last_at, lines, self._losses)) and self._follows(kind, runs):
                self._runs += ((self.series, run) for run in runs)

    def _kind(self, name: str) -> _Kind:
        """Returns a kind by its name. Of too many, the one that has been silent for longest is forgotten."""
        kind = self._kinds.pop(name, None) or _Kind(NumberedClock(self._started), TimedClock(self._started))
        if len(self._kinds) >= MAX_KINDS:
            del self._kinds[next(old for old, one in self._kinds.items() if one is not self._followed)]
        return self._kinds.setdefault(name, kind)

    def _follows(self, kind: _Kind, runs: Sequence[Run]) -> bool:
        """Returns whether these steps are the job's, and not those of an evaluation or of a second log."""
        if (followed := self._followed) and followed is not kind:
            kind.alone_arrivals, kind.alone_s = kind.alone_arrivals + 1, kind.alone_s + sum(one.span_s for one in runs)
            if kind.alone_arrivals < RIVAL_ARRIVALS or max(kind.alone_s, kind.covered_s / 2) <= followed.claim_s:
                return False
            self.series += 1
        self._followed = kind
        for one in self._kinds.values():
            one.alone_arrivals, one.alone_s = 0, 0.0
        return True
