"""Splits the GPU's time by use and by step, in one pass over its operations.

The GPUs of one process count as one, which is idle only while all of them are.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from math import inf

from stallwatch.probes.files.traces.gaps import Gaps
from stallwatch.probes.files.traces.launches import NO_CALL, Launches
from stallwatch.probes.files.traces.roles import Role
from stallwatch.probes.files.traces.timeline import Span, Timeline
from stallwatch.samples.traces import Use

BUSY: tuple[Use, ...] = ("compute", "communication", "upload", "download", "copy")
"""By the role of the operation."""
MAX_BLAMED = 1000


@dataclass
class Stretch:
    """Holds the GPU's time in one step, or before or after all steps."""

    micros: defaultdict[Use, float] = field(default_factory=lambda: defaultdict(float))
    operations: int = 0
    collectives: int = 0

    @property
    def span_us(self) -> float:
        return sum(self.micros.values())


class Split:
    """Holds the GPU's time, from the start of its first operation to the end of its last."""

    def __init__(self, timeline: Timeline, launches: Launches) -> None:
        self.stretches = [Stretch()]
        """The time before the first step, that of each step that was reached, and the time after the last."""
        self.busy_us = [0.0] * len(BUSY)
        """By role, the time in which an operation of that role or a lower one runs."""
        self.first_us, self.last_us = inf, -inf
        self._launches, self._order = launches, count()
        self._blamed: defaultdict[Use, list[tuple[float, int, int, Span | int]]] = defaultdict(list)
        self.gaps = Gaps(timeline, launches, self._charge)
        self._sweep([int(role) for role in timeline.roles])

    def _charge(self, use: Use, micros: float, event: Span | int | None) -> None:
        self.stretches[-1].micros[use] += micros
        if event is not None:
            self.blame(use, micros, event, len(self.stretches) - 1)

    def blame(self, use: Use, micros: float, event: Span | int, stretch: int) -> None:
        """Keeps an event if it is among the costliest of its use."""
        if len(heap := self._blamed[use]) < MAX_BLAMED:
            heapq.heappush(heap, (micros, next(self._order), stretch, event))
        elif micros > heap[0][0]:
            heapq.heapreplace(heap, (micros, next(self._order), stretch, event))

    def costliest(self, stretches: set[int]) -> dict[Use, list[tuple[float, Span]]]:
        """Returns the costliest events of each use in these stretches, with their microseconds."""
        return {
            use: [
                (micros, self._launches.call(event) if isinstance(event, int) else event)
                for micros, _, stretch, event in sorted(heap, reverse=True)
                if stretch in stretches
            ]
            for use, heap in self._blamed.items()
        }

    def _sweep(self, roles: list[int]) -> None:
        covered, reach = [0.0] * len(BUSY), [-inf] * len(BUSY)
        levels = [range(role, len(BUSY)) for role in range(len(BUSY))]
        edges, explain = iter(self._launches.step_ends), self.gaps.explain
        edge, before, stretch = next(edges), NO_CALL, self.stretches[-1]
        for number, (start, duration, name, line, call) in enumerate(self._launches.operations()):
            while start >= edge:
                self._close(edge, covered, reach)
                self.stretches.append(stretch := Stretch())
                edge = next(edges, inf)
            if not number:
                self.first_us = start
            elif start > reach[-1]:
                # Before the first step, a gap is no step's.
                since = max(reach[-1], self._launches.step_ends[0]) if len(self.stretches) == 2 else reach[-1]
                explain(since, start, call, before, number, len(self.stretches))
            end, role, before = start + duration, roles[name], call
            stretch.operations += 1
            if Role.COMPUTE < role < Role.COPY:
                stretch.collectives += role == Role.COLLECTIVE
                if (alone := end - max(start, reach[role])) > 0:
                    self.blame(BUSY[role], alone, Span(start, end, name, line, (None, None)), len(self.stretches) - 1)
            for level in levels[role]:
                if end <= (reached := reach[level]):
                    break
                covered[level] += duration if start >= reached else end - reached
                reach[level] = end
        self._close(inf, covered, reach)
        self.last_us = reach[-1]

    def _close(self, edge: float, covered: list[float], reach: list[float]) -> None:
        """Ends a stretch. What runs on past its end is left in `covered`, for the next one."""
        below = 0.0
        for level, use in enumerate(BUSY):
            later = max(0.0, reach[level] - edge) if reach[level] > -inf else 0.0
            inside, covered[level] = covered[level] - later, later
            self.stretches[-1].micros[use] += max(0.0, inside - below)
            self.busy_us[level] += inside
            below = inside
