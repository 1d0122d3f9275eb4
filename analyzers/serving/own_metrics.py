"""Reads from a server's own metrics whether its KV cache is full, and whether its engine has stopped."""

from collections.abc import Sequence
from typing import NamedTuple

from stallwatch.analyzers.window import Window
from stallwatch.samples.requests import ServerMetrics, ServerReading
from stallwatch.text import count, percent

# A cache is full from this share on. A preemption frees a part of it, so one that preempts may read lower.
FULL_SHARE, PREEMPTING_SHARE = 0.9, 0.7


class FullCache(NamedTuple):
    """Describes a KV cache that holds requests up."""

    share: float
    preemptions: int
    waiting: int
    source: str

    @property
    def text(self) -> str:
        """As `is 99% full: 12 requests were preempted, and 30 wait`."""
        preempted = f"{count(self.preemptions, 'request')} {'was' if self.preemptions == 1 else 'were'} preempted"
        wait = "waits" if self.waiting == 1 else "wait"
        if self.preemptions and self.waiting:
            return f"is {percent(self.share)} full: {preempted}, and {self.waiting} {wait}"
        effect = preempted if self.preemptions else f"{count(self.waiting, 'request')} {wait}"
        return f"is {percent(self.share)} full: {effect}"


def full_cache(readings: Sequence[ServerReading]) -> FullCache | None:
    """Returns the cache if it was full in most of these readings, and requests were preempted or had to wait."""
    known = [(one.kv_cache_share, one) for one in readings if one.kv_cache_share is not None]
    preemptions = round(sum(one.preemptions or 0 for one in readings))
    least = PREEMPTING_SHARE if preemptions else FULL_SHARE
    full = [(share, one) for share, one in known if share >= least and (preemptions or one.waiting)]
    if 2 * len(full) <= len(known):
        return None
    share, latest = full[-1]
    return FullCache(min(1.0, share), preemptions, round(latest.waiting or 0), latest.source)


def unmatched_readings(window: Window, known_jobs: Sequence[str]) -> list[list[ServerReading]]:
    """Returns the readings in the window, oldest first, of each server that is none of these jobs."""
    by_source: dict[str, list[ServerReading]] = {}
    for reading in (one for sample in window.series(ServerMetrics) for one in sample.servers):
        by_source.setdefault(reading.source, []).append(reading)
    return [readings for readings in by_source.values() if readings[-1].job not in known_jobs]


def covering(readings: Sequence[ServerReading], seconds: float) -> Sequence[ServerReading]:
    """Returns the latest readings that cover this time, or none if they are too few."""
    for index in reversed(range(len(readings))):
        seconds -= readings[index].span_s or 0.0
        if seconds <= 0:
            return readings[index:]
    return ()
