"""Builds a week's store, as the default retention leaves it, from two recorded minutes: one healthy, one stalled.

It edits the stored JSON as text, so the week has the format of whichever version recorded the minutes.
"""

import random
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
import zstandard
from msgspec import Raw

from stallwatch.config import StoreConfig
from stallwatch.daemon.history import storefile
from stallwatch.daemon.history.reader import History, open_history
from stallwatch.schema.verdicts import iso_time, unix_time

MINUTES = 7 * 24 * 60
INCIDENT_EVERY, INCIDENT_MINUTES, LEAD_MINUTES = 720, 10, 2
SHORTEST_JOB, LONGEST_JOB = 5, 900
# Of a digest's stacks, this share is drawn anew in each minute, since a real profile has a long tail of rare ones.
RARE_SHARE = 0.3
_TIMES = re.compile(
    rb'"(?:(?P<iso>\d{4}-\d\d-\d\dT[\d:]{8}Z)"'
    rb'|(?P<key>(?:first_|last_|last_seen_)?time|clock|end)":(?P<one>\d+\.\d+)|times":\[(?P<list>[\d.,]+)\])'
)


def later(text: bytes, by_s: float) -> bytes:
    """Returns stored JSON with every time in it moved on, on both clocks."""

    def moved(found: re.Match[bytes]) -> bytes:
        if found["iso"]:
            return b'"%s"' % iso_time(unix_time(found["iso"].decode()) + by_s).encode()
        if found["key"]:
            return b'"%s":%.3f' % (found["key"], float(found["one"]) + by_s)
        return b'"times":[%s]' % b",".join(b"%.1f" % (float(one) + by_s) for one in found["list"].split(b","))

    return _TIMES.sub(moved, text)


@dataclass
class Minute:
    """Holds one segment as JSON text."""

    segment: storefile.Segment
    digest: bytes
    ticks: bytes


class Job:
    """Is the recorded job under another name, with other PIDs."""

    def __init__(self, number: int, stem: str, pids: set[int]) -> None:
        self._number, self._stem = number, stem.encode()
        self._pids = re.compile(rb"(?<![\d.])(?:%s)(?![\d.])" % b"|".join(b"%d" % pid for pid in pids))
        self._renamed: dict[bytes, bytes] = {}
        self._stacks: dict[bytes, tuple[dict[str, Raw], list[dict[str, Raw]]]] = {}

    def rename(self, text: bytes) -> bytes:
        if text not in self._renamed:
            moved = self._pids.sub(lambda found: b"%d" % (int(found[0]) + 1000 * self._number), text)
            self._renamed[text] = moved.replace(self._stem, b"project%d_train" % self._number)
        return self._renamed[text]

    def digest(self, text: bytes, by_s: float, dice: random.Random) -> bytes:
        """Returns a digest of this job at a later time, with rare stacks of its own."""
        if text not in self._stacks:
            fields = msgspec.json.decode(self.rename(text), type=dict[str, Raw])
            self._stacks[text] = fields, msgspec.json.decode(fields["on_cpu"], type=list[dict[str, Raw]])
        fields, stacks = self._stacks[text]
        usual = int(len(stacks) * (1 - RARE_SHARE))
        callers = (other.get("python", Raw(b"[]")) for other in dice.choices(stacks, k=len(stacks) - usual))
        rare = [one | {"python": python} for one, python in zip(stacks[usual:], callers, strict=True)]
        timed = {
            name: Raw(later(b'"%s":%s' % (name.encode(), bytes(fields[name])), by_s).partition(b":")[2])
            for name in ("first_time", "last_time", "answer", "spells", "times")
            if name in fields
        }
        return msgspec.json.encode({**fields, **timed, "on_cpu": stacks[:usual] + rare})


def _minute(history: History, segment: storefile.Segment) -> Minute:
    blobs = history.digest_blob(segment), storefile.details_of(history.database, segment.id)
    return Minute(segment, *map(storefile.inflate, blobs))


def _jobs(dice: random.Random, stem: str, pids: set[int]) -> Iterator[Job]:
    """Yields the job of each minute. Most jobs are short, and the long ones take most of the time."""
    for number in range(MINUTES):
        yield from [Job(number, stem, pids)] * int(SHORTEST_JOB * (LONGEST_JOB / SHORTEST_JOB) ** dice.random())


def _with_new_ids(ids: list[str], incident: int) -> Callable[[bytes], bytes]:
    pattern = re.compile("|".join(ids).encode())
    return lambda text: pattern.sub(lambda found: found[0][:8] + b"%04x" % incident, text)


def build(recorded: Path, target: Path, minutes: int = MINUTES) -> None:
    """Writes the store `target`. It ends when the recording began."""
    with open_history(recorded) as history, closing(sqlite3.connect(target)) as out:
        calm, stalled = (_minute(history, segment) for segment in history.segments[:2])
        digests = [part.digest for part in history.parts() if part.digest]
        watched = max(digests[0].answer.signals.jobs or (), key=lambda job: len(job.ranks))
        pids = {pid for digest in digests for pid in digest.members.get(watched.id, ())}
        cases = {verdict.id: verdict.case for verdict in digests[1].answer.verdicts}
        rows = history.database.execute("SELECT id, entry FROM verdicts")
        entries = {name: storefile.inflate(blob) for name, blob in rows if name in cases}
        out.executescript(f"PRAGMA journal_mode = OFF; {storefile.SCHEMA}")
        out.executemany("INSERT INTO runs VALUES (?, ?)", history.database.execute("SELECT * FROM runs"))
        dice, compress = random.Random(1), zstandard.ZstdCompressor(level=3, write_checksum=True).compress
        for index, job in zip(range(minutes), _jobs(dice, Path(watched.name).stem, pids), strict=False):
            incident, into = divmod(index + INCIDENT_EVERY // 2, INCIDENT_EVERY)
            is_stalled = LEAD_MINUTES <= into < LEAD_MINUTES + INCIDENT_MINUTES
            is_held, minute = into < LEAD_MINUTES + INCIDENT_MINUTES, stalled if is_stalled else calm
            by_s = calm.segment.first_time + 60 * (index - minutes) - minute.segment.first_time
            new_ids, old = _with_new_ids(list(cases), incident) if is_stalled else bytes, minute.segment
            times = (moment + by_s for moment in (old.first_time, old.last_time, old.first_clock, old.last_clock))
            segment = storefile.Segment(index + 1, old.run, old.boot, *times, 60.0 * (index + 1))  # type: ignore[call-arg,arg-type]
            has_ticks = is_held or index >= minutes - 60 * StoreConfig().calm_detail_hours
            ticks = compress(new_ids(later(job.rename(minute.ticks), by_s))) if has_ticks else b""
            storefile.put_whole(out, segment, ticks, compress(new_ids(job.digest(minute.digest, by_s, dice))))
            for name, case in cases.items() if is_held else ():
                new_name = _with_new_ids([name], incident)(name.encode()).decode()
                out.execute("INSERT INTO claims VALUES (?, ?, ?, ?)", (segment.id, new_name, case, into < 5))
                if into == LEAD_MINUTES:
                    entry = compress(new_ids(later(job.rename(entries[name]), by_s)))
                    held = segment.id, segment.id + INCIDENT_MINUTES - 1, False, segment.last_time
                    out.execute("INSERT INTO verdicts VALUES (?, ?, ?, ?, ?, ?)", (new_name, *held, entry))
        out.commit()
