"""Sums a range of a history up: the verdicts as they were given, the jobs' time, and the profiles."""

import math
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from stallwatch.analyzers.history.slim import SlimDigest
from stallwatch.analyzers.history.summary import PeriodSum, matching_jobs, pids_wanted, spans_of
from stallwatch.config import Config
from stallwatch.daemon.history.backdating import SlimPart, backdate, following
from stallwatch.daemon.history.reader import ALL, History, OnProgress, Part, not_watched, open_history
from stallwatch.daemon.history.stack_sums import StackSums
from stallwatch.daemon.history.store import CLOCK_STEP_S, FLUSH_S
from stallwatch.daemon.history.storefile import Segment
from stallwatch.schema.verdicts import Answer, Break, Period, Verdict, iso_time, unix_time
from stallwatch.util.profiles import MICROSECONDS, Folded
from stallwatch.util.times import Range

# Up to this length, a range is summed up from its samples where they are kept.
FINE_UP_TO_S = 600.0
# Of the folded lines of each profile. That is about 10,000 distinct stacks of a PyTorch job.
MAX_PROFILE_BYTES = 16 << 20
# The profiles of the whole node are summed from every segment for up to a day. Those of a longer range are estimated
# from at least half as many, which hold millions of samples.
MAX_PROFILE_SEGMENTS = 1440


@dataclass(frozen=True)
class Excerpt:
    """Holds the summary of a range of a history: its answer, its digests and its profiles."""

    answer: Answer
    stretches: Sequence[Sequence[SlimDigest]] = ()
    """The digests, split at the breaks."""
    on_cpu: Folded | None = None
    off_cpu: Folded | None = None
    unit: str = MICROSECONDS
    """The unit of the profiles."""
    profile_stride: int = 1
    """The profiles are scaled up from one digest in this many."""

    @property
    def watched_s(self) -> float:
        return sum(digest.watched_s for digest in self.digests)

    @property
    def digests(self) -> list[SlimDigest]:
        return [digest for stretch in self.stretches for digest in stretch]


def _break_between(old: Segment, after: Part) -> Break | None:
    new = after.segment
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


class Chronicle:
    """Sums the parts of a range up as they are read. Of each digest it keeps only what a timeline needs."""

    def __init__(self, *, with_series: bool) -> None:
        self._with_series, self._sums, self._config = with_series, PeriodSum(), Config()
        self._parts: list[SlimPart] = []
        self._stretches: list[list[SlimDigest]] = [[]]
        self._breaks: list[Break] = []
        self._given: dict[str, Verdict] = {}
        self._last: Segment | None = None

    def add(self, part: Part) -> None:
        segment, found = part.segment, self._last and _break_between(self._last, part)
        self._last = segment
        if not part.digest:
            found = Break("damage", iso_time(segment.first_time), iso_time(segment.last_time))
        if found:
            self._breaks.append(found)
            self._stretches.append([])
        if part.digest:
            self._config, digest = part.run.config, SlimDigest(part.digest, with_series=self._with_series)
            self._given.update((verdict.id, verdict) for verdict in part.digest.answer.verdicts)
            self._sums.add(part.digest)
            backdate(self._parts, segment, digest)
            self._parts.append((segment, digest))
            self._stretches[-1].append(digest)

    def add_late_losses(self, history: History) -> None:
        """Adds the losses of the range that were found only after it."""
        for part in following(history, self._last) if self._last else ():
            if part.digest:
                backdate(self._parts, part.segment, SlimDigest(part.digest, with_series=False))
                for verdict in part.digest.answer.verdicts:
                    self._given.setdefault(verdict.id, verdict)

    def _verdicts(self, history: History, since: float) -> Iterator[Verdict]:
        """Yields each verdict as it ended, or as it now is. One that was only still closing at `since` is left out."""
        spans, lag_s = spans_of(digest for _, digest in self._parts), self._config.tracker.close_after_s + 1
        for name, verdict in self._given.items():
            verdict = found[0].verdict if (found := history.entry(name)) else verdict
            span, ended = spans.get(name), unix_time(verdict.until) + 1 if verdict.until else math.inf
            if span and (span.lost_s or not ended <= since <= span.last_time <= ended + lag_s):
                yield verdict

    @property
    def stretches(self) -> list[list[SlimDigest]]:
        return [stretch for stretch in self._stretches if stretch]

    def answer(self, history: History, since: float = -math.inf, jobs: Collection[str] = ()) -> Answer:
        """Returns the answer on the range, which began at `since`, for these jobs or else for all."""
        spans = (span for _, digest in self._parts for span in digest.spells)
        answer = self._sums.answer(self._verdicts(history, since), spans, jobs, self._config.price)
        return replace(answer, period=self.period)

    @property
    def period(self) -> Period:
        return Period(
            since=iso_time(self._parts[0][0].first_time),
            until=iso_time(self._parts[-1][0].last_time),
            watched_s=round(sum(digest.watched_s for _, digest in self._parts), 1),
            detailed_s=round(sum(digest.watched_s for segment, digest in self._parts if segment.detail_bytes), 1),
            breaks=tuple(self._breaks),
        )


