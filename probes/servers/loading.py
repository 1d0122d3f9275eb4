"""Works out, from looks at a young job, when it became ready to serve and how it read its model."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from stallwatch.samples.requests import JobStart, ReadSource

# A job that reads or grows by less is not loading a model.
LOADING_BYTES_PER_S = 256 << 10
# After it listens, a break of this length ends its loading.
BREAK_S = 5.0
# With less of its bytes from storage, and less of its reading time in waits, it has read from the page cache.
STORAGE_SHARE = 0.2
# A job that listens when it is found counts as starting only if its growth since then could have filled its age.
STARTUP_S, SLOWER_AT_MOST = 10.0, 3.0
MOST_OVER_USUAL = 1.5
# A job is found once it uses a GPU. If it then reads less than this share of its bytes, its speed is unknown.
WATCHED_SHARE = 0.05

Place = tuple[ReadSource, str]
"""A kind of storage, with the mount if it is one."""


@dataclass
class Look:
    """Holds a job's totals at one moment, and what was seen of it since the look before."""

    age_s: float = 0.0
    storage_bytes: int = 0
    """Fetched from a disk or from NFS, by read or by page faults."""
    file_bytes: int = 0
    """Given by read calls, or mapped and touched, wherever they came from."""
    resident_bytes: int = 0
    ports: frozenset[int] = frozenset()
    served: bool = False
    """It has answered a request, other than by a refusal."""
    waits_s: dict[Place, float] = field(default_factory=dict)
    is_traced: bool = False
    """Its waits for storage are known."""
    disk_bytes: Counter[str] = field(default_factory=Counter)
    throttled_s: float = 0.0


def _loads(before: Look, look: Look) -> bool:
    read_bytes = max(look.storage_bytes - before.storage_bytes, look.file_bytes - before.file_bytes)
    return read_bytes >= LOADING_BYTES_PER_S * (look.age_s - before.age_s)


def _was_starting(first: Look, second: Look) -> bool:
    """Tells whether a job that listened when it was found was still loading for the first time."""
    if first.served or second.served or not _loads(first, second):
        return False
    growth_per_s = (second.resident_bytes - first.resident_bytes) / (second.age_s - first.age_s)
    grown_s = first.resident_bytes / growth_per_s if growth_per_s >= LOADING_BYTES_PER_S else 0.0
    return first.age_s < STARTUP_S + SLOWER_AT_MOST * grown_s


def _last_loading(looks: Sequence[Look], listens_at: int) -> int:
    """Returns the index of the look by which it had loaded its model. llama.cpp does so after it begins to listen."""
    last = listens_at
    for index in range(listens_at + 1, len(looks)):
        before, look = looks[index - 1 : index + 1]
        # After a pause, what it reads as it answers is for that request.
        if before.served or before.age_s - looks[last].age_s >= BREAK_S or (look.served and index > last + 1):
            break
        if _loads(before, look):
            last = index
    return last


class _Read(NamedTuple):
    """Holds what a job read between two looks."""

    size_bytes: int
    span_s: float


def _reads(looks: Sequence[Look], place: Place | None) -> list[_Read]:
    """Returns what it read before the first look and in each interval, by the count that suits the place.

    FUSE and Lustre share their count with the libraries that it loads, so theirs is capped at what the job's waits for
    them can explain.
    """
    totals = [look.storage_bytes if place and place[0] in ("disk", "NFS") else look.file_bytes for look in looks]
    ages_s = [look.age_s for look in looks]
    reads = [
        _Read(b - a, end - start) for (a, start), (b, end) in pairwise([(0, 0.0), *zip(totals, ages_s, strict=True)])
    ]
    if not place or place[0] not in ("FUSE", "Lustre"):
        return reads
    waits_s = [look.waits_s.get(place, 0.0) for look in looks]
    per_waited_s = median(read.size_bytes / wait_s for read, wait_s in zip(reads, waits_s, strict=True) if wait_s)
    if waits_s[1] >= reads[1].span_s / 2:  # it was reading when it was found
        waits_s[0] = reads[0].span_s
    most = (round(MOST_OVER_USUAL * per_waited_s * wait_s) for wait_s in waits_s)
    return [read._replace(size_bytes=min(read.size_bytes, cap)) for read, cap in zip(reads, most, strict=True)]


