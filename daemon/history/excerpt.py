"""Sums a range of a history up: the verdicts as they were given, the jobs' time, and the profiles."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from stallwatch.analyzers.history.summary import add_profile, answer_of, matching_jobs, spans_of
from stallwatch.daemon.history.backdating import with_losses_backdated
from stallwatch.daemon.history.reader import ALL, History, Part, open_history
from stallwatch.daemon.history.store import CLOCK_STEP_S, FLUSH_S
from stallwatch.errors import StallwatchError
from stallwatch.schema.history import Digest
from stallwatch.schema.signals import JobSignal, Signals
from stallwatch.schema.verdicts import Answer, Break, Period, Verdict, iso_time, unix_time
from stallwatch.text import printable, some_of
from stallwatch.util.profiles import MICROSECONDS, NO_WAITS, Folded
from stallwatch.util.times import Range

# Up to this length, a range is summed up from its samples where they are kept.
FINE_UP_TO_S = 600.0


@dataclass(frozen=True)
class Excerpt:
    """Holds the summary of a range of a history: its answer, its digests and its profiles."""

    answer: Answer
    stretches: Sequence[Sequence[Digest]] = ()
    """The digests, split at the breaks. They keep only their jobs' signals, with no step times of their own."""
    on_cpu: Folded | None = None
    off_cpu: Folded | None = None
    unit: str = MICROSECONDS
    """The unit of the profiles."""

    @property
    def watched_s(self) -> float:
        return sum(digest.watched_s for digest in self.digests)

    @property
    def digests(self) -> list[Digest]:
        return [digest for stretch in self.stretches for digest in stretch]


def _break_between(before: Part, after: Part) -> Break | None:
    old, new = before.segment, after.segment
    passed_s, shown_s = new.first_clock - old.last_clock, new.first_time - old.last_time
    kind: Literal["gap", "reboot", "clock step"]
    if old.boot != new.boot or passed_s < 0:
        kind = "reboot"
    elif abs(shown_s - passed_s) > CLOCK_STEP_S:
        kind = "clock step"
    elif passed_s > after.run.config.interval_s + FLUSH_S:
        kind = "gap"
    else:
        return None
    return Break(kind, iso_time(old.last_time), iso_time(new.first_time))


def _slim(part: Part) -> Part:
    """Returns a part without its profiles and its node's signals, to save memory over a long range."""
    if not (digest := part.digest):
        return part
    answer = replace(digest.answer, signals=Signals(jobs=digest.answer.signals.jobs))
    return Part(part.segment, part.run, replace(digest, answer=answer, on_cpu=(), off_cpu=None, members={}, names={}))


def _histograms(job: JobSignal) -> Iterator[tuple[object, dict[int, int]]]:
    """Yields each of a job's histograms, with a key that tells it from the job's others."""
    for pid, steps in ((None, job.steps), *((rank.pid, rank.steps) for rank in job.ranks)):
        if steps:
            yield pid, steps.times
    if job.requests:
        yield from (("whole", job.requests.times), ("first byte", job.requests.first_byte_times))


class _Times:
    """Gathers each histogram of steps or requests into its latest digest. Kept in all, a week's fill the memory."""

    def __init__(self) -> None:
        self._sums: defaultdict[tuple[str, object], Counter[int]] = defaultdict(Counter)
        self._latest: dict[tuple[str, object], dict[int, int]] = {}

    def take_from(self, digest: Digest) -> None:
        for job in digest.answer.signals.jobs or ():
            for key, times in _histograms(job):
                self._sums[job.id, key].update(times)
                self._latest[job.id, key] = times
                times.clear()

    def put_back(self) -> None:
        for key, times in self._latest.items():
            times.update(sorted(self._sums[key].items()))


def _verdicts(history: History, digests: Sequence[Digest], since: float, lag_s: float) -> Iterator[Verdict]:
    """Yields each verdict as it ended, or as it now is. One that was only still closing at `since` is left out."""
    given, spans = {v.id: v for one in digests for v in one.answer.verdicts}, spans_of(digests)
    for name, verdict in given.items():
        verdict = found[0].verdict if (found := history.entry(name)) else verdict
        span, ended = spans.get(name), unix_time(verdict.until) + 1 if verdict.until else math.inf
        if span and (span.lost_s or not ended <= since <= span.last_time <= ended + lag_s):
            yield verdict


