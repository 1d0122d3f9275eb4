"""Reads a recording, or a store while its daemon writes it."""

import sqlite3
import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stallwatch.analyzers.engine.tracker import Entry
from stallwatch.analyzers.history.digest import digest_of
from stallwatch.analyzers.history.playback import KeyframeBuilder
from stallwatch.config import Config
from stallwatch.daemon.history import storefile
from stallwatch.daemon.history.packed import PackedDigest, packed_digest, without_stacks
from stallwatch.daemon.history.storefile import STORE_NAME, Damaged, Run, Segment, explained
from stallwatch.errors import StallwatchError
from stallwatch.schema.history import Tick
from stallwatch.schema.verdicts import Verdict
from stallwatch.text import printable, size, some_of
from stallwatch.util.times import Range, span_text, time_text

ALL = Range()
# A segment is a minute at most. So these are a year and a half for a file, and a hundred days for one reading.
MAX_SEGMENTS, MAX_RANGE_SEGMENTS = 800_000, 150_000
# What a reading may unpack beyond `storefile.MAX_RATIO` times the bytes that it has read.
FREE_BYTES = 1 << 30
OnProgress = Callable[[int, int], None]
"""Takes how many segments of a range have been read, and how many it has."""
_UNKNOWN_RUN = Run(host="", version="", config=Config())


@dataclass(frozen=True)
class Part:
    """Holds what a range covers of one segment. If the segment's details are gone, that is all of it."""

    segment: Segment
    run: Run
    digest: PackedDigest | None
    """None if it is damaged."""
    ticks: list[Tick] | None = None
    """The ticks, only where they had to be read."""


def not_watched(wanted: str, watched: Collection[str]) -> StallwatchError:
    """Returns the error for a job that a range does not hold."""
    others = f"; the jobs of that time are {some_of(sorted(watched), 8)}" if watched else ""
    return StallwatchError(printable(f"{wanted} was no job that was watched then{others}"))


def store_in(path: Path) -> Path:
    """Returns the store in a state folder, or any other path as it is."""
    with explained(path):
        return path / STORE_NAME if (path / STORE_NAME).is_file() else path


def is_history(path: Path) -> bool:
    with suppress(OSError, StallwatchError):
        if (file := store_in(path)).is_file():
            with file.open("rb") as opened:
                return opened.read(16) == b"SQLite format 3\0"
    return False


@contextmanager
def open_history(path: Path, on_progress: OnProgress | None = None) -> Iterator["History"]:
    path = store_in(path)
    with explained(path), closing(storefile.open_to_read(path)) as database:
        yield History(path, database, on_progress)


