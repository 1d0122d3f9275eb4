"""The format of the store and of recordings: one SQLite file. `docs/architecture.md` describes the tables."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import zstandard

from stallwatch.config import Config
from stallwatch.errors import StallwatchError, reason
from stallwatch.samples import Frame

FORMAT = 1
APPLICATION_ID = 0x5357_4348
MAX_BATCH_BYTES = 256 << 20

SCHEMA = f"""
BEGIN;
CREATE TABLE runs (id INTEGER PRIMARY KEY, started REAL NOT NULL, run TEXT NOT NULL);
CREATE TABLE batches (
    id INTEGER PRIMARY KEY, run INTEGER NOT NULL,
    first_time REAL NOT NULL, last_time REAL NOT NULL, frames BLOB NOT NULL
);
CREATE TABLE verdicts (
    id TEXT PRIMARY KEY, run INTEGER NOT NULL, open INTEGER NOT NULL, last_seen REAL NOT NULL, entry TEXT NOT NULL
);
CREATE TABLE silences (id TEXT PRIMARY KEY, added REAL NOT NULL, ends REAL NOT NULL, silence TEXT NOT NULL);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """One life of a daemon, or one recorded command."""

    host: str
    version: str
    config: Config
    """With every threshold written out, so that a replay does not depend on later defaults."""
    configuration: dict[str, str] = {}


class Damaged(StallwatchError):
    """The file is ours, or should be, but cannot be read."""


def pack_frames(frames: Sequence[Frame]) -> bytes:
    return zstandard.ZstdCompressor(level=3, write_checksum=True).compress(msgspec.msgpack.encode(frames))


def unpack_frames(blob: bytes) -> list[Frame]:
    if not 0 <= zstandard.frame_content_size(blob) <= MAX_BATCH_BYTES:
        raise zstandard.ZstdError("a batch has no size, or too large a one")
    return msgspec.msgpack.decode(zstandard.ZstdDecompressor().decompress(blob), type=list[Frame])


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns what goes wrong with a file into one line that names it."""
    try:
        yield
    except OSError as error:
        raise StallwatchError(f"{path}: {reason(error)}") from None
    except sqlite3.OperationalError as error:
        if "no such" in str(error):
            raise Damaged(f"{path}: damaged ({error})") from None
        raise StallwatchError(f"{path}: {error}") from None
    except (sqlite3.DatabaseError, zstandard.ZstdError, msgspec.DecodeError) as error:
        raise Damaged(f"{path}: damaged or cut short ({error})") from None


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(72)
    return header.startswith(b"SQLite format 3\0") and header[68:] == APPLICATION_ID.to_bytes(4, "big")


def check_format(database: sqlite3.Connection, path: Path) -> None:
    if (found := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise StallwatchError(f"{path}: has format {found}, and this version reads up to {FORMAT}; upgrade stallwatch")


def open_to_read(path: Path) -> sqlite3.Connection:
    if path.is_dir():
        raise StallwatchError(f"{path}: a folder with no store in it; for a copied /proc and /sys, use check --root")
    if not path.is_file() and path.exists():
        raise StallwatchError(f"{path}: not a regular file")
    if not is_ours(path):
        raise StallwatchError(f"{path}: {'not a stallwatch recording' if path.stat().st_size else 'the file is empty'}")
    # With no log beside it the file is whole, and can be read where SQLite could not make its shared memory file.
    whole = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    database = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro{'&immutable=1' * whole}", uri=True)
    try:
        check_format(database, path)
    except BaseException:
        database.close()
        raise
    return database


def open_to_write(path: Path) -> sqlite3.Connection:
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o640))
    if path.stat().st_size and not is_ours(path):
        raise Damaged(f"{path}: not a stallwatch store")
    database = sqlite3.connect(path, check_same_thread=False)
    try:
        check_format(database, path)
        if not path.stat().st_size:
            database.executescript(SCHEMA)
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -512;")
    except BaseException:
        database.close()
        raise
    return database
