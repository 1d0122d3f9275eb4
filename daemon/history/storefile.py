"""Defines the format of the store and of recordings: one SQLite file.

A row of each table holds the following. Blobs are JSON in zstd.

- `runs`: one start of the daemon, with its host, version and settings, and the config with every threshold written out.
- `segments`: up to a minute with no clock step in it: its times on both clocks, its boot and a checksum. The ids give
  the order.
- `details`: a segment's ticks, as one stream that is written in pieces and joined at its end. The first tick also
  carries the older samples that still hold, so that each segment can be read or dropped by itself.
- `digests`: a segment's summary. It holds an `Answer`, so a new field of the public types needs a default.
- `claims`: a retention hold, which is a verdict for which a segment's details are kept.
- `verdicts`: a verdict as it was last given, with its running totals.
- `silences`, `pins`: a silence and when it applied; a pinned segment.
"""

import io
import os
import re
import shutil
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import zstandard

from stallwatch.analyzers.engine.tracker import Entry
from stallwatch.config import Config
from stallwatch.daemon.history.controls import SilenceRow
from stallwatch.errors import StallwatchError, reason
from stallwatch.schema.history import Digest, Tick
from stallwatch.schema.verdicts import Silence, Verdict, unix_time
from stallwatch.text import size

FORMAT = 1
APPLICATION_ID = 0x5357_4348
STORE_NAME = "stallwatch.db"
# One blob may unpack to `FREE_BYTES` and `MAX_RATIO` times its size, up to `MAX_UNPACKED_BYTES`. Real ones grow
# 10 to 50 times, and a segment ends after 8 MiB.
MAX_UNPACKED_BYTES, FREE_BYTES, MAX_RATIO = 256 << 20, 32 << 20, 500
# Of zstd. Levels 5 and 6 would save an eighth of the bytes, for three to four times the CPU time.
TICK_LEVEL, DIGEST_LEVEL = 1, 3
LAST_TIME = 1e11
# A larger store takes too long to read through at every start.
CHECKED_UP_TO_BYTES = 32 << 20

