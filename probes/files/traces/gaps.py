"""Explains each gap in which the GPU has nothing to run, by what the host did meanwhile.

The operation that ends a gap tells whether the host was late: if it had been launched before the gap began, it was not.
Otherwise the time goes, in this order, to the ranges that the host was in, to earlier waits for the GPU, and to the
host's own pace. A wait costs at most as long as it lasted, since that is the lead that the host would have had.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from stallwatch.probes.files.traces.launches import NO_CALL, Launches
from stallwatch.probes.files.traces.roles import Role
from stallwatch.probes.files.traces.timeline import Span, Timeline
from stallwatch.samples.traces import Use

# An operator takes tens of microseconds to reach its launch, and hundreds under the profiler. Longer is other work.
SHORT_GAP_US = 1000.0
# A kernel starts within this time of its launch, unless it waits for something else.
LATENCY_US = 50.0
# A stream holds about this many operations, so the host cannot lead by more.
QUEUE_DEPTH = 1024

Charge = Callable[[Use, float, Span | int | None], None]
"""Takes a use, its microseconds, and the event to blame, or its place in `Launches.calls`."""


class Ranges:
    """Holds the union of some ranges of the host."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._spans: list[Span] = []
        for span in sorted(spans, key=lambda one: one.start):
            if not self._spans or span.start > self._spans[-1].end:
                self._spans.append(span)
            elif span.end > self._spans[-1].end:
                self._spans[-1] = self._spans[-1]._replace(end=span.end)
        self._ends = [span.end for span in self._spans]

    def __bool__(self) -> bool:
        return bool(self._spans)

    def overlap(self, start: float, end: float) -> tuple[float, Span | None]:
        """Returns how much of a time they cover, and the range that covers most."""
        total, most, longest = 0.0, 0.0, None
        for index in range(bisect_right(self._ends, start), len(self._spans)):
            if (span := self._spans[index]).start >= end:
                break
            total += (part := min(end, span.end) - max(start, span.start))
            if part > most:
                most, longest = part, span
        return total, longest


@dataclass
class _Lead:
    """Holds the time that the host lost in one wait, as far as no gap has been charged to it."""

    call: Span
    left_us: float
    operation: int
    step: int


class Gaps:
    """Explains the gaps of one trace, which have to come in their order."""

    def __init__(self, timeline: Timeline, launches: Launches, charge: Charge) -> None:
        self._launches, self._charge, threads = launches, charge, launches.main_threads()
        self.loaders = Ranges(one for one in timeline.ranges(Role.LOADER) if one.thread in threads)
        ranges: dict[Use, Ranges] = {
            "input": self.loaders,
            "pause": Ranges(one for one in timeline.ranges(Role.PAUSE) if one.thread in threads or one.thread[0] == -1),
            "communication": Ranges(timeline.ranges(Role.HOST_COLLECTIVE)),
        }
        self._ranges = [(use, some) for use, some in ranges.items() if some]
        self._waits = launches.waits(LATENCY_US)
        self._next_wait = next(self._waits, None)
        self._leads: deque[_Lead] = deque(maxlen=QUEUE_DEPTH)

    def explain(self, start: float, end: float, call: int, before: int, operation: int, step: int) -> None:
        """Charges a gap. `call` launched the operation after it, whose number is `operation`, and `before` the last."""
        calls, unrecorded = self._launches.calls, self._launches.unrecorded
        if call == NO_CALL or (returned := calls.starts[call] + calls.durations[call]) <= start:
            self._charge("other", end - start, None)
            return
        if unrecorded:
            since = start if before == NO_CALL else min(start, calls.starts[before])
            if bisect_left(unrecorded, since) < bisect_left(unrecorded, calls.starts[call]):
                self._charge("other", end - start, None)
                return
        if end > returned + LATENCY_US:
            self._charge("other", end - returned - LATENCY_US, None)
            end = returned + LATENCY_US
        left = end - start
        for use, ranges in self._ranges:
            inside, span = ranges.overlap(start, end)
            if inside := min(inside, left):
                self._charge(use, inside, span)
                left -= inside
        is_short = left <= SHORT_GAP_US
        launched = max(start, calls.starts[call])
        if self._leads or (self._next_wait and self._next_wait.start < launched):
            left = self._charge_waits(start, launched, left, operation, step)
        if left > 0:
            self._charge("launch" if is_short else "host", left, call if is_short else self._whole(start, end, call))

    def _whole(self, start: float, end: float, call: int) -> Span:
        """Returns the middle half of a long gap, on the thread that ended it, to look up what that did."""
        quarter = (end - start) / 4
        return self._launches.call(call)._replace(start=start + quarter, end=end - quarter)

    def _charge_waits(self, start: float, launched: float, left: float, operation: int, step: int) -> float:
        """Charges what the waits before the next launch explain of a gap, and returns the rest."""
        leads, emptied_by = self._leads, None
        while (wait := self._next_wait) and wait.start < launched:
            self._next_wait = next(self._waits, None)
            if wait.start < start:  # a wait for a GPU that is idle already loses no lead
                leads.append(_Lead(wait, min(wait.end, start) - wait.start, operation, step))
                emptied_by = wait if wait.end >= start - LATENCY_US else emptied_by
        while leads and (leads[0].operation < operation - QUEUE_DEPTH or leads[0].step < step - 1):
            leads.popleft()
        if emptied_by and left <= SHORT_GAP_US:
            # The way back to the next launch is the wait's too, however short the wait was.
            leads[-1].left_us = max(leads[-1].left_us, left)
        while leads and left > 0:
            part = min(left, leads[-1].left_us)
            self._charge("sync", part, leads[-1].call)
            left, leads[-1].left_us = left - part, leads[-1].left_us - part
            if leads[-1].left_us <= 0:
                leads.pop()
        return left