class History:
    """Reads the segments, ticks and verdicts of an open store or recording."""

    def __init__(self, path: Path, database: sqlite3.Connection, on_progress: OnProgress | None = None) -> None:
        self.path, self.database, self._on_progress = path, database, on_progress
        self._allowance_bytes = FREE_BYTES
        self.is_store = path.name == STORE_NAME
        self._runs: dict[int, Run] = {}
        if database.execute("SELECT 1 FROM segments LIMIT 1 OFFSET ?", (MAX_SEGMENTS,)).fetchone():
            raise StallwatchError(f"{path}: holds over {MAX_SEGMENTS:,} segments of up to a minute, which is the limit")
        self.segments = storefile.segments_where(database, "1", skip_damaged=self.is_store)
        if not self.segments:
            raise StallwatchError(f"{path}: the {'history' if self.is_store else 'recording'} holds no samples")

    @property
    def now(self) -> float:
        """Returns the time that ranges are relative to: the present for a store, and the end for a recording."""
        return time.time() if self.is_store else self.segments[-1].last_time

    def run(self, segment: Segment) -> Run:
        if segment.run not in self._runs:
            with explained(self.path):
                self._runs[segment.run] = storefile.run_of(self.database, segment.run)
        return self._runs[segment.run]

    def inflate(self, blob: bytes) -> bytes:
        """Decompresses a blob. Many blobs that are each within the limit could still take hours, so they add up."""
        try:
            text = storefile.inflate(blob)
        except storefile.TooLarge:
            self._allowance_bytes -= storefile.MAX_UNPACKED_BYTES
            raise
        else:
            self._allowance_bytes += storefile.MAX_RATIO * len(blob) - len(text)
            return text
        finally:
            if self._allowance_bytes < 0:
                limit = f"{size(FREE_BYTES)} and {storefile.MAX_RATIO} times its size"
                raise StallwatchError(f"{self.path}: unpacks to over {limit}, which no real history does")

    def ticks(self, segment: Segment, kind: type[Tick] = Tick) -> list[Tick]:
        """Returns a segment's ticks. `kind` may be one of `packed_tick`."""
        with explained(self.path):
            return list(storefile.decode_ticks(self._details(segment), kind))

    def _details(self, segment: Segment) -> bytes:
        return self.inflate(storefile.details_of(self.database, segment.id))

    def each_tick(self, part: Part, kind: type[Tick]) -> Iterator[Tick]:
        """Yields a part's ticks, or none if they are gone. It may raise `Damaged` after some.

        A tick fits in the CPU's cache and a segment does not, so it is faster to finish with each before the next.
        """
        if part.ticks or part.segment.detail_bytes:
            with explained(self.path):
                text = msgspec.json.Encoder().encode_lines(part.ticks) if part.ticks else self._details(part.segment)
                yield from storefile.decode_ticks(text, kind)

    def skipping_damage(self) -> AbstractContextManager[None]:
        """Returns a context that damage ends quietly in a store. In a recording, damage is an error."""
        return suppress(Damaged) if self.is_store else nullcontext()

    def ticks_of(self, part: Part, kind: type[Tick]) -> list[Tick]:
        """Returns a part's ticks, or none if they are gone, or damaged in a store."""
        with self.skipping_damage():
            return list(self.each_tick(part, kind))
        return []

    def digest_blob(self, segment: Segment) -> bytes:
        row = self.database.execute("SELECT CAST(digest AS BLOB) FROM digests WHERE segment = ?", (segment.id,))
        return bytes((row.fetchone() or (b"",))[0])

    def _entries(self, condition: str, *values: object) -> Iterator[tuple[Entry, int, int]]:
        """Yields the matching verdict rows. In a store, damaged ones are skipped, since the digests have them too."""
        query = f"SELECT entry, first_segment + 0, last_segment + 0 FROM verdicts WHERE {condition}"
        with self.skipping_damage(), explained(self.path):
            for blob, first, last in self.database.execute(query, values):
                with self.skipping_damage(), explained(self.path):
                    yield storefile.decode(self.inflate(blob), Entry), first or 0, last or 0

    def entry(self, verdict_id: str) -> tuple[Entry, int] | None:
        """Returns a verdict as it was last given, and the last segment that it was open in."""
        found = [(entry, last) for entry, _, last in self._entries("id = ?", verdict_id)]
        return found[0] if found else None

    def verdicts(self) -> list[tuple[Verdict, int, int]]:
        """Returns each verdict as it was last given, with the first and last segment that it was open in."""
        return [(entry.verdict, first, last) for entry, first, last in self._entries("1")]

    def between(self, first: int, last: int) -> list[Segment]:
        """Returns the segments with ids from `first` to `last`, both included."""
        start, end = (bisect_left(self.segments, number, key=lambda one: one.id) for number in (first, last + 1))
        return self.segments[start:end]

    def bounds(self, within: Range) -> tuple[float, float]:
        try:
            return within.at(self.now)
        except ValueError as error:
            raise StallwatchError(str(error)) from None

    def overlapping(self, since: float, until: float) -> list[Segment]:
        return [one for one in self.segments if one.last_time >= since and one.first_time <= until]

    def parts(self, within: Range = ALL, *, fine: bool = False, stacks: bool | Container[int] = True) -> Iterator[Part]:
        """Yields the parts of a range in the order in which they were written.

        `stacks` tells whether their stacks are needed, or of which segments. A digest is read far faster without.
        Damage ends the reading of a recording. In a store, it only costs that segment.
        """
        (since, until), whole, damage = self.bounds(within), 0, None
        segments = self.overlapping(since, until)
        if len(segments) > MAX_RANGE_SEGMENTS:
            raise StallwatchError(
                f"{self.path}: that time has {len(segments):,} segments of up to a minute, and the limit is"
                f" {MAX_RANGE_SEGMENTS:,}; choose less with --since and --until"
            )
        for done, segment in enumerate(segments):
            if self._on_progress:
                self._on_progress(done, len(segments))
            try:
                with_stacks = stacks if isinstance(stacks, bool) else segment.id in stacks
                part = self.part(segment, since, until, fine=fine, stacks=with_stacks)
            except Damaged as error:
                if not self.is_store:
                    raise
                part, damage = Part(segment, _UNKNOWN_RUN, None), error
            if part:
                whole += part.digest is not None
                yield part
        if not whole:
            raise damage or StallwatchError(self._why_empty(since, until))

    def part(
        self, segment: Segment, since: float = -1e18, until: float = 1e18, *, fine: bool = False, stacks: bool = True
    ) -> Part | None:
        """Reads what a range covers of one segment. If its ticks or its digest are damaged, the other is used."""
        run, cut = self.run(segment), segment.first_time < since or segment.last_time > until
        if segment.detail_bytes and (fine or cut or not segment.digest_bytes):
            try:
                return self._of_ticks(segment, since, until, fine)
            except Damaged:
                if not (self.is_store and segment.digest_bytes):
                    raise
                segment = segment._replace(detail_bytes=0)
        try:
            with explained(self.path):
                text = self.inflate(self.digest_blob(segment))
                return Part(segment, run, storefile.decode(text if stacks else without_stacks(text), PackedDigest))
        except Damaged:
            if not segment.detail_bytes:
                raise
            return self._of_ticks(segment, since, until, fine)

    def _of_ticks(self, segment: Segment, since: float, until: float, fine: bool) -> Part | None:
        run, keyframes, ticks = self.run(segment), KeyframeBuilder(), list[Tick]()
        for tick in self.ticks(segment):
            keyframes.add(tick)
            if ticks and tick.frame.time > until:
                break
            if ticks or since <= tick.frame.time <= until:
                ticks.append(tick if ticks else keyframes.keyframe(tick))
        if not ticks:
            return None
        first, last = ticks[0].frame, ticks[-1].frame
        ends = segment._replace(
            first_time=first.time, first_clock=first.clock, last_time=last.time, last_clock=last.clock
        )
        digest = digest_of(ticks, run.config, run.host, run.configuration, fine=fine)
        return Part(ends, run, packed_digest(digest), ticks)

    def _why_empty(self, since: float, until: float) -> str:
        first, last = min(one.first_time for one in self.segments), max(one.last_time for one in self.segments)
        if abs(since) == float("inf") or abs(until) == float("inf"):
            asked = f"until {time_text(until)}" if abs(since) == float("inf") else f"since {time_text(since)}"
        else:
            asked = f"from {span_text(since, until)}"
        inside = ", with a gap there" if first < since and until < last else ""
        return f"no data {asked}: {self.path} runs from {span_text(first, last)}{inside}"