def _period(parts: Sequence[Part]) -> tuple[Period, list[list[Digest]]]:
    """Returns the period that the parts cover, and their digests split at its breaks."""
    breaks, stretches = [], [[parts[0].digest] if parts[0].digest else []]
    for before, part in pairwise([parts[0], *parts]):
        found = None if part is before else _break_between(before, part)
        if not part.digest:
            found = Break("damage", iso_time(part.segment.first_time), iso_time(part.segment.last_time))
        if found:
            breaks.append(found)
            stretches.append([])
        if part.digest and part is not before:
            stretches[-1].append(part.digest)
    whole = [(part.segment, part.digest.watched_s) for part in parts if part.digest]
    period = Period(
        since=iso_time(whole[0][0].first_time),
        until=iso_time(whole[-1][0].last_time),
        watched_s=round(sum(seconds for _, seconds in whole), 1),
        detailed_s=round(sum(seconds for segment, seconds in whole if segment.detail_bytes), 1),
        breaks=tuple(breaks),
    )
    return period, [stretch for stretch in stretches if stretch]


def _is_short(history: History, within: Range) -> bool:
    since, until = history.bounds(within)
    overlaps = (min(until, one.last_time) - max(since, one.first_time) for one in history.segments)
    return sum(max(0.0, seconds) for seconds in overlaps) <= FINE_UP_TO_S


def not_watched(wanted: str, watched: Collection[str]) -> StallwatchError:
    """Returns the error for a job that a range does not hold."""
    others = f"; the jobs of that time are {some_of(sorted(watched), 8)}" if watched else ""
    return StallwatchError(printable(f"{wanted} was no job that was watched then{others}"))


def read_excerpt(path: Path, within: Range = ALL, wanted: Collection[str] = (), *, profiles: bool = False) -> Excerpt:
    """Summarises a range of a history, for the `wanted` jobs or else for all."""
    on_cpu, off_cpu, traced, parts = Counter[str](), Counter[str](), False, list[Part]()
    jobs, watched, times = {one: set[str]() for one in wanted}, set[str](), _Times()
    with open_history(path) as history:
        for part in history.parts(within, fine=profiles and _is_short(history, within)):
            parts.append(_slim(part))
            if digest := part.digest:
                latest, config, traced = digest, part.run.config, traced or digest.off_cpu is not None
                times.take_from(digest)
                watched.update(digest.members)
                for one, found in jobs.items():
                    found.update(matching_jobs(digest.members, one))
                if profiles:
                    add_profile(on_cpu, digest, wanted, off_cpu=False)
                    add_profile(off_cpu, digest, wanted, off_cpu=True)
        if unknown := [one for one, found in jobs.items() if not found]:
            raise not_watched(unknown[0], watched)
        times.put_back()
        parts = with_losses_backdated(history, parts)
        *earlier, last = (part.digest for part in parts if part.digest)
        digests = [*earlier, replace(last, answer=replace(last.answer, signals=latest.answer.signals))]
        verdicts = list(_verdicts(history, digests, history.bounds(within)[0], config.tracker.close_after_s + 1))
    period, stretches = _period(parts)
    answer = answer_of(digests, verdicts, {job for found in jobs.values() for job in found}, config.price)
    return Excerpt(replace(answer, period=period), stretches, dict(on_cpu), dict(off_cpu) if traced else None)


def read_profile(
    path: Path, within: Range = ALL, wanted: Collection[str] = (), *, off_cpu: bool = False
) -> tuple[Folded, tuple[float, float]]:
    """Returns the profile of a range, and its first and last time.

    It has every stack where the samples are retained.
    """
    times: list[float] = []
    folded, why, watched, known = Counter[str](), list[str | None](), set[str](), set[str]()
    with open_history(path) as history:
        for digest in filter(None, (part.digest for part in history.parts(within, fine=True))):
            add_profile(folded, digest, wanted, off_cpu=off_cpu)
            times += (digest.first_time, digest.last_time)
            watched.update(digest.members)
            known.update(one for one in wanted if matching_jobs(digest.members, one))
            untraced = NO_WAITS if digest.off_cpu is None else None
            why.append(untraced if off_cpu else digest.answer.signals.missing.get("kernel"))
    if not folded and all(why):
        raise StallwatchError(f"{path}: holds no {'off-CPU' if off_cpu else 'kernel'} profile: {why[-1]}")
    if not folded and (unknown := set(wanted) - known):
        raise not_watched(min(unknown), watched)
    return dict(folded), (times[0], times[-1])