SCHEMA = f"""
PRAGMA page_size = 1024;
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
CREATE TABLE runs (id INTEGER PRIMARY KEY, run BLOB NOT NULL);
CREATE TABLE segments (
    id INTEGER PRIMARY KEY, run INT NOT NULL, boot TEXT, first_time REAL NOT NULL, last_time REAL NOT NULL,
    first_clock REAL NOT NULL, last_clock REAL NOT NULL, age_s REAL NOT NULL,
    detail_bytes INT NOT NULL, digest_bytes INT NOT NULL, checksum INT NOT NULL
);
CREATE TABLE claims (segment INT, verdict TEXT, cause TEXT, opening INT, PRIMARY KEY (segment, verdict)) WITHOUT ROWID;
CREATE TABLE details (id INTEGER PRIMARY KEY, segment INT NOT NULL, ticks BLOB NOT NULL);
CREATE INDEX details_by_segment ON details (segment);
CREATE TABLE digests (segment INTEGER PRIMARY KEY, digest BLOB NOT NULL);
CREATE TABLE verdicts (
    id TEXT PRIMARY KEY, first_segment INT NOT NULL, last_segment INT NOT NULL, open INT NOT NULL,
    last_seen REAL NOT NULL, entry BLOB NOT NULL
);
CREATE TABLE silences (id TEXT PRIMARY KEY, added REAL NOT NULL, ends REAL NOT NULL, silence TEXT NOT NULL);
CREATE TABLE pins (id TEXT NOT NULL, segment INT NOT NULL, reason TEXT NOT NULL);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""

T = TypeVar("T")
_ENCODER = msgspec.json.Encoder()
_unix_time = lru_cache(256)(unix_time)  # a verdict's times recur in each tick and digest


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """Describes one run of a daemon, or one recorded command."""

    host: str
    version: str
    config: Config
    """With every threshold written out, so that a replay does not depend on later defaults."""
    configuration: dict[str, str] = {}


class Segment(NamedTuple):
    """Holds a row of `segments`: up to a minute of ticks, with no step of the clock inside it."""

    id: int
    run: int
    boot: str | None
    first_time: float
    last_time: float
    first_clock: float
    last_clock: float
    age_s: float
    """The time that the store had watched by its end."""
    detail_bytes: int = 0
    digest_bytes: int = 0
    """0 while it is being written."""

    @property
    def checksum(self) -> int:
        return zlib.crc32(repr((self.id, self.run, self.boot, *map(float, self[3:8]))).encode())


class Damaged(StallwatchError):
    """The file is ours, or should be, but cannot be read."""


class TooNew(StallwatchError):
    """The file has a later format."""


class TooLarge(zstandard.ZstdError):
    """A blob unpacks to more than any that stallwatch writes."""


def pack(value: object, level: int = DIGEST_LEVEL) -> bytes:
    """Encodes a value as compressed JSON."""
    return zstandard.ZstdCompressor(level=level, write_checksum=True).compress(_ENCODER.encode(value))


def inflate(blob: object) -> bytes:
    """Decompresses a blob. Raises `TooLarge` as soon as it outgrows what a history can hold."""
    if not isinstance(blob, bytes):
        raise zstandard.ZstdError("a part of it is no longer a blob")
    most_bytes, decompressor = min(MAX_UNPACKED_BYTES, FREE_BYTES + MAX_RATIO * len(blob)), zstandard.ZstdDecompressor()
    if 0 < (size_bytes := zstandard.frame_content_size(blob) if blob else 0) <= most_bytes:
        return decompressor.decompress(blob)
    # A little at a time, since a few bytes can unpack to a whole block. The library's own reader stops short of the end
    # of a stream that is still being written.
    parts, stream = [], decompressor.decompressobj()
    for start in range(0, len(blob), 1024):
        if size_bytes <= most_bytes:
            parts.append(stream.decompress(blob[start : start + 1024]))
            size_bytes += len(parts[-1])
    if size_bytes > most_bytes:
        raise TooLarge(f"a part of {size(len(blob))} unpacks to over {size(most_bytes)}")
    return b"".join(parts)


def _decode(decode: Callable[[bytes], T], text: bytes) -> T:
    try:
        return decode(text)
    except msgspec.ValidationError:
        # Version 0.1.0 wrote the count of a port's first drop as `true`, which is no value of an `Evidence`.
        return decode(text.replace(b'"value":true,', b'"value":1,'))


def _check_times(times: Iterable[float], verdicts: Iterable[Verdict]) -> None:
    """Raises if a time is out of range. A checksum shows only that the times are as somebody wrote them."""
    with suppress(ValueError, OverflowError):
        written = [_unix_time(time) for one in verdicts for time in (one.since, one.until or one.since)]
        if all(0 <= time < LAST_TIME for time in (*times, *written)):
            return
    raise msgspec.ValidationError("a time in it is none of the calendar")


def unpack(blob: object, kind: type[T]) -> T:
    """Decompresses, decodes and checks a blob that `pack` made."""
    return decode(inflate(blob), kind)


def decode(text: bytes, kind: type[T]) -> T:
    """Decodes and checks a blob that is already decompressed."""
    value: T = _decode(partial(msgspec.json.decode, type=kind), text)
    if isinstance(value, Entry):
        _check_times((), [value.verdict])
    elif isinstance(value, Digest):
        span_times = (time for span in value.spells for time in (span.first_time, span.last_time))
        _check_times((value.first_time, value.last_time, *value.times[-1:], *span_times), value.answer.verdicts)
    return value


class TickPacker:
    """Packs ticks into one zstd stream of JSON lines.

    The stream can be read up to the end of any piece, and each piece compresses better for those before it.

    Rounded figures are far shorter as decimals than as the binary fractions of msgpack.
    """

    def __init__(self) -> None:
        settings = zstandard.ZstdCompressionParameters.from_level(
            TICK_LEVEL, window_log=19, hash_log=15, write_checksum=1
        )
        self._stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
        self.unpacked_bytes = 0

    def piece(self, ticks: Iterable[Tick], *, last: bool) -> bytes:
        lines = _ENCODER.encode_lines(ticks)
        self.unpacked_bytes += len(lines)
        ending = zstandard.COMPRESSOBJ_FLUSH_FINISH if last else zstandard.COMPRESSOBJ_FLUSH_BLOCK
        return self._stream.compress(lines) + self._stream.flush(ending)


def details_of(database: sqlite3.Connection, segment: int) -> bytes:
    rows = database.execute("SELECT CAST(ticks AS BLOB) FROM details WHERE segment = ? ORDER BY id", (segment,))
    return b"".join(piece or b"" for (piece,) in rows)


def unpack_ticks(blob: bytes) -> list[Tick]:
    return list(decode_ticks(inflate(blob)))


def decode_ticks(text: bytes, kind: type[Tick] = Tick) -> Iterator[Tick]:
    """Decodes and checks one tick at a time."""
    if not text or text.isspace():
        raise zstandard.ZstdError("a segment has no ticks")
    decode_line = msgspec.json.Decoder(kind).decode
    for line in filterfalse(bytes.isspace, io.BytesIO(text)):
        tick = _decode(decode_line, line)
        _check_times((tick.frame.time,), tick.verdicts)
        yield tick


def put_segment(database: sqlite3.Connection, segment: Segment) -> None:
    database.execute(f"REPLACE INTO segments VALUES ({'?, ' * len(segment)}?)", (*segment, segment.checksum))


def put_verdict(database: sqlite3.Connection, entry: Entry, first_segment: int, last_segment: int) -> None:
    state = entry.verdict.state == "open", entry.last_seen_time, pack(entry)
    row = entry.verdict.id, first_segment, last_segment, *state
    database.execute("REPLACE INTO verdicts VALUES (?, ?, ?, ?, ?, ?)", row)


def put_silence(database: sqlite3.Connection, row: SilenceRow) -> None:
    values = row.silence.id, row.added, row.ends, _ENCODER.encode(row.silence).decode()
    database.execute("REPLACE INTO silences VALUES (?, ?, ?, ?)", values)


def read_silences(database: sqlite3.Connection, clauses: str, *values: object) -> list[SilenceRow]:
    """Returns the silences that the SQL `clauses` choose, in their order."""
    rows = database.execute(f"SELECT silence, added, ends FROM silences {clauses}", values)
    written = msgspec.convert(rows.fetchall(), list[tuple[str, float, float]])
    return [SilenceRow(msgspec.json.decode(text, type=Silence), added, ends) for text, added, ends in written]


def put_whole(database: sqlite3.Connection, segment: Segment, details: bytes, digest: bytes) -> None:
    """Writes a finished segment with its digest. One blob replaces its pieces, which waste much of their pages."""
    database.execute("DELETE FROM details WHERE segment = ?", (segment.id,))
    if details:
        database.execute("INSERT INTO details VALUES (NULL, ?, ?)", (segment.id, details))
    database.execute("REPLACE INTO digests VALUES (?, ?)", (segment.id, digest))
    put_segment(database, segment._replace(detail_bytes=len(details), digest_bytes=len(digest)))


def checked(row: Sequence[object]) -> Segment | None:
    """Returns a row of `segments`, or None if it fails its checksum."""
    with suppress(msgspec.ValidationError):
        if (segment := msgspec.convert(row[:-1], Segment)).checksum == row[-1]:
            return segment
    return None


def segments_where(
    database: sqlite3.Connection, condition: str, *values: object, skip_damaged: bool = False
) -> list[Segment]:
    """Returns the matching segments in the order in which they were written, whatever the clock said."""
    found = list(map(checked, database.execute(f"SELECT * FROM segments WHERE {condition} ORDER BY id", values)))
    if None in found and not skip_damaged:
        raise sqlite3.DatabaseError("a segment's times fail their checksum")
    return [segment for segment in found if segment]


def last_segment(database: sqlite3.Connection) -> Segment | None:
    return next(iter(segments_where(database, "id = (SELECT max(id) FROM segments)")), None)


def run_of(database: sqlite3.Connection, run: int) -> Run:
    row = database.execute("SELECT run FROM runs WHERE id = ?", (run,)).fetchone()
    return unpack(row[0] if row else b"", Run)


def _is_disk_full(path: Path) -> bool:
    with suppress(OSError):
        return shutil.disk_usage(path.parent).free < 64 << 10
    return False


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns what goes wrong with a file into one line that names it."""
    try:
        yield
    except OSError as error:
        raise StallwatchError(f"{path}: {reason(error)}") from None
    except sqlite3.OperationalError as error:
        if any(words in str(error) for words in ("no such", "unsupported file format", "decode to UTF-8")):
            raise Damaged(f"{path}: damaged ({error})") from None
        is_full = "disk I/O error" in str(error) and _is_disk_full(path)  # as when its log cannot be made
        raise StallwatchError(f"{path}: {'the disk is full' if is_full else error}") from None
    except (sqlite3.DatabaseError, zstandard.ZstdError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Damaged(f"{path}: damaged or cut short ({error})") from None


def is_ours(path: Path) -> bool:
    """Tells by its header whether a file is a stallwatch store or recording."""
    with path.open("rb") as file:
        header = file.read(72)
    return header.startswith(b"SQLite format 3\0") and header[68:] == APPLICATION_ID.to_bytes(4, "big")


def pragma(database: sqlite3.Connection, name: str) -> int:
    return int(database.execute(f"PRAGMA {name}").fetchone()[0])


def check_format(database: sqlite3.Connection, path: Path) -> None:
    if (found := pragma(database, "user_version")) > FORMAT:
        raise TooNew(f"{path}: has format {found}, and this version reads up to {FORMAT}; upgrade stallwatch")


def connect_to_read(path: Path) -> sqlite3.Connection:
    """Connects with no checks. The daemon reads its own store so, since to close the file would drop its locks."""
    address = f"{path.resolve().as_uri()}?mode=ro"
    database = sqlite3.connect(address, uri=True)
    try:
        pragma(database, "user_version")
    except sqlite3.DatabaseError as error:
        database.close()
        # SQLite could not make its log in this folder. With no log beside it the file is whole, and needs none.
        if not re.search("unable to open|readonly", str(error)) or Path(f"{path.resolve()}-wal").exists():
            raise
        return sqlite3.connect(f"{address}&immutable=1", uri=True)
    return database


def open_to_read(path: Path) -> sqlite3.Connection:
    """Opens a store or recording read-only, after checking that it is one and is whole."""
    if path.is_dir():
        raise StallwatchError(f"{path}: a folder with no store in it; for a copied /proc and /sys, use check --root")
    if not path.is_file() and path.exists():
        raise StallwatchError(f"{path}: not a regular file")
    if not is_ours(path):
        size_bytes = path.stat().st_size
        is_stub = size_bytes < 100 and path.read_bytes().startswith(b"SQLite")
        why = "cut short" if is_stub else "not a stallwatch recording" if size_bytes else "the file is empty"
        raise StallwatchError(f"{path}: {why}")
    database = connect_to_read(path)
    try:
        check_format(database, path)
        database.execute("BEGIN")  # one view of a store that a daemon is still writing
        if database.execute("SELECT 1 FROM sqlite_master WHERE type LIKE 'view'").fetchone():  # one may never end
            raise Damaged(f"{path}: not a stallwatch recording")
        pages, page_bytes = (pragma(database, name) for name in ("page_count", "page_size"))
        if not Path(f"{path.resolve()}-wal").exists() and path.stat().st_size < pages * page_bytes:
            raise Damaged(f"{path}: cut short")
    except BaseException:
        database.close()
        raise
    return database


def open_to_write(path: Path) -> sqlite3.Connection:
    """Opens a store for writing, and creates it if it is missing. Raises `Damaged` if it fails its checks."""
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o640))
    if path.stat().st_size and not is_ours(path):
        raise Damaged(f"{path}: not a stallwatch store")
    database = sqlite3.connect(path, check_same_thread=False)
    try:
        check_format(database, path)
        database.execute("PRAGMA cache_size = -256")
        if not path.stat().st_size:
            database.executescript(SCHEMA)
        elif path.stat().st_size <= CHECKED_UP_TO_BYTES:
            (found,) = database.execute("PRAGMA quick_check(1)").fetchone()
            if found != "ok":
                raise Damaged(f"{path}: damaged ({found.splitlines()[-1]})")
    except BaseException:
        database.close()
        raise
    return database
