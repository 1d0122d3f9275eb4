"""Writes events in Chrome's JSON trace format, one at a time. Times are Unix seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from io import BufferedIOBase
from itertools import count

import msgspec

from stallwatch.text import printable

Details = Mapping[str, object]
Child = tuple[str, float, float]
"""A slice inside another: its name, start and end."""


def _microseconds(moment: float) -> int:
    return round(moment * 1e6)


@lru_cache(1024)
def _quoted(name: str) -> bytes:
    return msgspec.json.encode(printable(name))


@dataclass
class Track:
    """Names one row of slices. The ids are the trace's own, since real PIDs are reused and jobs may share them."""

    pid: int
    tid: int
    end_us: int = 0
    """Where its latest slice ends."""


class TraceWriter:
    """Streams a trace to a file. A viewer drops slices that overlap without nesting, so they are cut to fit."""

    def __init__(self, out: BufferedIOBase) -> None:
        self._out, self._ids, self._separator = out, count(1), b"\n"
        out.write(b'{"traceEvents":[')

    def _event(self, **fields: object) -> None:
        self._write(msgspec.json.encode(fields))

    def _write(self, events: bytes) -> None:
        self._out.write(self._separator + events)
        self._separator = b",\n"

    def process(self, name: str) -> int:
        pid = next(self._ids)
        self._event(ph="M", name="process_name", pid=pid, args={"name": printable(name)})
        return pid

    def track(self, pid: int, name: str) -> Track:
        track = Track(pid, next(self._ids))
        self._event(ph="M", name="thread_name", pid=pid, tid=track.tid, args={"name": printable(name)})
        return track

    def slice(
        self, track: Track, category: str, whole: Child, details: Details, children: Sequence[Child] = ()
    ) -> None:
        """Adds a slice after the track's earlier ones. Its `children` follow each other inside it."""
        name, start, end = whole
        start_us = max(_microseconds(start), track.end_us)
        track.end_us = end_us = max(_microseconds(end), start_us + 1)
        # A week has millions of these, and to fill in their text is three times as fast as to encode them.
        common = b'{"ph":"X","pid":%d,"tid":%d,"cat":' % (track.pid, track.tid)
        fields = common, _quoted(category), _quoted(name), start_us, end_us - start_us, msgspec.json.encode(details)
        events = [b'%s%s,"name":%s,"ts":%d,"dur":%d,"args":%s}' % fields]
        for name, start, end in children:
            first_us, last_us = max(_microseconds(start), start_us), min(_microseconds(end), end_us)
            if first_us < last_us:
                child = common, _quoted(name), first_us, last_us - first_us
                events.append(b'%s"phase","name":%s,"ts":%d,"dur":%d}' % child)
                start_us = last_us
        self._write(b",\n".join(events))

    def counter(self, pid: int, name: str, moment: float, milliseconds: float) -> None:
        self._event(ph="C", pid=pid, name=name, ts=_microseconds(moment), args={"ms": round(milliseconds, 3)})

    def close(self, about: Details) -> None:
        self._out.write(b'\n],"displayTimeUnit":"ms","otherData":' + msgspec.json.encode(about) + b"}\n")
