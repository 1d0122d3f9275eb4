"""Names the operator and the Python function behind the costliest events of each use of the GPU's time."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from stallwatch.probes.files.traces.roles import Role
from stallwatch.probes.files.traces.timeline import Span, Thread, Timeline
from stallwatch.samples.traces import TraceSite, Use

MAX_DEPTH = 64
# Operators nest, so few lie around one event. This bounds the work where they do not.
MAX_COMPARISONS = 5_000_000
# Durations are rounded, so an operator may seem to end just before the call inside it.
ROUNDING_US = 1.0
_PARAMETERS = re.compile(r"(?<=[\w>])\(.*")


def _enclosing(timeline: Timeline, events: Collection[Span]) -> dict[Span, list[Span]]:
    """Returns the operators and functions that each event lies in, the outermost first."""
    by_thread: defaultdict[Thread, list[Span]] = defaultdict(list)
    for event in events:
        by_thread[event.thread].append(event)
    found: dict[Span, list[Span]] = {event: [] for event in events}
    left = MAX_COMPARISONS
    for thread, inner in by_thread.items():
        if not (lane := timeline.operators.get(thread)):
            continue
        inner.sort(key=lambda event: event.start)
        starts = [*(event.start for event in inner), float("inf")]
        for index, (start, duration) in enumerate(zip(lane.starts, lane.durations, strict=True)):
            at = bisect_left(starts, start)
            while starts[at] <= start + duration and left:
                if inner[at].end <= start + duration + ROUNDING_US and len(around := found[inner[at]]) < MAX_DEPTH:
                    around.append(lane.span(index, thread))
                at, left = at + 1, left - 1
    for around in found.values():  # of two that are as long, the private one is called by the other
        around.sort(key=lambda one: (one.start - one.end, "::_" in timeline.names[one.name]))
    return found


def _words(timeline: Timeline, use: Use, event: Span, around: Sequence[Span]) -> tuple[str, str, str]:
    """Returns the name, call and code of a site."""
    own = timeline.names[event.name]
    operators = [timeline.names[one.name] for one in around if timeline.roles[one.name] is Role.OPERATOR]
    code = next((timeline.names[one.name] for one in reversed(around) if timeline.roles[one.name] is Role.FUNCTION), "")
    if use == "host":
        return operators[-1] if operators else "", "", code
    if use in ("sync", "launch"):
        called = next((name for name in operators if name.startswith("aten::")), operators[-1] if operators else own)
        return called, own, code
    return _PARAMETERS.sub("", own) if timeline.roles[event.name] is Role.COLLECTIVE else own, "", code


def find_sites(
    timeline: Timeline, costliest: Mapping[Use, Sequence[tuple[float, Span]]], file: str
) -> dict[Use, TraceSite]:
    """Returns the site with the most time for each use. The events have to come costliest first."""
    around = _enclosing(timeline, {event for events in costliest.values() for _, event in events})
    sites = {}
    for use, events in costliest.items():
        totals: defaultdict[tuple[str, str, str], float] = defaultdict(float)
        worst: dict[tuple[str, str, str], Span] = {}
        for micros, event in events:
            totals[words := _words(timeline, use, event, around[event])] += micros
            worst.setdefault(words, event)
        if totals:
            name, call, code = words = max(totals, key=totals.__getitem__)
            source, start = f"{file}:{worst[words].line}", worst[words].start
            sites[use] = TraceSite(name, source, start, events[0][0] / 1e6, call=call, code=code)
    return sites
