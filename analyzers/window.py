"""Keeps the last minute of samples, which is all that a case may look at."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import islice
from typing import Any, TypeVar, cast

from stallwatch.config import Config
from stallwatch.samples import Frame, Jobs, Missing, Profile, Stack
from stallwatch.samples.records import Sample

KEEP_S = 60.0
INDEX_S = 15.0
MAX_DERIVED = 16
MAX_TICKS = 32
# What was learnt of a job is kept this long after the job was last seen, and under at most so many keys.
FORGET_JOB_S, MAX_KEYS_OF_JOB = 300.0, 512

T = TypeVar("T", bound=Sample)
V = TypeVar("V")


class TooFewSamples(Exception):
    """Ends a case early. The engine then reports why samples of the type `kind` are lacking."""

    def __init__(self, kind: type[Sample]) -> None:
        self.kind = kind


class Window:
    """Holds the recent samples by type, and caches what cases compute from them. Only its owner adds to it."""

    def __init__(self, config: Config, *, snapshots: bool = False) -> None:
        """With `snapshots`, the samples are copies of a node taken some time apart, so one interval has to do."""
        self.snapshots = snapshots
        self.interval_s = config.interval_s
        self.capacity = config.capacity
        self.min_loss_share = config.tracker.min_loss_share
        self.hang_s = config.tracker.hang_s
        self.confirm_intervals = 1 if snapshots else config.tracker.confirm_intervals
        self._open_stalls: Collection[tuple[str, str | None, str]] = ()
        self._sample_cache: dict[int, dict[Hashable, Any]] = {}
        """By the `id` of each sample that the window holds."""
        self._learnt: dict[str | None, dict[Hashable, Any]] = {}
        self._job_seen_at: dict[str, float] = {}
        self._ticks_s: deque[float] = deque(maxlen=MAX_TICKS)
        self._series: dict[str, deque[Any]] = {}
        self._missing: dict[str, Missing] = {}
        self._tick_cache: dict[Hashable, Any] = {}
        self._derived: dict[type, tuple[Sample | None, dict[Hashable, Any]]] = {}
        self._pool_pids: dict[int, int] | None = None
        self._stacks_by_thread: dict[float, dict[int, list[Stack]]] = {}

    def add(self, frame: Frame, open_stalls: Collection[tuple[str, str | None, str]] = ()) -> None:
        """Adds a tick's samples, and drops old ones. `open_stalls` has the case, job and subject of each open stall."""
        self._tick_cache.clear()
        self._pool_pids = None
        self._open_stalls = open_stalls
        self._ticks_s.appendleft(frame.tick_s or self.interval_s)
        for sample in frame.samples:
            if isinstance(sample, Missing):
                self._missing[sample.kind] = sample
                for old in self._series.pop(sample.kind, ()):
                    self._sample_cache.pop(id(old), None)
                continue
            kind = type(sample).__name__
            self._missing.pop(kind, None)
            if (series := self._series.get(kind)) is None:
                series = self._series[kind] = deque()
            series.append(sample)
            self._sample_cache[id(sample)] = {}
            while series[0].clock < sample.clock - KEEP_S and len(series) > self.confirm_intervals:
                self._sample_cache.pop(id(series.popleft()), None)
        for clock in [clock for clock in self._stacks_by_thread if clock < frame.clock - INDEX_S]:
            del self._stacks_by_thread[clock]
        if jobs := self.latest(Jobs):
            self._forget_ended(jobs)

    def _forget_ended(self, sample: Jobs) -> None:
        present, seen_at = {job.id for job in sample.jobs}, self._job_seen_at
        for job in [job for job in self._learnt if job is not None]:
            if job in present or job not in seen_at:
                seen_at[job] = sample.clock
            elif sample.clock - seen_at[job] > FORGET_JOB_S:
                del self._learnt[job], seen_at[job]

    def ticks_s(self, ticks: int) -> float:
        """Returns the total length of the last `ticks` ticks."""
        known = list(islice(self._ticks_s, ticks))
        return sum(known) + (ticks - len(known)) * self.interval_s

    def per_tick(self, key: Hashable, compute: Callable[[], V]) -> V:
        """Returns `compute()`, cached until the next tick. It is for what many cases ask."""
        values = self._tick_cache
        value: V = values[key] if key in values else values.setdefault(key, compute())
        return value

    def per_sample(self, sample: Sample, key: Hashable, compute: Callable[[], V]) -> V:
        """Returns a value that is computed from one of the window's samples, cached for as long as that stays."""
        if (values := self._sample_cache.get(id(sample))) is None:
            return compute()
        value: V = values[key] if key in values else values.setdefault(key, compute())
        return value

    def learnt(self, job: str | None, key: Hashable, make: Callable[[], V]) -> V:
        """Returns state that outlives the samples from which it was learnt: a job's, or with None the node's.

        Each job has its own bound, past which its least recently used key is evicted.
        """
        kept = self._learnt.setdefault(job, {})
        value = kept[key] = kept.pop(key) if key in kept else make()
        if len(kept) > MAX_KEYS_OF_JOB:
            del kept[next(iter(kept))]
        return cast(V, value)

    def is_open(self, case: str, job: str, *subjects: str) -> bool:
        """Tells whether a case has an open stall for a job; with `subjects`, on one of these.

        A case may keep a stall open on less evidence than it took to open it.
        """
        stalls = self._open_stalls
        return bool(stalls) and any(one[:2] == (case, job) and (not subjects or one[2] in subjects) for one in stalls)

    def has_stall(self, job: str) -> bool:
        """Tells whether any case has an open stall for a job."""
        return any(one[1] == job for one in self._open_stalls)

    def per_latest(self, sample: Sample | None, key: Hashable, compute: Callable[[], V]) -> V:
        """Returns a value that is computed from a rare sample, cached until the next sample of that type."""
        cached_for, values = self._derived.get(type(sample), (None, {}))
        if cached_for is not sample or len(values) > MAX_DERIVED:
            self._derived[type(sample)] = sample, (values := {})
        if key not in values:
            values[key] = compute()
        return cast(V, values[key])

    def series(self, kind: type[T]) -> Sequence[T]:
        """Returns all samples of a type, oldest first."""
        return self._series.get(kind.__name__, ())

    def latest(self, kind: type[T]) -> T | None:
        series: deque[T] | None = self._series.get(kind.__name__)
        return series[-1] if series else None

    def last(self, kind: type[T], seconds: float) -> list[T]:
        """Returns the samples that cover the last `seconds`, and always the latest one."""
        if not (series := self.series(kind)):
            return []
        samples, since = [series[-1]], series[-1].clock - seconds + self.interval_s / 2
        for sample in islice(reversed(series), 1, None):
            if sample.clock < since:
                break
            samples.append(sample)
        return samples[::-1]

    def recent(self, kind: type[T]) -> list[T]:
        """Returns the samples in each of which a state must hold to be confirmed, or none until there are enough."""
        if self.snapshots or kind.__name__ not in self._series:
            return self.last(kind, 0)
        seconds = self.ticks_s(self.confirm_intervals)
        samples = [sample for sample in self.last(kind, seconds) if sample.span_s]
        return samples if sum(sample.span_s or 0 for sample in samples) > seconds - self.interval_s / 2 else []

    def require_latest(self, kind: type[T]) -> T:
        """Returns what `latest` does, or ends the case if there is no sample."""
        if (sample := self.latest(kind)) is None:
            raise TooFewSamples(kind)
        return sample

    def require_recent(self, kind: type[T]) -> list[T]:
        """Returns what `recent` does, or ends the case until there are enough samples."""
        if not (samples := self.recent(kind)):
            raise TooFewSamples(kind)
        return samples

    def at(self, kind: type[T], clock: float) -> T | None:
        """Returns the sample whose interval holds the moment just before `clock`, or None if there is none.

        A sample with no span counts for one interval.
        """
        moment = clock - (0 if self.snapshots else self.interval_s / 2)
        found = None
        for sample in reversed(self.series(kind)):
            if sample.clock < moment:
                break
            found = sample
        return found if found and found.clock - (found.span_s or self.interval_s) < moment else None

    def missing(self, kind: type[Sample]) -> Missing | None:
        """Returns why there are no samples of a type, if their probe has said so."""
        return self._missing.get(kind.__name__)

    def stacks_of(self, profile: Profile, tid: int) -> Sequence[Stack]:
        """Returns one thread's stacks, or all of its process's if it stands for a server's pool of threads.

        Several cases ask for those of each rank, so a profile is indexed once.
        """
        if self._pool_pids is None:
            self._pool_pids = self._pools()
        if pid := self._pool_pids.get(tid):
            return self.per_sample(profile, ("pool", pid), lambda: [one for one in profile.stacks if one.pid == pid])
        if (index := self._stacks_by_thread.get(profile.clock)) is None:
            index = self._stacks_by_thread[profile.clock] = {}
            for stack in profile.stacks:
                index.setdefault(stack.tid, []).append(stack)
        return index.get(tid, ())

    def _pools(self) -> dict[int, int]:
        """Returns the PID of each thread that has stood for a pool lately."""
        latest = self.latest(Jobs)
        samples = self.series(Jobs) if latest and any(job.serves for job in latest.jobs) else ()
        return {rank.tid: rank.pid for one in samples for job in one.jobs if job.serves for rank in job.ranks}
