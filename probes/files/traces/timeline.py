"""Keeps the events of a trace that matter, in arrays of about 24 bytes an event."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import le
from typing import Any, NamedTuple

from stallwatch.probes.files.traces.json_events import Batch, Event
from stallwatch.probes.files.traces.roles import DEFAULT_ROLES, Role, is_own_code, role_of

MAX_EVENTS = 16_000_000
MAX_LANES = 20_000
MAX_NAMES, MAX_NAME_CHARS = 100_000, 200
MAX_DURATION_US = 1e12
# An operator or function that is shorter holds no call that waits, and explains no gap.
MIN_OPERATOR_US = 3.0
_OF_HOST = frozenset((Role.OPERATOR, Role.FUNCTION))
# In the traces of 2021, the stacks of these operators are kept, since they may wait for the GPU.
_MAY_WAIT = frozenset(("aten::item", "aten::to", "aten::copy_", "aten::nonzero", "aten::is_nonzero"))

Thread = tuple[int | str | None, int | str | None]
"""The `pid` and `tid` of an event. For an operation of a GPU, they are its device and stream."""


class Span(NamedTuple):
    """Holds one event. Its times are in microseconds, and `name` is a place in `Timeline.names`."""

    start: float
    end: float
    name: int
    line: int
    thread: Thread


class Lane:
    """Holds events of one thread or stream, by column."""

    def __init__(self) -> None:
        self.starts, self.durations = array("d"), array("f")
        self.names, self.lines, self.correlations = array("I"), array("I"), array("I")

    def __len__(self) -> int:
        return len(self.starts)

    def span(self, index: int, thread: Thread) -> Span:
        start = self.starts[index]
        return Span(start, start + self.durations[index], self.names[index], self.lines[index], thread)

    def sort_by(self, column: Sequence[float]) -> None:
        if all(map(le, column, islice(column, 1, None))):
            return
        order = array("I", sorted(range(len(column)), key=column.__getitem__))
        columns: tuple[array[Any], ...] = self.starts, self.durations, self.names, self.lines, self.correlations
        for one in filter(None, columns):
            one[:] = array(one.typecode, map(one.__getitem__, order))


class Timeline:
    """Sorts the events into lanes: the GPU's streams, and the host's calls, operators and marked ranges."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.roles: list[Role] = []
        """The role of each name."""
        self.streams: defaultdict[Thread, Lane] = defaultdict(Lane)
        self.calls: defaultdict[Thread, Lane] = defaultdict(Lane)
        self.operators: defaultdict[Thread, Lane] = defaultdict(Lane)
        self._ranges: defaultdict[Role, defaultdict[Thread, Lane]] = defaultdict(lambda: defaultdict(Lane))
        self.events = 0
        self._known: dict[tuple[Role, str], tuple[int, defaultdict[Thread, Lane] | None]] = {}

    def add(self, batch: Batch) -> None:
        """Adds some events. Raises `ValueError` past a limit."""
        known, operators, count = self._known, self.operators, 0
        for event, line in batch:
            count += 1
            default = DEFAULT_ROLES.get(event.cat)
            if default is None or event.ph != "X" or not 0 <= (duration := event.dur) < MAX_DURATION_US:
                continue
            if duration < MIN_OPERATOR_US and default in _OF_HOST:
                continue
            name, args = event.name[:MAX_NAME_CHARS], event.args
            if args and args.collective and default is Role.COMPUTE:
                name = f"{name.partition('(')[0]} ({args.collective[:MAX_NAME_CHARS]})"
            number, lanes = known.get((default, name)) or self._learn(default, name)
            if lanes is None:
                continue
            lane = lanes[event.pid, event.tid]
            lane.starts.append(event.ts)
            lane.durations.append(duration)
            lane.names.append(number)
            lane.lines.append(line)
            if lanes is not operators:
                lane.correlations.append(args.correlation & 0xFFFFFFFF if args else 0)
            elif args and args.stack and name in _MAY_WAIT:
                self._add_stack(event, args.stack, line)
        self.events += count
        groups = (self.streams, self.calls, operators, *self._ranges.values())
        if sum(map(len, groups)) > MAX_LANES:
            raise ValueError(f"a trace may have {MAX_LANES:,} threads and streams")
        if sum(len(lane) for group in groups for lane in group.values()) > MAX_EVENTS:
            raise ValueError(f"a trace may have {MAX_EVENTS:,} kernels, calls and operators; profile fewer steps")

    def _learn(self, default: Role, name: str) -> tuple[int, defaultdict[Thread, Lane] | None]:
        """Returns a new name's number, and the lanes of its events. Past `MAX_NAMES`, only its role is kept."""
        role = role_of(default, name)
        if role is Role.NONE or (role is Role.FUNCTION and not is_own_code(name)):
            lanes = None
        elif role <= Role.OTHER_CALL:
            lanes = self.streams if role <= Role.COPY else self.calls
        else:
            lanes = self.operators if role <= Role.FUNCTION else self._ranges[role]
        key = (default, name) if len(self._known) < MAX_NAMES else (role, "")
        if key not in self._known:
            self._known[key] = len(self.names), lanes
            self.names.append(key[1].encode(errors="replace").decode())  # JSON can spell half a character
            self.roles.append(role)
        return self._known[key]

    def _add_stack(self, event: Event, stack: str | list[str], line: int) -> None:
        """Adds the operator's innermost frame of the job's own code, as if that were a function's event."""
        if own := next(filter(is_own_code, stack.split(";") if isinstance(stack, str) else stack), None):
            name = own[-MAX_NAME_CHARS:]
            number, lanes = self._known.get((Role.FUNCTION, name)) or self._learn(Role.FUNCTION, name)
            if lanes is self.operators:
                lane = lanes[event.pid, event.tid]
                lane.starts.append(event.ts)
                lane.durations.append(event.dur)
                lane.names.append(number)
                lane.lines.append(line)

    def ranges(self, role: Role) -> Iterator[Span]:
        """Yields the ranges that the host marked with this role, in no order."""
        for thread, lane in self._ranges[role].items():
            yield from (lane.span(index, thread) for index in range(len(lane)))
