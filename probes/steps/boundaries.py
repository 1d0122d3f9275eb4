"""Picks, among the marks that BPF left for a rank, those that end a training step."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise

from stallwatch.probes.bpf.maps import Mark, MarkKey
from stallwatch.samples import CountedBy

EXECUTION, BACKWARD_PASS, OPTIMIZER_STEP = range(3)
# With no optimizer in so many backward passes, or in three over so long, there is none to be seen. Until then they
# may be the micro-batches of one step.
PATIENCE_PASSES, PATIENCE_S = 64, 60.0
# Another thread, or another of JAX's executables, takes over once the one that made the steps has rested for so long.
# An executable keeps its place for no longer than it has had it: making a model's layers also repeats itself.
TAKE_OVER_AFTER_S, LEAST_TAKE_OVER_S = 60.0, 1.0
LONGEST_PERIOD, MIN_EXECUTIONS, MIN_REPEATING_SHARE = 32, 8, 0.7

Numbered = tuple[int, Mark]
Bounds = tuple[Numbered, Numbered]
"""The marks at the start and the end of a step."""


def recurring_executable(executables: Sequence[int]) -> int | None:
    """Returns an executable that runs once in each period of the latest executions, or None if they have no period."""
    for period in range(1, LONGEST_PERIOD + 1):
        latest = executables[-max(MIN_EXECUTIONS, 4 * period) :]
        if len(latest) < max(MIN_EXECUTIONS, 4 * period):
            return None
        repeats = sum(one == other for one, other in zip(latest, latest[period:], strict=False))
        if repeats >= MIN_REPEATING_SHARE * (len(latest) - period):
            periods = len(latest) / period
            once = [one for one, count in Counter(latest).most_common() if 0.7 * periods <= count <= periods + 1]
            if once:
                return once[0]
    return None


class Boundaries:
    """Follows the thread that trains, and pairs its marks into steps.

    An optimizer's step is the best mark. Without one, as when it is compiled, backward passes count.
    """

    def __init__(self) -> None:
        self.counted_by: CountedBy | None = None
        self.unit = 0
        """Changes when the steps from now on cannot be compared with the earlier ones."""
        self._thread: tuple[int, int] | None = None
        """The best kind of mark so far, and the thread that left it."""
        self._seen: Numbered | None = None
        self._start: Numbered | None = None
        self._undecided: deque[Numbered] = deque(maxlen=4 * LONGEST_PERIOD)
        self._passes_per_step = self._zero_grads = 0
        self._by_zero_grad = False
        self._executable: int | None = None
        self._executable_since_ns = self._executable_at_ns = 0

    @property
    def has_no_period(self) -> bool:
        return self.counted_by is None and len(self._undecided) == self._undecided.maxlen

    @property
    def under_way(self) -> tuple[int, Mark] | None:
        """The thread that trains, and the mark at which its present step began."""
        return (self._thread[1], self._start[1]) if self._thread and self._start else None

    def interrupt(self) -> None:
        """Forgets the step that is under way, because marks have been missed."""
        self._start = None

    def steps(self, marks: Sequence[tuple[MarkKey, Mark]], critical_tid: int) -> Iterator[Bounds]:
        """Takes a tick's marks in the order of time, and yields the steps that they end."""
        for key, mark in marks:
            if self._follows(key.tid, mark, critical_tid):
                if self._seen and key.number != self._seen[0] + 1:
                    self.interrupt()
                self._seen = key.number, mark
                yield from self._pair([self._seen] if self._is_decided(mark) else self._wait(self._seen))
        if self._undecided and self._undecided[-1][1].kind == EXECUTION and marks:
            yield from self._pair(self._choose_executable())

    def _follows(self, tid: int, mark: Mark, critical_tid: int) -> bool:
        """Tells whether a mark is of the thread that trains, and turns to its thread if that has the better claim."""
        kind, followed = self._thread or (-1, tid)
        if tid != followed:
            has_rested = self._seen is not None and mark.at_ns - self._seen[1].at_ns > 1e9 * TAKE_OVER_AFTER_S
            if not (mark.kind > kind or (mark.kind == kind and (tid == critical_tid or has_rested))):
                return False
            self._seen = self._start = None
        if mark.kind > kind or tid != followed:
            self._undecided.clear()
        self._thread = max(kind, mark.kind), tid
        return True

    def _is_decided(self, mark: Mark) -> bool:
        """Tells whether it is known what a mark of this kind means."""
        if mark.kind == OPTIMIZER_STEP:
            self._count_by("optimizer")
        elif mark.kind == EXECUTION:
            held_s = (self._executable_at_ns - self._executable_since_ns) / 1e9
            patience_s = min(TAKE_OVER_AFTER_S, max(LEAST_TAKE_OVER_S, held_s))
            return self._executable is not None and mark.at_ns - self._executable_at_ns < 1e9 * patience_s
        return self.counted_by in ("optimizer", "backward")

    def _wait(self, numbered: Numbered) -> list[Numbered]:
        """Holds a mark back. Returns all that were held, once it is clear that backward passes are all there is."""
        self._undecided.append(numbered)
        first, last = self._undecided[0][1], numbered[1]
        if last.kind != BACKWARD_PASS:
            return []
        resets = sum(one.zero_grads != other.zero_grads for (_, one), (_, other) in pairwise(self._undecided))
        passes = len(self._undecided)
        if resets < 3 and passes < PATIENCE_PASSES and (passes < 3 or last.at_ns - first.at_ns < 1e9 * PATIENCE_S):
            return []
        self._count_by("backward")
        self._by_zero_grad, self._zero_grads = resets >= 3, first.zero_grads
        return self._release()

    def _choose_executable(self) -> list[Numbered]:
        executable = recurring_executable([mark.object for _, mark in self._undecided])
        if executable is None:
            return []
        if executable != self._executable:
            self.unit += self._executable is not None
            self._executable, self._start = executable, None
            self._executable_since_ns = next(mark.at_ns for _, mark in self._undecided if mark.object == executable)
        self._count_by("executions")
        return self._release()[-MIN_EXECUTIONS:]

    def _release(self) -> list[Numbered]:
        held = list(self._undecided)
        self._undecided.clear()
        return held

    def _count_by(self, counted_by: CountedBy) -> None:
        if counted_by != self.counted_by:
            self.unit += self.counted_by is not None
            self.counted_by, self._start = counted_by, None

    def _pair(self, marks: list[Numbered]) -> Iterator[Bounds]:
        for end in marks:
            if self._start and self._start[1].kind != end[1].kind:
                self._start = None
            if self._ends_step(end[1]):
                if self._start:
                    if end[1].kind == OPTIMIZER_STEP:
                        self._passes_per_step = end[1].passes - self._start[1].passes
                    yield self._start, end
                self._start = end

    def _ends_step(self, mark: Mark) -> bool:
        if mark.kind == EXECUTION:
            if mark.object == self._executable:
                self._executable_at_ns = mark.at_ns
            return mark.object == self._executable
        if mark.kind == OPTIMIZER_STEP:
            return True
        if self.counted_by == "optimizer":  # it is no longer seen, but how many passes its steps had is known
            return bool(self._passes_per_step) and (
                not self._start or mark.passes - self._start[1].passes >= self._passes_per_step
            )
        was_reset, self._zero_grads = mark.zero_grads != self._zero_grads, mark.zero_grads
        return was_reset or not self._by_zero_grad