def _speed(reads: Sequence[_Read]) -> float | None:
    """Returns the speed at which the middle one of its bytes was read, which pauses and part intervals do not lower."""
    left = sum(read.size_bytes for read in reads) / 2
    for rate, size_bytes in sorted((read.size_bytes / read.span_s, read.size_bytes) for read in reads):
        if (left := left - size_bytes) <= 0:
            return rate if rate >= LOADING_BYTES_PER_S else None
    return None


def _place(looks: Sequence[Look], waits_s: dict[Place, float]) -> Place | None:
    """Returns where most of its bytes came from."""
    last = looks[-1]
    loading_s = sum(look.age_s - before.age_s for before, look in pairwise(looks) if _loads(before, look))
    awaited = max(waits_s, key=waits_s.__getitem__, default=None)
    if awaited and waits_s[awaited] >= STORAGE_SHARE * loading_s > 0:
        return awaited
    if last.storage_bytes >= STORAGE_SHARE * last.file_bytes > 0:
        return awaited or (("disk", "") if any(look.disk_bytes for look in looks) else None)
    # FUSE counts no bytes as fetched, so only a watched job that hardly waited is known to have read from the cache.
    was_watched = last.is_traced and last.file_bytes >= 2 * looks[0].file_bytes
    return ("page cache", "") if was_watched else None


def start_of(job: str, looks: Sequence[Look], ports: Collection[int]) -> JobStart | None:
    """Returns the start of a job that serves on one of `ports`, or None if it was over before the first look."""
    listens_at = next((index for index, look in enumerate(looks) if look.served or look.ports & {*ports}), None)
    if listens_at is None or len(looks) < 2 or (listens_at == 0 and not _was_starting(*looks[:2])):
        return None
    looks = looks[: (ready_at := _last_loading(looks, listens_at)) + 1]
    waits_s: dict[Place, float] = {}
    for awaited, wait_s in (one for look in looks[1:] for one in look.waits_s.items()):
        waits_s[awaited] = waits_s.get(awaited, 0.0) + wait_s
    place = _place(looks, waits_s)
    (source, mount), reads, (before, last) = place or (None, ""), _reads(looks, place), looks[-2:]
    read_bytes, speed, span_s = sum(read.size_bytes for read in reads), _speed(reads[1:]), reads[-1].span_s
    if read_bytes - reads[0].size_bytes < WATCHED_SHARE * read_bytes:
        speed = None
    reads_s = [min(read.span_s, read.size_bytes / speed) if speed else 0.0 for read in reads]
    # If it began to listen in the last interval, that was at some time after its reading.
    seconds = before.age_s + ((reads_s[-1] + span_s) / 2 if ready_at == listens_at else reads_s[-1] or span_s / 2)
    read_s = sum(reads_s) if speed and read_bytes >= 2 * reads[0].size_bytes else None
    disks = sum((look.disk_bytes for look in looks), Counter[str]())
    main_disks = sorted(name for name, size in disks.items() if size >= max(disks.values()) / 2)
    return JobStart(
        id=job,
        seconds=round(seconds, 1),
        unwatched_s=round(looks[0].age_s, 1),
        read_bytes=read_bytes or None,
        source=source,
        disks=tuple(main_disks) if source == "disk" else (),
        mount=mount or None,
        bytes_per_s=speed and round(speed),
        read_s=read_s and round(read_s, 1),
        waited_s=round(sum(waits_s.values()), 1) if last.is_traced else None,
        throttled=source == "disk" and sum(look.throttled_s for look in looks) >= sum(waits_s.values()) / 2 > 0,
    )


def is_over(looks: Sequence[Look]) -> bool:
    """Tells whether a job that has been asked something has answered, or has stopped loading."""
    earlier = (look for look in reversed(looks) if looks[-1].age_s - look.age_s >= BREAK_S)
    return looks[-1].served or ((before := next(earlier, None)) is not None and not _loads(before, looks[-1]))
