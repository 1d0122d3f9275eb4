"""Copies what can still be read of a damaged store into a new one. The damaged file is only read."""

import logging
import shutil
import sqlite3
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
import zstandard

from stallwatch.analyzers.engine.tracker import Entry
from stallwatch.daemon.history import storefile
from stallwatch.daemon.history.controls import SilenceRow
from stallwatch.daemon.history.storefile import Run, Segment, explained
from stallwatch.schema.verdicts import Silence, unix_time

log = logging.getLogger("stallwatch")

LAST_ROWID = 2**62
# A page holds fewer rows than this. After so many failures in a row, the steps over the damage grow.
SINGLE_STEPS = 200
SEGMENTS_AT_ONCE = 50
_FILE_SUFFIXES = ("", "-wal", "-shm", "-journal")
_BAD_VALUE = (zstandard.ZstdError, msgspec.DecodeError, ValueError, TypeError, RecursionError)
# SQLite's message on a damaged schema may quote bytes that are no text.
_BAD_PAGE = (sqlite3.Error, UnicodeError)

Row = tuple[Any, ...]


def damaged_files(store: Path) -> tuple[str, ...]:
    """Returns the damaged stores that were set aside and are still there, oldest first."""
    files = (file for file in store.parent.iterdir() if file.name.startswith(f"{store.name}.damaged-"))
    return tuple(sorted(str(file) for file in files if file.name[-1].isdigit()))


def set_aside(store: Path, damage: Exception) -> None:
    """Renames a damaged store and its side files, so that a new store can take its place."""
    aside = f"{store}.damaged-{time.time_ns()}"
    with explained(store):
        for suffix in _FILE_SUFFIXES:
            with suppress(FileNotFoundError):
                Path(f"{store}{suffix}").rename(aside + suffix)
    log.warning("%s; it is now %s, and a new store begins with what could be read of it", damage, aside)


class DamagedStore:
    """Reads around the damage. Each method leaves out what cannot be read, and none raises for that."""

    def __init__(self, path: Path) -> None:
        self._has_skipped = False
        self._database = sqlite3.connect(":memory:")
        with suppress(*_BAD_PAGE):
            try:
                self._database = storefile.connect_to_read(path)
            except _BAD_PAGE:
                self._database = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
            # The first lets SQLite go on in a file that is cut short, or whose schema is partly gone.
            self._database.executescript("PRAGMA writable_schema = ON; PRAGMA cell_size_check = ON")

    def close(self) -> None:
        self._database.close()

    def rows(self, table: str, columns: str = "*") -> list[Row]:
        """Returns a table's rows in their order. A plain query would end at the first bad page."""
        found = dict(self._walk(table, columns, 1))
        if self._has_skipped:  # the walk may have skipped good rows, which are then met on the way back
            found.update(self._walk(table, columns, -1))
        return [found[rowid] for rowid in sorted(found)]

    def _walk(self, table: str, columns: str, direction: int) -> Iterator[tuple[int, Row]]:
        """Yields rows with their rowids, one query for each, and steps over those that fail."""
        beyond, order = (">=", "ASC") if direction > 0 else ("<=", "DESC")
        query = f"SELECT rowid, {columns} FROM {table} WHERE rowid {beyond} ? ORDER BY rowid {order} LIMIT 1"
        position, failures, self._has_skipped = 0 if direction > 0 else LAST_ROWID, 0, False
        while 0 <= position <= LAST_ROWID:
            try:
                row = self._database.execute(query, (position,)).fetchone()
            except _BAD_PAGE as error:
                if "is locked" in str(error):  # each further try would wait for the lock again
                    return
                failures += 1
                self._has_skipped |= failures > SINGLE_STEPS
                position += direction * 2 ** max(0, failures - SINGLE_STEPS)
                continue
            if row is None:
                return
            yield row[0], row[1:]
            position, failures = position + direction * (1 + max(0, direction * (row[0] - position))), 0

    def blob(self, table: str, column: str, rowid: int) -> bytes:
        with suppress(*_BAD_PAGE):
            row = self._database.execute(f"SELECT {column} FROM {table} WHERE rowid = ?", (rowid,)).fetchone()
            if row and isinstance(row[0], bytes):
                return row[0]
        return b""

    def verdicts(self) -> Iterator[tuple[Entry, int, int]]:
        """Yields each verdict with the first and the last segment that it was open in."""
        for first, last, blob in self.rows("verdicts", "first_segment, last_segment, entry"):
            with suppress(*_BAD_VALUE):
                yield storefile.unpack(blob, Entry), int(first), int(last)

    def silences(self) -> dict[str, SilenceRow]:
        """Returns them by id. One whose own row is gone is taken from an open verdict that it holds for."""
        found = {}
        for entry, _, _ in self.verdicts():
            if entry.verdict.state == "open" and (silence := entry.verdict.silenced):
                found[silence.id] = SilenceRow(silence, entry.last_seen_time, unix_time(silence.until))
        for added, ends, text in self.rows("silences", "added, ends, silence"):
            with suppress(*_BAD_VALUE):
                silence = msgspec.json.decode(text, type=Silence)
                found[silence.id] = SilenceRow(silence, float(added), min(float(ends), unix_time(silence.until)))
        return found

    def holds(self) -> Iterator[Row]:
        with suppress(*_BAD_PAGE):
            yield from self._database.execute("SELECT segment, verdict, cause, opening FROM claims")


