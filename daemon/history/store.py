"""Cuts ticks into segments, and writes them from a thread of its own, since the disk may be the thing that is stuck."""

import logging
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from stallwatch.analyzers.engine.tracker import Entry
from stallwatch.analyzers.history.playback import KeyframeBuilder
from stallwatch.config import StoreConfig
from stallwatch.daemon.history import salvage
from stallwatch.daemon.history.controls import Controls, Pause, SilenceRow, read_controls, write_controls
from stallwatch.daemon.history.reader import History
from stallwatch.daemon.history.storefile import Damaged, Run, TickPacker, connect_to_read, explained
from stallwatch.daemon.history.writer import PendingSegment, Piece, Writer, may_continue, read_earlier_state
from stallwatch.errors import StallwatchError, reason
from stallwatch.samples import Frame
from stallwatch.schema.history import Tick
from stallwatch.schema.verdicts import Silence, Verdict, iso_time, unix_time

log = logging.getLogger("stallwatch")

FLUSH_S = 3.5
SEGMENT_S = 60.0
MAX_SEGMENT_BYTES = 8 << 20
CLOCK_STEP_S = 2.0
# The most that may wait for a full or stuck disk. Beyond that, the oldest segment is dropped.
MAX_BACKLOG_BYTES, MAX_BACKLOG = 8 << 20, 120
# Each salvage copies the history. Damage that keeps returning must not fill the disk with copies.
MAX_WHOLE_SALVAGES = 2
_TRANSIENT = ("is locked", "is full", "no space", "quota exceeded", "disk I/O error", "too large", "read-only file")

T = TypeVar("T")


