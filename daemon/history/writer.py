"""Writes segments to the store, over its only writing connection. It blocks, so `store.py` calls it from a thread."""

import logging
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import zstandard

from stallwatch.analyzers.engine.tracker import Entry
from stallwatch.analyzers.history.digest import digest_of
from stallwatch.config import StoreConfig
from stallwatch.daemon.history import retention, storefile
from stallwatch.daemon.history.controls import SilenceRow
from stallwatch.daemon.history.storefile import Run, Segment
from stallwatch.samples import Frame
from stallwatch.schema.history import Tick

log = logging.getLogger("stallwatch")

MAX_RESTORED_SILENCES = 2000

_PUT_VERDICT = """
INSERT INTO verdicts VALUES (?1, ?2, ?2, ?3, ?4, ?5) ON CONFLICT (id) DO UPDATE
SET last_segment = CASE WHEN open OR ?3 THEN ?2 ELSE last_segment END, open = ?3, last_seen = ?4, entry = ?5
"""


class Piece(msgspec.Struct, frozen=True):
    """Holds the packed ticks of one flush."""

    data: bytes
    last_time: float
    last_clock: float
    entries: Sequence[Entry]
    """The entries that have changed since the last flush."""
    ends: bool


@dataclass(eq=False)
class PendingSegment:
    """Holds a segment on its way to the disk.

    The daemon's loop only appends pieces, and the writer alone sets the rest.
    """

    first_time: float
    first_clock: float
    boot: str | None
    first_tick_s: float | None
    pieces: list[Piece] = field(default_factory=list)
    written: int = 0
    row: Segment | None = None
    ticks: list[Tick] = field(default_factory=list)
    """Kept so that the digest need not unpack them, though they are several times larger. Emptied in a backlog."""

    @classmethod
    def at(cls, frame: Frame) -> "PendingSegment":
        return cls(frame.time, frame.clock, frame.boot_id, frame.tick_s)


def may_continue(entry: Entry, run: Run) -> bool:
    """Tells whether a verdict of an earlier run is still open, or closed so lately that its cause may reopen it."""
    return (
        entry.verdict.state == "open" or -1 <= time.time() - entry.last_seen_time <= run.config.tracker.reopen_within_s
    )


def read_earlier_state(database: sqlite3.Connection, run: Run) -> tuple[list[Entry], list[SilenceRow]]:
    """Returns the verdicts that may go on, and the silences that end last."""
    now = time.time()
    query = "SELECT entry FROM verdicts WHERE open OR last_seen BETWEEN ? AND ? ORDER BY last_segment, last_seen"
    rows = database.execute(query, (now - run.config.tracker.reopen_within_s, now + 1))
    entries = [storefile.unpack(entry, Entry) for (entry,) in rows]
    return entries, storefile.read_silences(database, "ORDER BY ends DESC LIMIT ?", MAX_RESTORED_SILENCES)


