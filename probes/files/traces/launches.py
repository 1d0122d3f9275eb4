"""Ties each operation of the GPU to the call that launched it, and so to its step."""

import heapq
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, compress, pairwise, repeat
from math import inf
from typing import NamedTuple

from stallwatch.probes.files.traces.roles import Role
from stallwatch.probes.files.traces.timeline import Lane, Span, Thread, Timeline

MAX_STEPS = 20_000
NO_CALL = -1

Operation = tuple[float, float, int, int, int]
"""Its start, duration, name and line, and the place of its call in `Launches.calls`."""


class Mark(NamedTuple):
    """Holds one step as the host saw it."""

    start: float
    end: float
    number: int | None = None


def step_marks(timeline: Timeline) -> list[Mark]:
    """Returns the profiler's steps. Without them, a step ends with the optimizer, or else begins with a batch."""
    if steps := heapq.nsmallest(MAX_STEPS, timeline.ranges(Role.STEP), key=lambda one: one.start):
        return [Mark(one.start, one.end, int(timeline.names[one.name].partition("#")[2] or 0)) for one in steps]
    if len(ends := heapq.nsmallest(MAX_STEPS, (one.end for one in timeline.ranges(Role.OPTIMIZER)))) > 2:
        return [Mark(*pair) for pair in pairwise(ends)]
    batches = (one for one in timeline.ranges(Role.LOADER) if timeline.names[one.name].startswith("enumerate(DataL"))
    starts = heapq.nsmallest(MAX_STEPS, (one.start for one in batches))
    return [Mark(*pair) for pair in pairwise(starts)] if len(starts) > 2 else []


class Launches:
    """Joins the host's calls with the GPU's operations. It takes the calls out of the timeline."""

    def __init__(self, timeline: Timeline, marks: list[Mark]) -> None:
        self._timeline, self._threads = timeline, list(timeline.calls)
        self.calls, self._thread_of = self._joined_calls()
        self._call_of = {stream: self._calls_of(lane) for stream, lane in timeline.streams.items()}
        is_launch = [role is Role.LAUNCH for role in timeline.roles]
        unmatched = bytearray(map(is_launch.__getitem__, self.calls.names))
        self.launching = {self._threads[number] for number in set(compress(self._thread_of, unmatched))}
        """The threads that launch kernels."""
        self.step_ends = self._step_ends(marks, unmatched)
        """When the GPU has done the work from before the first step, and that of each step."""
        self.unrecorded = array("d", sorted(compress(self.calls.starts, unmatched)))
        """When the kernels were launched that the trace lacks."""

    def _joined_calls(self) -> tuple[Lane, "array[int]"]:
        """Returns the calls of all threads in the order of their correlation, and the thread of each."""
        lanes = [self._timeline.calls.pop(thread) for thread in self._threads]
        for lane in lanes:
            lane.sort_by(lane.correlations)
        if len(lanes) == 1:
            return lanes[0], array("H", bytes(2 * len(lanes[0])))
        joined, threads = Lane(), array("H")
        rows = (
            zip(one.correlations, one.starts, one.durations, one.names, one.lines, repeat(number))
            for number, one in enumerate(lanes)
        )
        for correlation, start, duration, name, line, number in heapq.merge(*rows):
            joined.correlations.append(correlation)
            joined.starts.append(start)
            joined.durations.append(duration)
            joined.names.append(name)
            joined.lines.append(line)
            threads.append(number)
        return joined, threads

    def _calls_of(self, stream: Lane) -> "array[int]":
        stream.sort_by(stream.starts)
        known, calls, at = self.calls.correlations, array("i"), -1
        last = len(known) - 1
        for wanted in stream.correlations:
            at = at + 1 if at < last and known[at + 1] == wanted else bisect_left(known, wanted)
            calls.append(at if wanted and at <= last and known[at] == wanted else NO_CALL)
        del stream.correlations[:]
        return calls

    def _step_ends(self, marks: list[Mark], unmatched: bytearray) -> list[float]:
        """Also clears the calls in `unmatched` whose kernels are there."""
        edges = [*(mark.start for mark in marks), max(mark.end for mark in marks)] if marks else [-inf, inf]
        ends, launched = [edges[0], *repeat(-inf, len(edges))], self.calls.starts
        for stream, lane in self._timeline.streams.items():
            for start, duration, call in zip(lane.starts, lane.durations, self._call_of[stream], strict=True):
                if call != NO_CALL:
                    unmatched[call] = 0
                elif launched:
                    continue  # it was launched before the trace began, or in any step
                step = bisect_right(edges, start if call == NO_CALL else launched[call])
                if start + duration > ends[step]:
                    ends[step] = start + duration
        return list(accumulate(ends[:-1], max)) if marks else edges

    def operations(self) -> Iterator[Operation]:
        """Yields the operations of all streams, in the order in which they start."""
        streams = (
            zip(lane.starts, lane.durations, lane.names, lane.lines, self._call_of[stream], strict=True)
            for stream, lane in self._timeline.streams.items()
        )
        return heapq.merge(*streams)

    def call(self, index: int) -> Span:
        return self.calls.span(index, self._threads[self._thread_of[index]])

    def waits(self, least_copy_us: float) -> Iterator[Span]:
        """Yields the calls in which a thread that launches kernels may have waited for the GPU, as they were made."""
        roles, durations = self._timeline.roles, self.calls.durations
        may_wait = [role in (Role.WAIT, Role.COPY_CALL) for role in roles]
        for index in compress(range(len(self.calls)), map(may_wait.__getitem__, self.calls.names)):
            blocks = roles[self.calls.names[index]] is Role.WAIT or durations[index] >= least_copy_us
            if blocks and (call := self.call(index)).thread in self.launching:
                yield call

    @property
    def processes(self) -> set[int | str | None]:
        return {pid for pid, _ in self.launching}

    @property
    def are_tied(self) -> bool:
        """Whether most operations have their call."""
        lanes = self._call_of.values()
        return 2 * sum(calls.count(NO_CALL) for calls in lanes) < sum(map(len, lanes))

    def main_threads(self) -> set[Thread]:
        """Returns the threads whose waits hold up the GPU, as opposed to those that prefetch."""
        return {one.thread for one in self._timeline.ranges(Role.STEP)} | self.launching