class Store:
    """Takes ticks, silences and pauses from the daemon's loop, and writes them without blocking it."""

    def __init__(self, path: Path, run: Run, budget: StoreConfig | None) -> None:
        """With no `budget` nothing is ever pruned, as in a recording."""
        self.path, self.budget, self._run = path.absolute(), budget, run
        self.error: str | None = None
        self.earlier: list[Entry] = []
        self.silences: dict[Silence, float] = {}
        """The silences of earlier runs that nobody removed, with when each was added. Some may have run out."""
        self.damaged_files: tuple[str, ...] = ()
        self.own_runs: set[int] = set()
        """The ids under which this run has written."""
        self._controls = read_controls(self.path)
        """The controls as they are in their file."""
        self.pause = self._controls.pause
        self._damage: Damaged | None = None
        """Damage that was found and is still to be repaired."""
        self._salvages = 0
        self._existed = os.path.exists(self.path)
        """If not, the controls file's silences are ignored: whoever deleted the store meant to drop them too."""
        self._writer: Writer | None = None
        self._queued: list[PendingSegment] = []
        self._unsaved: dict[str, SilenceRow] = {}
        self._requests: deque[tuple[Callable[[sqlite3.Connection], Any], Future[Any]]] = deque()
        self._saved: dict[str, SilenceRow] = {}
        self._lock, self._work = threading.Lock(), threading.Event()
        self._open()
        self._keyframes, self._ticks = KeyframeBuilder(), list[Tick]()
        self._open_segment: tuple[PendingSegment, TickPacker] | None = None
        self._last: Frame | None = None
        self._flushed_at = 0.0
        self._flushed: dict[str, Verdict] = {}
        self._closing = False
        self._thread = threading.Thread(target=self._write_until_closed, name="store", daemon=True)
        self._thread.start()
        if self._damage:
            self._work.set()

    def add(self, tick: Tick, entries: Sequence[Entry], *, urgent: bool) -> None:
        """Adds a tick to the open segment. `urgent` writes it at once, for when a verdict has changed."""
        frame = tick.frame
        if self._is_segment_over(frame):
            self.flush((), ends=True)
        self._keyframes.add(tick)
        if not self._open_segment:
            tick, self._open_segment = self._keyframes.keyframe(tick), (PendingSegment.at(frame), TickPacker())
            self._flushed = {name: verdict for name, verdict in self._flushed.items() if verdict.state == "closed"}
            self._queue(self._open_segment[0])
        self._ticks.append(tick)
        self._open_segment[0].ticks.append(tick)
        self._last = frame
        if urgent or not 0 <= frame.clock - self._flushed_at < FLUSH_S:
            self.flush(entries)

    def flush_before(self, next_clock: float, entries: Sequence[Entry]) -> None:
        """Flushes now if the next tick is so far off that a crash before it would lose too much."""
        if self._ticks and next_clock - self._flushed_at > FLUSH_S + self._run.config.interval_s:
            self.flush(entries)

    def flush(self, entries: Sequence[Entry], *, ends: bool = False) -> None:
        """Hands the buffered ticks and the changed verdicts to the writing thread. `ends` also closes the segment."""
        if self._open_segment and self._last and (self._ticks or ends):
            (pending, packer), ticks, self._ticks = self._open_segment, self._ticks, []
            changed = [replace(entry) for entry in entries if self._flushed.get(entry.verdict.id) is not entry.verdict]
            self._flushed = {entry.verdict.id: entry.verdict for entry in entries} or self._flushed
            data = packer.piece(ticks, last=ends)
            pending.pieces.append(Piece(data, self._last.time, self._last.clock, changed, ends))
            self._flushed_at, self._open_segment = self._last.clock, None if ends else self._open_segment
        self._work.set()

    def save_silence(self, silence: Silence, added: float, ends: float) -> None:
        with self._lock:
            self._unsaved[silence.id] = SilenceRow(silence, added, ends)
        self._work.set()

    def save_pause(self, pause: Pause) -> None:
        self.pause = pause
        self._work.set()

    def ask(self, request: Callable[[sqlite3.Connection], T]) -> "Future[T]":
        """Runs a request on the writing thread, once all that has been flushed is written.

        The future fails only with a `StallwatchError`.
        """
        future: Future[T] = Future()
        self._requests.append((request, future))
        self._work.set()
        return future

    def read(self, request: Callable[[History], T]) -> "Future[T]":
        """Runs a long reading on a thread of its own, so that the writing goes on beside it."""
        future: Future[T] = Future()
        repaired = self.ask(lambda _: None)

        def run() -> None:
            repaired.exception()
            try:
                with explained(self.path), closing(connect_to_read(self.path)) as database:
                    future.set_result(request(History(self.path, database)))
            except Exception as error:
                if not isinstance(error, StallwatchError):  # as for a history with no samples yet
                    log.exception("reading the history failed")
                future.set_exception(error)

        threading.Thread(target=run, name="history", daemon=True).start()
        return future

    def close(self, entries: Sequence[Entry]) -> None:
        self.flush(entries, ends=True)
        self._closing = True
        self._work.set()
        self._thread.join(10)

    def _is_segment_over(self, frame: Frame) -> bool:
        if not (self._open_segment and self._last):
            return False
        (pending, packer), passed_s = self._open_segment, frame.clock - self._last.clock
        stepped = abs(frame.time - self._last.time - passed_s) > CLOCK_STEP_S
        held_up = passed_s > self._run.config.interval_s + FLUSH_S
        full = frame.clock - pending.first_clock >= SEGMENT_S - 0.1 or packer.unpacked_bytes > MAX_SEGMENT_BYTES
        return stepped or held_up or full

    def _queue(self, pending: PendingSegment) -> None:
        """Queues a segment for writing, and drops the oldest while the backlog is too large."""
        with self._lock:
            self._queued.append(pending)
            for waiting in self._queued[-3:-2]:
                waiting.ticks = []
            sizes = [sum(len(piece.data) for piece in one.pieces) for one in self._queued]
            while len(sizes) > MAX_BACKLOG or sum(sizes[:-2]) > MAX_BACKLOG_BYTES:
                del sizes[0]
                dropped = self._queued.pop(0)
                entries = {entry.verdict.id: entry for piece in dropped.pieces for entry in piece.entries}
                next_pieces = self._queued[0].pieces  # how its verdicts ended is worth more than its samples
                next_pieces[0] = replace(next_pieces[0], entries=[*entries.values(), *next_pieces[0].entries][-1000:])

    def _connect(self) -> Writer:
        self._writer = self._writer or Writer(self.path, self._run, self.budget, self.own_runs)
        return self._writer

    def _replace_damaged(self, damage: Damaged) -> None:
        """Puts a new store, with what can be read of the damaged one, in its place."""
        self._damage = damage
        with self._lock:
            rewritten = {pending.row.id for pending in self._queued if pending.row}
        new = salvage.salvage(self.path, self._run, rewritten if self._salvages < MAX_WHOLE_SALVAGES else None)
        salvage.set_aside(self.path, damage)  # first, or closing would write its log into it
        self._disconnect()
        with explained(self.path):
            new.rename(self.path)
            self.damaged_files = salvage.damaged_files(self.path)
        self._damage, self._salvages = None, self._salvages + 1

    def _disconnect(self) -> None:
        """Closes the writer, and marks all that is queued or saved to be written again."""
        if self._writer:
            self._writer.close(cleanly=False)
        self._writer = None
        with self._lock:
            self._unsaved = self._saved | self._unsaved
            for pending in self._queued:
                pending.row, pending.written = None, 0

    def _open(self) -> None:
        """Opens the store, and loads what earlier runs left in it.

        A daemon starts on a full or read-only disk too, or while the file is being read, and writes once it can.
        """
        with suppress(OSError):
            self.damaged_files = salvage.damaged_files(self.path)
        try:
            with explained(self.path):
                self._restore(*read_earlier_state(self._connect().database, self._run))
                self._connect().begin()
        except Damaged as damage:
            self._damage = damage  # copying a large store takes a while, so the writing thread does it
            self._restore_from_damaged()
        except StallwatchError as error:
            if not (self.budget and any(words in str(error) for words in _TRANSIENT)):
                raise
            self._fail(error)
            if not self._writer:  # silences and ids hold all the same
                self._restore_from_damaged()

    def _restore_from_damaged(self) -> None:
        with closing(salvage.DamagedStore(self.path)) as source:
            by_age = sorted(source.verdicts(), key=lambda row: (row[2], row[0].last_seen_time))
            entries = [entry for entry, _, _ in by_age if may_continue(entry, self._run)]
            self._restore(entries, source.silences().values())

    def _restore(self, entries: list[Entry], stored: Iterable[SilenceRow]) -> None:
        """Takes over what earlier runs left. The file of controls may have silences that the store has lost."""
        in_store = {row.silence.id: row for row in stored}
        rows = dict(in_store)
        for row in self._controls.silences if self._existed else ():
            rows[row.silence.id] = min(row, rows.get(row.silence.id, row), key=lambda one: one.ends)
        self._unsaved = {name: row for name, row in rows.items() if in_store.get(name) != row}
        kept = sorted(
            (row for row in rows.values() if row.ends >= unix_time(row.silence.until)), key=lambda one: one.added
        )
        self._saved = {row.silence.id: row for row in kept}
        self.earlier, self.silences = entries, {row.silence: row.added for row in kept}

    def _fail(self, error: Exception) -> None:
        if self.error is None:
            log.warning("cannot write the history: %s; verdicts go on", error)
        self.error = str(error).removeprefix(f"{self.path}: ")

    def _write_until_closed(self) -> None:
        last = False
        while not last:
            self._work.wait()
            self._work.clear()
            last, asked = self._closing, len(self._requests)
            try:
                try:
                    self._write_controls()
                finally:  # the store may have room in it on a disk that has none
                    self._repair_and_write()
                self.error = None
            except Exception as error:  # a thread that died would leave `status` saying that all is well
                self._fail(error)
            for _ in range(asked):
                self._answer(*self._requests.popleft())
        if self._writer:
            self._writer.close(cleanly=True)

    def _repair_and_write(self) -> None:
        if self._damage:
            self._replace_damaged(self._damage)
        try:
            self._write()
        except Damaged as damage:
            self._replace_damaged(damage)
            self._write()

    def _write_controls(self) -> None:
        now = iso_time(time.time())
        with self._lock:
            rows = (self._saved | self._unsaved).values()
        controls = Controls(tuple(row for row in rows if row.silence.until > now), self.pause)
        if controls != self._controls:
            with explained(self.path):
                write_controls(self.path, controls)
            self._controls = controls

    def _write(self) -> None:
        with explained(self.path):
            if self.damaged_files:
                self.damaged_files = salvage.damaged_files(self.path)
            if self.budget and self._writer and self._writer.is_removed():
                log.warning("%s was removed, and a new store begins", self.path)
                self._disconnect()
                self._controls = read_controls(self.path)
            with self._lock:
                queued, unsaved = list(self._queued), dict(self._unsaved)
            writer, unfinished = self._connect(), None
            for name, row in unsaved.items():
                writer.save_silence(row)
                with self._lock:
                    if self._unsaved[name] is row:
                        self._saved[name] = self._unsaved.pop(name)
            for pending in queued:
                writer.write(pending)
                if not (pending.written and pending.pieces[pending.written - 1].ends):
                    unfinished = pending.row
                    break
                with self._lock:
                    self._queued = [one for one in self._queued if one is not pending]
            writer.maintain(unfinished)

    def _answer(self, request: Callable[[sqlite3.Connection], T], future: "Future[T]") -> None:
        try:
            with explained(self.path):
                future.set_result(request(self._connect().database))
        except Damaged as damage:
            self._damage = damage
            self._work.set()
            future.set_exception(damage)
        except Exception as error:
            future.set_exception(error if isinstance(error, StallwatchError) else StallwatchError(reason(error)))
