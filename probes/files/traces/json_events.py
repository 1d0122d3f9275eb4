"""Streams the events of a trace in Chrome's JSON format.

The array of events is cut into slices between two events, and msgspec decodes each slice. Only a slice that it rejects
is read event by event: the last one, or one with damage.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, repeat
from typing import Annotated

import msgspec

from stallwatch.text import size

MAX_EVENT_CHARS = MAX_HEADER_CHARS = 16 << 20
MAX_DAMAGED = 10_000
_KEY = r"\n?".join('"traceEvents"')  # a terminal may have wrapped it
_FIRST_EVENT = re.compile(_KEY + r'\s{0,99}:\s{0,99}\[|(?=\{\s{0,99}"ph"\s{0,9}:)|\A\s{0,999}\[(?=\s{0,99}\{)')
_BEFORE_KEY = r'\}\s{0,999},\s{0,999}(?=\{\s{0,999}"(?:%s)")'
_NEXT_EVENT = re.compile(_BEFORE_KEY % "ph|name|cat|ts|pid|tid|args|dur|bp")
# The profiler begins each event with "ph". Another key may also begin an object inside an event.
_LAST_EVENTS = [re.compile(f".*{pattern}", re.DOTALL) for pattern in (_BEFORE_KEY % "ph", _NEXT_EVENT.pattern)]
_SEPARATOR = re.compile(r"[\s,]*")


class Arguments(msgspec.Struct, gc=False):
    """Holds the few of an event's `args` that are used."""

    correlation: int = 0
    """It ties an operation of the GPU to the call that launched it."""
    collective: str = msgspec.field(default="", name="Collective name")
    stack: str | list[str] = msgspec.field(default="", name="Call stack")
    """In the traces of 2021, which have no events for Python's functions."""


class Event(msgspec.Struct, gc=False):
    """Holds one event. Its times are in microseconds."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Annotated[float, msgspec.Meta(ge=-1e20, le=1e20)] = 0.0
    dur: Annotated[float, msgspec.Meta(ge=-1e20, le=1e20)] = 0.0
    args: Arguments | None = None


Batch = Iterator[tuple[Event, int]]
"""Events, each with its line."""
_decode_slice = msgspec.json.Decoder(list[Event], strict=False).decode
_decode_one = json.JSONDecoder(strict=False).raw_decode


class EventStream:
    """Takes a trace's text piece by piece, and returns the events that each piece completes."""

    def __init__(self) -> None:
        self.header = ""
        """The text before and after the events."""
        self.damaged = 0
        self.has_begun = self.has_ended = False
        self._text, self._lines = "", list[int]()

    def feed(self, text: str, numbers: Sequence[int]) -> Batch:
        """`numbers` has the place in the file of each line of the text. Raises `ValueError` past a limit."""
        if self.has_ended:
            self.header += text[: MAX_HEADER_CHARS - len(self.header)]
            return iter(())
        # Each event has one "ph", so these are the lines of the events. One that two pieces share is found too.
        pieces = (self._text[-3:].replace("\n", " ") + text).split('"ph"')[:-1]
        self._lines += map(numbers.__getitem__, accumulate(map(str.count, pieces, repeat("\n"))))
        self._text += text
        if not (self.has_begun or self._begin(len(text))):
            return iter(())
        for pattern in _LAST_EVENTS:
            if last := pattern.match(self._text, max(0, len(self._text) - len(text) - 4000)):
                return self._take(last.end())
        if len(self._text) > MAX_EVENT_CHARS:
            batch = self._take(len(self._text))
            if not self.has_ended:
                raise ValueError(f"an event of a trace may have {size(MAX_EVENT_CHARS)}")
            return batch
        return iter(())

    def finish(self) -> Batch:
        """Returns the last events. `has_ended` then tells whether the array was closed."""
        return self._take(len(self._text)) if self.has_begun and not self.has_ended else iter(())

    def _begin(self, new_chars: int) -> bool:
        if first := _FIRST_EVENT.search(self._text, max(0, len(self._text) - new_chars - 300)):
            self.header, self._text, self.has_begun = self._text[: first.end()], self._text[first.end() :], True
            del self._lines[: self.header.count('"ph"')]
        elif len(self._text) > MAX_HEADER_CHARS:
            raise ValueError(f"a trace's events have to begin in its first {size(MAX_HEADER_CHARS)}")
        return self.has_begun

    def _take(self, end: int) -> Batch:
        text, self._text = self._text[:end], self._text[end:]
        taken = max(0, len(self._lines) - self._text.count('"ph"'))
        lines, self._lines = self._lines[:taken] or [1], self._lines[taken:]
        try:
            events = _decode_slice(f"[{text.rstrip().removesuffix(',')}]")
        except (ValueError, msgspec.DecodeError, RecursionError):
            # JSON needs no line break, and a terminal may have put one anywhere.
            events = list(self._one_by_one(text.replace("\n", "").replace("\r", "")))
        return zip(events, chain(lines, repeat(lines[-1])), strict=False)

    def _one_by_one(self, text: str) -> Iterator[Event]:
        """Yields the events up to the array's end. A damaged one is counted, and gives an empty event."""
        at = 0
        while (gap := _SEPARATOR.match(text, at)) and (at := gap.end()) < len(text):
            if text[at] == "]":
                self.header += (text[at:] + self._text)[:MAX_HEADER_CHARS]
                self._text, self.has_ended = "", True
                return
            try:
                fields, at = _decode_one(text, at)
                yield msgspec.convert(fields, Event, strict=False)
                continue
            except msgspec.ValidationError:
                pass
            except (ValueError, RecursionError):
                at = following.end() if (following := _NEXT_EVENT.search(text, at)) else len(text)
            self.damaged += 1
            if self.damaged > MAX_DAMAGED:
                raise ValueError(f"over {MAX_DAMAGED:,} of its events are damaged")
            yield Event()
