"""A recording's contents as lines of JSON. Damage to the file itself seldom gets past its checksums."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import zstandard

from stallwatch.samples.devices import Gpus
from support.cluster import gpus
from support.history import CROWDED, THROTTLED, Recorder
from support.samples import cpu_load, profile

_BLOBS = {"runs": "run", "digests": "digest", "verdicts": "entry", "details": "ticks"}


def recorded():
    with tempfile.TemporaryDirectory() as folder:
        card = Gpus(gpus=gpus(1).gpus[:1])
        with Recorder(path := Path(folder, "node.rec")) as recorder:
            recorder.play(3, THROTTLED).play(1, CROWDED, card, cpu_load(1.0, 0.5), profile((9, "main;step")))
        return path.read_bytes()


def _inflated(blob):
    return zstandard.ZstdDecompressor().decompressobj().decompress(blob)


def changed(blob, old, new):
    return zstandard.compress(_inflated(blob).replace(old, new))


def contents(path):
    with closing(sqlite3.connect(path)) as database:
        columns = (database.execute(f"SELECT {column} FROM {table}") for table, column in _BLOBS.items())
        return b"\n".join(_inflated(b"".join(blob for (blob,) in rows)) for rows in columns)


def refill(path, data):
    """Of a recording with one row in each of those tables."""
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        for (table, column), text in zip(_BLOBS.items(), data.split(b"\n", len(_BLOBS) - 1), strict=False):
            database.execute(f"UPDATE {table} SET {column} = ?", (zstandard.compress(text, 1),))