def salvage(store: Path, run: Run, left_out: Collection[int] | None) -> Path:
    """Writes a new store beside the damaged one, and returns its path.

    The segments `left_out` are those that the caller will write again; with None, no segment is copied.
    `run` stands in for a run whose record is gone.
    """
    target = store.with_name(f"{store.name}.new")
    with explained(store), closing(DamagedStore(store)) as source:
        for suffix in _FILE_SUFFIXES:
            Path(f"{target}{suffix}").unlink(missing_ok=True)
        with closing(storefile.open_to_write(target)) as out:
            with out:
                for row in source.silences().values():
                    storefile.put_silence(out, row)
                for entry, first, last in source.verdicts():
                    storefile.put_verdict(out, entry, first, last)
            if left_out is not None:
                try:
                    _copy_history(source, out, run, left_out, shutil.disk_usage(store.parent).free // 2)
                except sqlite3.Error as error:
                    log.warning("the older history stays only in the damaged store: %s", error)
    return target


def _copy_history(
    source: DamagedStore, out: sqlite3.Connection, run: Run, left_out: Collection[int], room_bytes: int
) -> None:
    """Copies the pinned segments and then the newest, as far as there is room."""
    pins: defaultdict[int, list[Row]] = defaultdict(list)
    for row in source.rows("pins", "id, segment, reason"):
        with suppress(msgspec.ValidationError):
            pins[row[1]].append(msgspec.convert(row, tuple[str, int, str]))
    holds: defaultdict[int, list[Row]] = defaultdict(list)
    for row in source.holds():
        holds[row[0]].append(row)
    pieces: defaultdict[int, list[int]] = defaultdict(list)
    for piece, number in source.rows("details", "id, segment"):
        pieces[number].append(piece)
    segments = [one for row in source.rows("segments") if (one := storefile.checked(row)) and one.id not in left_out]
    segments.sort(key=lambda one: (one.id not in pins, -one.id))
    _copy_runs(source, out, run, segments)
    for start in range(0, len(segments), SEGMENTS_AT_ONCE):
        with out:
            for segment in segments[start : start + SEGMENTS_AT_ONCE]:
                details = b"".join(source.blob("details", "ticks", piece) for piece in pieces[segment.id])
                # With no digest, the writer makes one of the details. With neither, readers report a damaged minute.
                digest = source.blob("digests", "digest", segment.id) or (b"" if details else b"?")
                if (room_bytes := room_bytes - len(details) - len(digest)) < 0:
                    log.warning("the older history stays only in the damaged store, since the disk is nearly full")
                    return
                storefile.put_whole(out, segment, details, digest)
                out.executemany("INSERT INTO pins VALUES (?, ?, ?)", pins[segment.id])
                out.executemany("INSERT OR IGNORE INTO claims VALUES (?, ?, ?, ?)", holds[segment.id])


def _copy_runs(source: DamagedStore, out: sqlite3.Connection, stand_in: Run, segments: Collection[Segment]) -> None:
    with out:
        for number in {segment.run for segment in segments}:
            run = stand_in
            with suppress(*_BAD_VALUE):
                run = storefile.unpack(source.blob("runs", "run", number), Run)
            out.execute("INSERT INTO runs VALUES (?, ?)", (number, storefile.pack(run)))
