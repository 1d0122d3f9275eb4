"""Copies a range of a history into a recording of its own."""

import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stallwatch.analyzers.engine.tracker import Entry
from stallwatch.daemon.history import storefile
from stallwatch.daemon.history.excerpt import Chronicle
from stallwatch.daemon.history.packed import EVERY_KIND, packed_tick
from stallwatch.daemon.history.reader import History, OnProgress, Part, open_history
from stallwatch.daemon.history.redaction.fields import Text
from stallwatch.daemon.history.redaction.redactor import Redactor
from stallwatch.daemon.history.storefile import TICK_LEVEL, Damaged, Segment, TickPacker, pack
from stallwatch.errors import StallwatchError
from stallwatch.schema.verdicts import Period, Verdict
from stallwatch.util.times import Range

# A verdict's text may hold names from this many segments before its own.
LEAD_SEGMENTS = 2


def redactor_for(history: History, within: Range) -> Redactor:
    """Returns a redactor that has learnt the names in a range.

    A verdict's final text may be from after the range, so the names of that time are learnt too.
    """
    redactor, verdicts, ids, studied = Redactor(), set[str](), list[int](), set[int]()
    runs = set[int]()

    def study(part: Part | None) -> None:
        if part and part.digest:
            if part.segment.run not in runs:
                runs.add(part.segment.run)
                redactor.study(part.run)
            redactor.study(part.digest)
            with suppress(Damaged):
                for tick in history.each_tick(part, packed_tick(*EVERY_KIND)):
                    redactor.study(tick)

    for part in history.parts(within):
        if part.digest:
            verdicts.update(verdict.id for verdict in part.digest.answer.verdicts)
            ids.append(part.segment.id)
            if not part.ticks:  # otherwise the range may cut it, and all of it is studied below
                study(part)
                studied.add(part.segment.id)
    ends = {found[1] for verdict in verdicts if (found := history.entry(verdict))}
    others = {number - before for number in (*ids, *ends) for before in range(LEAD_SEGMENTS + 1)} - studied
    for segment in (segment for segment in history.segments if segment.id in others):
        with suppress(Damaged):
            study(history.part(segment))
    return redactor


def _blobs(history: History, part: Part, redactor: Redactor | None) -> tuple[bytes, bytes]:
    """Returns a part's packed ticks, or nothing if they are gone, and its packed digest.

    Those of a whole segment are checked, and then copied as they are.
    """
    if redactor:
        details, ticks = b"", history.each_tick(part, packed_tick(*EVERY_KIND))
        if part.segment.detail_bytes:
            with history.skipping_damage():
                details = TickPacker().piece(map(redactor.of, ticks), last=True)
        return details, pack(redactor.of(part.digest), TICK_LEVEL)
    if part.ticks:
        return TickPacker().piece(part.ticks, last=True), pack(part.digest)
    details = storefile.details_of(history.database, part.segment.id) if history.ticks_of(part, packed_tick()) else b""
    return details, history.digest_blob(part.segment)


def redactable_entry(history: History, entry: Entry, last: int, as_in_range: Verdict) -> Entry:
    """Returns the entry with a text that can be redacted.

    If the segment of its final text is gone, the names in that text are unknown, so the text from the range is used.
    """
    if any(entry.last_seen_time <= one.last_time + 1 for one in history.between(last, last)):
        return entry
    verdict = entry.verdict
    return replace(entry, verdict=replace(as_in_range, state=verdict.state, until=verdict.until, drain=verdict.drain))


class _Recording:
    """Writes the parts of a range to a new recording, and then what refers to them."""

    def __init__(self, history: History, out: sqlite3.Connection, redactor: Redactor | None) -> None:
        self._history, self._out, self._redactor = history, out, redactor
        self._hide: Callable[[Any], Any] = redactor.of if redactor else lambda value: value
        self._kept: list[Segment] = []
        self._verdicts: dict[str, tuple[int, int, Verdict]] = {}
        """By id, its first and last segment, and the verdict as the last gave it."""
        self.chronicle = Chronicle(with_series=False)

    def add(self, part: Part) -> None:
        if not part.digest:
            return
        segment, redactor = part.segment, self._redactor
        if not self._kept or self._kept[-1].run != segment.run:
            self._out.execute("REPLACE INTO runs VALUES (?, ?)", (segment.run, pack(self._hide(part.run))))
        details, digest = _blobs(self._history, part, redactor)
        boot = redactor.alias(Text.BOOT, segment.boot) if redactor and segment.boot else segment.boot
        self._kept.append(segment._replace(boot=boot, detail_bytes=len(details)))
        storefile.put_whole(self._out, self._kept[-1], details, digest)
        self.chronicle.add(Part(self._kept[-1], part.run, part.digest))
        for verdict in part.digest.answer.verdicts:
            self._verdicts[verdict.id] = self._verdicts.get(verdict.id, (segment.id,))[0], segment.id, verdict

    def finish(self) -> None:
        self._copy_verdicts()
        self._copy_pins()
        held = (max(one.last_time for one in self._kept), min(one.first_time for one in self._kept))
        for row in storefile.read_silences(self._history.database, "WHERE added <= ? AND ends >= ?", *held):
            storefile.put_silence(self._out, row._replace(silence=self._hide(row.silence)))
        self._out.commit()

    def _copy_verdicts(self) -> None:
        for name, (first, last, verdict) in self._verdicts.items():
            if found := self._history.entry(name):
                entry = replace(found[0], key=name)  # the key holds names, and only a daemon has a use for it
                if self._redactor:
                    entry = self._redactor.of(redactable_entry(self._history, entry, found[1], verdict))
                storefile.put_verdict(self._out, entry, first, last)

    def _copy_pins(self) -> None:
        """Copies the pins of the range. A reason is free text, so a redacted recording has none."""
        kept, rows = {segment.id for segment in self._kept}, []
        with suppress(sqlite3.DatabaseError):  # damaged pins must not keep the samples from being exported
            rows = self._history.database.execute("SELECT id, segment, reason FROM pins").fetchall()
        pins = ((name, segment, "" if self._redactor else reason) for name, segment, reason in rows if segment in kept)
        self._out.executemany("INSERT INTO pins VALUES (?, ?, ?)", pins)


def export(
    path: Path, within: Range, target: Path, *, redact: bool = False, on_progress: OnProgress | None = None
) -> tuple[Period, int]:
    """Writes a range of the history at `path` to the recording `target`, which must not exist.

    Returns the period that it covers, and the number of its verdicts.
    """
    with open_history(path, on_progress) as history:
        redactor = redactor_for(history, within) if redact else None
        try:
            with closing(sqlite3.connect(target)) as out:
                out.executescript(f"PRAGMA journal_mode = OFF; {storefile.SCHEMA}")
                recording = _Recording(history, out, redactor)
                for part in history.parts(within, stacks=redact):
                    recording.add(part)
                recording.finish()
        except sqlite3.OperationalError as error:
            raise StallwatchError(f"cannot write the recording: {error}") from None
        return recording.chronicle.period, len(recording.chronicle.answer(history).verdicts)
