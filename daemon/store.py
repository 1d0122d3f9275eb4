"""Writes samples, verdicts and silences, from a thread of its own: the disk may be the thing that is stuck."""

import logging
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from stallwatch.analyzers.tracker import Entry
from stallwatch.config import StoreConfig
from stallwatch.daemon.storefile import Damaged, Run, explained, open_to_write, pack_frames
from stallwatch.samples import Frame
from stallwatch.verdicts import Silence

log = logging.getLogger("stallwatch")

STORE_NAME = "stallwatch.db"
FLUSH_S = 4.0
PRUNE_EVERY_S = 60.0
# What waits for a full or stuck disk: some minutes. After that the oldest samples are dropped.
MAX_BACKLOG = 100

Statement = tuple[str, tuple[object, ...]]


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Store:
    def __init__(self, path: Path, run: Run, budget: StoreConfig | None) -> None:
        """With no `budget` nothing is ever pruned, as in a recording."""
        self.path = path
        self.error: str | None = None
        self._budget = budget
        try:
            self._open(run)
        except Damaged as damage:
            aside = f"{path}.damaged-{time.time_ns()}"
            with explained(path):
                for suffix in ("", "-wal", "-shm"):
                    with suppress(FileNotFoundError):
                        Path(f"{path}{suffix}").rename(aside + suffix)
            log.warning("%s; it is now %s, and a new store begins", damage, aside)
            self._open(run)
        self._frames: list[Frame] = []
        self._batches: deque[Statement] = deque(maxlen=MAX_BACKLOG)
        self._rows: dict[str, Statement] = {}
        self._lock = threading.Lock()
        self._work = threading.Event()
        self._closing = False
        self._writer = threading.Thread(target=self._write_until_closed, name="store", daemon=True)
        self._writer.start()

    def add(self, frame: Frame, entries: Sequence[Entry], *, urgent: bool) -> None:
        """`urgent` writes at once, for when a verdict has changed."""
        self._frames.append(frame)
        if urgent or frame.clock - self._frames[0].clock >= FLUSH_S - 1:
            self.flush(entries)

    def flush(self, entries: Sequence[Entry]) -> None:
        frames, self._frames = self._frames, []
        with self._lock:
            if frames:
                row = (self._run_id, frames[0].time, frames[-1].time, pack_frames(frames))
                self._batches.append(("INSERT INTO batches VALUES (NULL, ?, ?, ?, ?)", row))
            for entry in entries:
                fields = (
                    entry.verdict.id,
                    self._run_id,
                    entry.verdict.state == "open",
                    entry.last_seen_time,
                    _json(entry),
                )
                self._rows[entry.verdict.id] = ("REPLACE INTO verdicts VALUES (?, ?, ?, ?, ?)", fields)
        self._work.set()

    def save_silence(self, silence: Silence, added: float, ends: float) -> None:
        with self._lock:
            self._rows[silence.id] = (
                "REPLACE INTO silences VALUES (?, ?, ?, ?)",
                (silence.id, added, ends, _json(silence)),
            )
        self._work.set()

    def close(self, entries: Sequence[Entry]) -> None:
        self.flush(entries)
        self._closing = True
        self._work.set()
        self._writer.join(10)

    def _open(self, run: Run) -> None:
        with explained(self.path):
            database = self._database = open_to_write(self.path)
            try:
                now = time.time()
                query = "SELECT entry FROM verdicts WHERE open OR last_seen > ? ORDER BY last_seen"
                rows = database.execute(query, (now - run.config.tracker.reopen_within_s,))
                self.earlier = [msgspec.json.decode(entry, type=Entry) for (entry,) in rows]
                rows = database.execute("SELECT silence, added FROM silences WHERE ends > ? ORDER BY added", (now,))
                self.silences = {msgspec.json.decode(text, type=Silence): float(added) for text, added in rows}
                with database:
                    self._run_id = database.execute("INSERT INTO runs VALUES (NULL, ?, ?)", (now, _json(run))).lastrowid
            except BaseException:
                database.close()
                raise

    def _write_until_closed(self) -> None:
        prune_at, last = 0.0, False
        while not last:
            self._work.wait()
            self._work.clear()
            last = self._closing
            try:
                if self._budget and time.monotonic() >= prune_at:
                    prune_at = time.monotonic() + PRUNE_EVERY_S
                    self._prune(self._budget)
                self._write()
                self.error = None
            except sqlite3.Error as error:
                if self.error is None:
                    log.warning("cannot write %s: %s; verdicts go on", self.path, error)
                self.error = str(error)
        with suppress(sqlite3.Error):
            self._database.execute("PRAGMA journal_mode = DELETE")  # leaves one file, which can be copied
        self._database.close()

    def _write(self) -> None:
        with self._lock:
            batches, rows = list(self._batches), dict(self._rows)
        with self._database:
            for statement in (*batches, *rows.values()):
                self._database.execute(*statement)
        with self._lock:
            self._batches = deque((b for b in self._batches if not any(b is done for done in batches)), MAX_BACKLOG)
            self._rows = {key: row for key, row in self._rows.items() if row is not rows.get(key)}

    def _prune(self, budget: StoreConfig) -> None:
        database, oldest = self._database, time.time() - budget.keep_days * 86400

        def used_bytes() -> int:
            pages, free, size = (
                database.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("page_count", "freelist_count", "page_size")
            )
            return int((pages - free) * size)

        first = "SELECT id FROM batches ORDER BY id LIMIT ?"
        with database:
            # A few at a time, so that a clock that jumps ahead for a moment does not empty the store.
            database.execute(f"DELETE FROM batches WHERE id IN ({first}) AND last_time < ?", (500, oldest))
            database.execute("DELETE FROM verdicts WHERE NOT open AND last_seen < ?", (oldest,))
            database.execute("DELETE FROM silences WHERE ends < ?", (oldest,))
            while used_bytes() > budget.max_mib * 2**20:
                if not database.execute(f"DELETE FROM batches WHERE id IN ({first})", (20,)).rowcount:
                    break
