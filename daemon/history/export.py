"""Copies a range of a history into a recording of its own."""

import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stallwatch.analyzers.engine.tracker import Entry
from stallwatch.daemon.history import storefile
from stallwatch.daemon.history.reader import History, Part, open_history
from stallwatch.daemon.history.redaction.fields import Text
from stallwatch.daemon.history.redaction.redactor import Redactor
from stallwatch.daemon.history.storefile import Damaged, Segment, TickPacker, pack
from stallwatch.errors import StallwatchError
from stallwatch.schema.history import Tick
from stallwatch.schema.verdicts import Verdict
from stallwatch.util.times import Range


def redactor_for(history: History, within: Range) -> Redactor:
    """Returns a redactor that has learnt the names in a range.

    A verdict's final text may be from after the range, so the names of that time are learnt too.
    """
    redactor, verdicts, ids = Redactor(), set[str](), list[int]()
    for part in history.parts(within):
        if part.digest:
            verdicts.update(verdict.id for verdict in part.digest.answer.verdicts)
            ids.append(part.segment.id)
    ends = {found[1] for verdict in verdicts if (found := history.entry(verdict))}
    wanted = {number - before for number in (*ids, *ends) for before in range(3)}
    for segment in (segment for segment in history.segments if segment.id in wanted):
        with suppress(Damaged):
            if (found_part := history.part(segment)) and found_part.digest:
                redactor.study(found_part.run)
                redactor.study(found_part.digest)
                for tick in history.ticks(segment) if segment.detail_bytes else ():
                    redactor.study(tick)
    return redactor


def ticks_of(history: History, part: Part) -> list[Tick]:
    """Returns a part's ticks, or none if they are gone, or damaged in a store."""
    if not part.segment.detail_bytes:
        return []
    try:
        return part.ticks or history.ticks(part.segment)
    except Damaged:
        if not history.is_store:
            raise
        return []


def _details(history: History, part: Part, redactor: Redactor | None) -> bytes:
    """Returns a part's packed ticks for the export, or nothing if they are gone."""
    if not (ticks := ticks_of(history, part)):
        return b""
    if not (redactor or part.ticks):
        return storefile.details_of(history.database, part.segment.id)
    return TickPacker().piece([redactor.of(tick) for tick in ticks] if redactor else ticks, last=True)


def redactable_entry(history: History, entry: Entry, last: int, as_in_range: Verdict) -> Entry:
    """Returns the entry with a text that can be redacted.

    If the segment of its final text is gone, the names in that text are unknown, so the text from the range is used.
    """
    if any(entry.last_seen_time <= one.last_time + 1 for one in history.between(last, last)):
        return entry
    verdict = entry.verdict
    return replace(entry, verdict=replace(as_in_range, state=verdict.state, until=verdict.until, drain=verdict.drain))


def _copy_verdicts(
    history: History, out: sqlite3.Connection, verdicts: dict[str, list[tuple[int, Verdict]]], redactor: Redactor | None
) -> None:
    for name, given in verdicts.items():
        if found := history.entry(name):
            entry = replace(found[0], key=name)  # the key holds names, and only a daemon has a use for it
            entry = redactor.of(redactable_entry(history, entry, found[1], given[-1][1])) if redactor else entry
            storefile.put_verdict(out, entry, given[0][0], given[-1][0])


def export(path: Path, within: Range, target: Path, *, redact: bool = False) -> None:
    """Writes a range of the history at `path` to the recording `target`, which must not exist."""
    with open_history(path) as history:
        redactor = redactor_for(history, within) if redact else None
        hide: Callable[[Any], Any] = redactor.of if redactor else lambda value: value
        kept, verdicts = list[Segment](), dict[str, list[tuple[int, Verdict]]]()
        try:
            with closing(sqlite3.connect(target)) as out:
                out.executescript(f"PRAGMA journal_mode = OFF; {storefile.SCHEMA}")
                for part in history.parts(within):
                    if not part.digest:
                        continue
                    segment = part.segment
                    if not kept or kept[-1].run != segment.run:
                        out.execute("REPLACE INTO runs VALUES (?, ?)", (segment.run, pack(hide(part.run))))
                    boot = redactor.alias(Text.BOOT, segment.boot) if redactor and segment.boot else segment.boot
                    kept.append(segment._replace(boot=boot))
                    storefile.put_whole(out, kept[-1], _details(history, part, redactor), pack(hide(part.digest)))
                    for verdict in part.digest.answer.verdicts:
                        verdicts.setdefault(verdict.id, []).append((segment.id, verdict))
                _copy_verdicts(history, out, verdicts, redactor)
                held = (max(one.last_time for one in kept), min(one.first_time for one in kept))
                for row in storefile.read_silences(history.database, "WHERE added <= ? AND ends >= ?", *held):
                    storefile.put_silence(out, row._replace(silence=hide(row.silence)))
                out.commit()
        except sqlite3.OperationalError as error:
            raise StallwatchError(f"cannot write the recording: {error}") from None
