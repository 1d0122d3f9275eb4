"""Reads a trace of PyTorch's profiler, and recognizes those of other profilers."""

import os
import re
from collections.abc import Sequence
from typing import BinaryIO

import webencodings

from stallwatch.probes.files.reader import BaseReader, Block, ByteReader, Reader, Reading
from stallwatch.probes.files.traces.json_events import EventStream
from stallwatch.probes.files.traces.summary import summarize
from stallwatch.probes.files.traces.timeline import Timeline
from stallwatch.samples.traces import RankTrace
from stallwatch.text import count, size

PIECE_BYTES = 1 << 20
MAX_BYTES = 4 << 30
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_OWN_KEY = re.compile(r'"(traceEvents|deviceProperties|distributedInfo)"\s*:|"ph"\s*:\s*"\w"')


class _Trace:
    """Gathers one trace from the pieces of its text."""

    def __init__(self, name: str) -> None:
        self._name, self._events, self.timeline = name, EventStream(), Timeline()

    @property
    def has_ended(self) -> bool:
        return self._events.has_ended

    def feed(self, text: str, numbers: Sequence[int]) -> None:
        self.timeline.add(self._events.feed(text, numbers))

    def finish(self) -> Reading:
        self.timeline.add(self._events.finish())
        damage = f"the trace has {count(self._events.damaged, 'damaged event')}" if self._events.damaged else None
        partial = damage if self.has_ended else "the trace is cut off"
        return summarize(self._name, self._events.header.replace("\n", ""), self.timeline, partial)


class _OfProfiler(BaseReader):
    """Declares what the readers of traces share."""

    command = "`torch.profiler.profile` for a few steps, with CPU and CUDA activities, saved by `export_chrome_trace`"
    needs_live_check = True

    @classmethod
    def needs_another_run(cls, readings: Sequence[Reading]) -> bool:
        traces = (one for reading in readings for one in reading.records if isinstance(one, RankTrace))
        return all(one.unjudged or one.host_unseen for one in traces)


class TraceFile(_OfProfiler, ByteReader):
    """Reads a trace as the profiler saved it."""

    kind = "profiler trace"

    @classmethod
    def recognizes(cls, head: bytes) -> bool:
        text = webencodings.decode(head, "utf-8")[0].replace("\0", "")
        return bool(_JSON_START.match(text) and _OWN_KEY.search(text))

    def read(self, file: BinaryIO) -> Reading:
        trace, decoder, line, read_bytes = _Trace(self.name), webencodings.IncrementalDecoder("utf-8"), 1, 0
        saved_bytes = os.path.getsize(self.name) if os.path.isfile(self.name) else 0
        while data := file.read(PIECE_BYTES):
            read_bytes += len(data)
            if max(read_bytes, saved_bytes) > MAX_BYTES:
                raise ValueError(f"a trace may have {size(MAX_BYTES)}; profile fewer steps")
            text = decoder.decode(data).replace("\0", "")
            first, line = line, line + text.count("\n")
            trace.feed(text, range(first, line + 1))
        return trace.finish()


class PastedTrace(_OfProfiler, Reader):
    """Reads a trace that stands in other text, or has a prefix on each line."""

    kind = TraceFile.kind
    marks = ('"traceEvents"', '"deviceProperties"', '"ph":')
    start = re.compile(r'(?:\{ ?)?"(?:ph|schemaVersion|deviceProperties|traceEvents)":')

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._trace, self._refusal = _Trace(name), ""

    def feed(self, block: Block) -> None:
        try:
            if not self._refusal:
                last = block.numbers[-1]
                self._trace.feed(block.text, [*block.numbers, last])
        except ValueError as error:
            self._refusal = str(error)
        self.claimed = not (self._refusal or self._trace.has_ended)

    def finish(self) -> Reading | None:
        try:
            reading = None if self._refusal else self._trace.finish()
        except ValueError as error:
            reading, self._refusal = None, str(error)
        if not self._trace.timeline.names:
            return None
        return reading or _unjudged(self.name, self._refusal)


class NsightReport(_OfProfiler, ByteReader):
    """Recognizes a report of Nsight Systems, whose format is not public."""

    kind = "Nsight Systems report"

    @classmethod
    def recognizes(cls, head: bytes) -> bool:
        return head.startswith(b"NVIDIA Tegra Profiler Report")

    def read(self, file: BinaryIO) -> Reading:
        return _unjudged(self.name, "only Nsight Systems can read its reports")


def _unjudged(file: str, why: str) -> Reading:
    return Reading({"note": why}, records=[RankTrace(source=file, unjudged=why)])