class Writer:
    """Writes segments, verdicts and silences to the database, and applies the retention policy."""

    def __init__(self, path: Path, run: Run, budget: StoreConfig | None, own_runs: set[int]) -> None:
        """The id that the run gets is added to `own_runs`."""
        self._own_runs = own_runs
        self.database = storefile.open_to_write(path)
        self._run, self._budget = run, budget
        self._path, self._inode = path, path.stat().st_ino
        self._run_id: int | None = None
        self._needs_maintenance = True
        self._sealed_id = 0
        """Every segment up to this one has its digest."""
        self._ended: dict[int, list[Tick]] = {}

    def is_removed(self) -> bool:
        """Tells whether the file was deleted or replaced, so that writes would go nowhere."""
        try:
            return self._path.stat().st_ino != self._inode
        except FileNotFoundError:
            return True

    def begin(self) -> int:
        """Writes the run's row, once, and returns its id. This is the first write, which a full disk may put off."""
        if self._run_id is None:
            self.database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                f"PRAGMA wal_autocheckpoint = {retention.LOG_PAGES};"
                f"PRAGMA journal_size_limit = {retention.LOG_PAGES * 1024};"
            )
            with self.database:
                added = self.database.execute("INSERT INTO runs VALUES (NULL, ?)", (storefile.pack(self._run),))
            self._run_id = added.lastrowid or 0
            self._own_runs.add(self._run_id)
        return self._run_id

    def write(self, pending: PendingSegment) -> None:
        """Writes the segment's pieces that are not on the disk yet."""
        pieces, database = pending.pieces[pending.written :], self.database
        if not pieces:
            return
        row, last = pending.row or self._new_row(pending), pieces[-1]
        row = row._replace(
            last_time=last.last_time,
            last_clock=last.last_clock,
            age_s=row.age_s + last.last_clock - row.last_clock,
            detail_bytes=row.detail_bytes + len(data := b"".join(piece.data for piece in pieces)),
        )
        with database:
            storefile.put_segment(database, row)
            database.execute("INSERT INTO details VALUES (NULL, ?, ?)", (row.id, data))
            for one in (entry for piece in pieces for entry in piece.entries):
                values = one.verdict.id, row.id, one.verdict.state == "open", one.last_seen_time, storefile.pack(one)
                database.execute(_PUT_VERDICT, values)
        pending.row, pending.written = row, pending.written + len(pieces)
        self._needs_maintenance |= last.ends
        if last.ends:
            self._ended = {row.id: pending.ticks[:]}

    def _new_row(self, pending: PendingSegment) -> Segment:
        run = self.begin()
        before = storefile.last_segment(self.database)
        last, age_s = (before.id, before.age_s) if before else (0, 0.0)
        self._sealed_id = min(self._sealed_id, last)  # a tiny budget may have evicted the latest, and ids are reused
        times = (pending.first_time, pending.first_time, pending.first_clock, pending.first_clock)
        return Segment(
            last + 1, run, pending.boot, *times, age_s + (pending.first_tick_s or self._run.config.interval_s)
        )

    def save_silence(self, row: SilenceRow) -> None:
        self.begin()
        with self.database:
            storefile.put_silence(self.database, row)

    def maintain(self, unfinished: Segment | None) -> None:
        """Gives a digest to each segment that has ended, or that a crash cut off, and keeps to the budget."""
        if self._needs_maintenance:
            for segment in storefile.segments_where(self.database, "id > ? AND NOT digest_bytes", self._sealed_id):
                if not unfinished or segment.id != unfinished.id:
                    self._seal(segment)
                    self._sealed_id = segment.id
        if self._budget and (self._needs_maintenance or retention.is_over_budget(self.database, self._budget)):
            retention.prune(self.database, self._budget)
        self._needs_maintenance = False

    def _seal(self, segment: Segment) -> None:
        """Finishes a segment: joins its pieces, and adds its digest and its retention holds."""
        database = self.database
        details = storefile.details_of(database, segment.id)
        try:
            run = storefile.run_of(database, segment.run)
            ticks = self._ended.pop(segment.id, None) or storefile.unpack_ticks(details)
            digest = storefile.pack(digest_of(ticks, run.config, run.host, run.configuration))
        except sqlite3.Error:
            raise
        except Exception as error:  # it stays as it is, and readers will say what is wrong with it
            is_damage = isinstance(error, zstandard.ZstdError | msgspec.DecodeError)
            log.warning("a minute of the history cannot be summed up", exc_info=not is_damage)
            digest, ticks = b"?", []
        with database:
            storefile.put_whole(database, segment, details, digest)
            retention.add_holds(database, segment, ticks)

    def close(self, *, cleanly: bool) -> None:
        with suppress(sqlite3.Error):
            if cleanly:  # leaves one file, which can be copied
                self.database.executescript("PRAGMA incremental_vacuum(20000); PRAGMA journal_mode = DELETE")
        self.database.close()
