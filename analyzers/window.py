"""The last minute of samples: all that a case may look at."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import islice
from typing import Any, TypeVar, cast

from stallwatch.config import Config
from stallwatch.samples import Frame, Missing, Profile, Stack
from stallwatch.samples.records import Sample

KEEP_S = 60.0
INDEX_S = 15.0
MAX_DERIVED = 16
MAX_TICKS = 32
MAX_KEPT = 256

T = TypeVar("T", bound=Sample)
V = TypeVar("V")


class Window:
    def __init__(self, config: Config, *, snapshots: bool = False) -> None:
        """`snapshots` are copies of a node taken at some distance, so one interval has to do."""
        self.snapshots = snapshots
        self.interval_s = config.interval_s
        self.capacity = config.capacity
        self.min_loss_share = config.tracker.min_loss_share
        self.confirm_intervals = 1 if snapshots else config.tracker.confirm_intervals
        self.shows_loss = False
        """A case has found a loss in the latest interval, confirmed or not."""
        self.open_stalls: Collection[tuple[str, str | None, str]] = ()
        """The case, job and subject of each stall that is open. A case may hold one open on less than it took."""
        self._by_clock: dict[float, dict[Hashable, Any]] = {}
        self._kept: dict[Hashable, Any] = {}
        self._ticks_s: deque[float] = deque(maxlen=MAX_TICKS)
        self._series: dict[str, deque[Any]] = {}
        self._missing: dict[str, Missing] = {}
        self._memo: dict[Hashable, Any] = {}
        self._derived: dict[type, tuple[Sample | None, dict[Hashable, Any]]] = {}
        self._stacks_by_thread: dict[float, dict[int, list[Stack]]] = {}

    def add(self, frame: Frame) -> None:
        self._memo.clear()
        self.shows_loss = False
        self._ticks_s.appendleft(frame.tick_s or self.interval_s)
        for sample in frame.samples:
            if isinstance(sample, Missing):
                self._missing[sample.kind] = sample
                self._series.pop(sample.kind, None)
                continue
            kind = type(sample).__name__
            self._missing.pop(kind, None)
            series = self._series.setdefault(kind, deque())
            series.append(sample)
            while series[0].clock < sample.clock - KEEP_S and len(series) > self.confirm_intervals:
                series.popleft()
        for clock in [clock for clock in self._stacks_by_thread if clock < frame.clock - INDEX_S]:
            del self._stacks_by_thread[clock]
        for clock in [clock for clock in self._by_clock if clock < frame.clock - KEEP_S]:
            del self._by_clock[clock]

    def ticks_s(self, ticks: int) -> float:
        """How long the last so many ticks were."""
        known = list(islice(self._ticks_s, ticks))
        return sum(known) + (ticks - len(known)) * self.interval_s

    def once(self, key: Hashable, compute: Callable[[], V]) -> V:
        """For what many cases ask in one tick."""
        if key not in self._memo:
            self._memo[key] = compute()
        return cast(V, self._memo[key])

    def of_sample(self, sample: Sample, key: Hashable, compute: Callable[[], V]) -> V:
        """For what follows from one sample, and is asked for as long as that is in the window."""
        values = self._by_clock.setdefault(sample.clock, {})
        if key not in values:
            values[key] = compute()
        return cast(V, values[key])

    def kept(self, key: Hashable, make: Callable[[], V]) -> V:
        """Returns what has been learnt from samples that may have left the window. The least lately used is dropped."""
        value = self._kept[key] = self._kept.pop(key) if key in self._kept else make()
        if len(self._kept) > MAX_KEPT:
            del self._kept[next(iter(self._kept))]
        return cast(V, value)

    def is_open(self, case: str, job: str, *subjects: str) -> bool:
        """Whether a case has an open stall for a job; with `subjects`, on one of these."""
        return any(one[:2] == (case, job) and (not subjects or one[2] in subjects) for one in self.open_stalls)

    def derived(self, sample: Sample | None, key: Hashable, compute: Callable[[], V]) -> V:
        """For what follows from the latest sample of a kind that seldom comes."""
        of, values = self._derived.get(type(sample), (None, {}))
        if of is not sample or len(values) > MAX_DERIVED:
            self._derived[type(sample)] = sample, (values := {})
        if key not in values:
            values[key] = compute()
        return cast(V, values[key])

    def series(self, kind: type[T]) -> Sequence[T]:
        """Oldest first."""
        return self._series.get(kind.__name__, ())

    def latest(self, kind: type[T]) -> T | None:
        series = self.series(kind)
        return series[-1] if series else None

    def last(self, kind: type[T], seconds: float) -> list[T]:
        """The samples that cover the last `seconds`, and always the latest one."""
        samples: list[T] = []
        for sample in reversed(self.series(kind)):
            if samples and sample.clock < samples[0].clock - seconds + self.interval_s / 2:
                break
            samples.append(sample)
        return samples[::-1]

    def recent(self, kind: type[T]) -> list[T]:
        """The samples in each of which a state must hold before it is believed; none until there are enough."""
        seconds = self.ticks_s(self.confirm_intervals)
        if self.snapshots:
            return self.last(kind, 0)
        samples = [sample for sample in self.last(kind, seconds) if sample.span_s]
        return samples if sum(sample.span_s or 0 for sample in samples) > seconds - self.interval_s / 2 else []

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
        return self._missing.get(kind.__name__)

    def stacks_of(self, profile: Profile, tid: int) -> Sequence[Stack]:
        """One thread's stacks. Several cases ask for those of each rank, so they are indexed once."""
        if (index := self._stacks_by_thread.get(profile.clock)) is None:
            index = self._stacks_by_thread[profile.clock] = {}
            for stack in profile.stacks:
                index.setdefault(stack.tid, []).append(stack)
        return index.get(tid, ())