def _is_short(history: History, within: Range) -> bool:
    since, until = history.bounds(within)
    overlaps = (min(until, one.last_time) - max(since, one.first_time) for one in history.segments)
    return sum(max(0.0, seconds) for seconds in overlaps) <= FINE_UP_TO_S


def _profile_weights(segments: Sequence[Segment], stride: int) -> dict[int, int]:
    """Picks one of each `stride` segments, and returns by id how many it stands for.

    The pick is the same in each reading, and irregular, so that it does not fall in step with something periodic.
    """
    dice, blocks = random.Random(0), (segments[start : start + stride] for start in range(0, len(segments), stride))
    return {dice.choice(block).id: len(block) for block in blocks}


def read_excerpt(
    path: Path,
    within: Range = ALL,
    wanted: Collection[str] = (),
    *,
    profiles: bool = False,
    waits: bool = True,
    on_progress: OnProgress | None = None,
) -> Excerpt:
    """Summarises a range of a history, for the `wanted` jobs or else for all.

    With `profiles` it sums the stacks too. Those off the CPU are left out if `waits` is false.
    """
    chronicle = Chronicle(with_series=True)
    on_cpu, off_cpu, traced = StackSums(MAX_PROFILE_BYTES), StackSums(MAX_PROFILE_BYTES), False
    jobs, watched = {one: set[str]() for one in wanted}, set[str]()
    with open_history(path, on_progress) as history:
        since, until = history.bounds(within)
        segments = history.overlapping(since, until) if profiles else []
        is_sampled = len(segments) > MAX_PROFILE_SEGMENTS and not wanted  # a job may be brief
        stride = len(segments) // math.ceil(MAX_PROFILE_SEGMENTS / 2) if is_sampled else 1
        weights = _profile_weights(segments, stride)
        for part in history.parts(within, fine=profiles and _is_short(history, within), stacks=weights):
            chronicle.add(part)
            if digest := part.digest:
                watched.update(digest.members)
                for one, found in jobs.items():
                    found.update(matching_jobs(digest.members, one))
                if weight := weights.get(part.segment.id):
                    traced = traced or digest.off_cpu is not None
                    on_cpu.add(digest.on_cpu, pids := pids_wanted(digest.members, wanted), weight)
                    off_cpu.add((waits and digest.off_cpu) or (), pids, weight)
        if unknown := [one for one, found in jobs.items() if not found]:
            raise not_watched(unknown[0], watched)
        chronicle.add_late_losses(history)
        answer = chronicle.answer(history, since, {job for found in jobs.values() for job in found})
        folded = on_cpu.folded(), off_cpu.folded() if traced else None
        return Excerpt(answer, chronicle.stretches, *folded, profile_stride=stride)
