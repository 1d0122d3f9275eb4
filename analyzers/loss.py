"""Measures how much time a cause takes from a job. Every verdict's `lost` comes from here.

The input is the ledgers of the job's critical threads, and of the data loaders that they wait for. A server's time
is only that in which it has requests in flight.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

from stallwatch.analyzers import in_flight
from stallwatch.analyzers.gpu_idle import Overlap, awaits_burst, most_lost_share, overlap_of, read_idle_share
from stallwatch.analyzers.in_flight import is_server
from stallwatch.analyzers.window import TooFewSamples, Window
from stallwatch.samples import Job, Jobs, Ledger, Loader, Queues, Rank

_losing_jobs: ContextVar[set[str]] = ContextVar("losing_jobs")
_spared_jobs: ContextVar[Collection[str]] = ContextVar("spared_jobs", default=())

# A healthy server that is hardly busy loses small shares of that time again and again, though not this much.
LARGE_SHARE = 0.2


class ThreadInterval(NamedTuple):
    """Holds one thread's ledger for one interval. The thread is a rank's critical thread or a data loader."""

    clock: float
    job: Job
    rank: Rank
    ledger: Ledger
    loader_of: Rank | None = None
    """For a loader, the rank that waits for it."""
    kept_share: float | None = None
    """For a server, the part of the thread's runnable time that the ledger has kept. The rest was idle polling."""

    @property
    def owning_rank(self) -> Rank:
        """Returns the rank that the thread works for, which for a critical thread is its own."""
        return self.loader_of or self.rank

    def for_loader(self, loader: Loader) -> "ThreadInterval | None":
        """Returns the same interval for one of the rank's data loaders, if that has a ledger."""
        ledger = loader.thread.ledger
        return ThreadInterval(self.clock, self.job, loader.thread, ledger, self.rank) if ledger else None


class Interval(NamedTuple):
    """Holds the time that one cause took from a rank or a job in one interval."""

    end: float
    span_s: float
    lost_s: float
    via_loaders_s: float = 0.0
    """The part of the loss that came through data loaders."""
    waited_s: float = 0.0
    """The whole wait for data loaders, which all causes have to share."""


@dataclass(frozen=True)
class Loss:
    """Holds what one cause took from a job over consecutive intervals."""

    intervals: tuple[Interval, ...]
    """Oldest first."""
    threads: tuple[ThreadInterval, ...]
    """The worst thread of each interval with a loss: where a case looks for its evidence."""

    @property
    def span_s(self) -> float:
        return sum(interval.span_s for interval in self.intervals)

    @property
    def share(self) -> float:
        return sum(interval.lost_s for interval in self.intervals) / self.span_s

    @property
    def thread(self) -> str:
        last = self.threads[-1]
        return "loader" if last.loader_of else "server" if self.is_of_server else "critical thread"

    @property
    def is_of_server(self) -> bool:
        """Tells whether its intervals hold only the time in which requests were in flight."""
        return self.threads[-1].kept_share is not None

    def scaled(self, factor: float) -> "Loss":
        parts = (
            one._replace(lost_s=factor * one.lost_s, via_loaders_s=factor * one.via_loaders_s) for one in self.intervals
        )
        return Loss(tuple(parts), self.threads)

    def mean_share(self, part_s: Callable[[ThreadInterval], float]) -> float:
        """Returns the share of the worst threads' wall time that `part_s` adds up to."""
        return sum(map(part_s, self.threads)) / sum(thread.ledger.wall_s for thread in self.threads)


class Measurement(NamedTuple):
    """Holds a confirmed loss, if there is one, and whether the latest interval shows a loss, confirmed or not."""

    loss: Loss | None
    shows_loss: bool


Estimate = tuple[Interval, ThreadInterval]
"""The loss in one interval, and the thread that loses most."""
LostSeconds = Callable[[ThreadInterval], float]
"""Returns the time that a cause took from one thread in one interval."""
Estimator = Callable[[list[ThreadInterval]], Estimate]
"""Returns a job's loss in one interval, from all of its critical threads."""


@contextmanager
def watch_losses() -> Iterator[set[str]]:
    """Collects the ids of the jobs for which a measurement in the block shows a loss in the latest interval.

    The daemon shortens its ticks at the first sign of a loss, which is before any case returns a finding. Cases never
    read this set, so their outcomes do not depend on it.
    """
    token = _losing_jobs.set(set())
    try:
        yield _losing_jobs.get()
    finally:
        _losing_jobs.reset(token)


@contextmanager
def sparing(jobs: Collection[str]) -> Iterator[None]:
    """Makes each measurement in the block find no loss for the jobs with these ids."""
    token = _spared_jobs.set(jobs)
    try:
        yield
    finally:
        _spared_jobs.reset(token)


def report_loss(job: Job, measured: Measurement) -> Loss | None:
    """Passes a measurement on to `watch_losses`, and returns its confirmed loss."""
    if measured.shows_loss:
        _losing_jobs.get(set()).add(job.id)
    return measured.loss


def job_history(window: Window, job: Job) -> Iterator[list[ThreadInterval]]:
    """Yields the critical threads of each of the job's measured intervals, latest first."""
    serves = is_server(window, job.id)
    for sample in reversed(window.series(Jobs)):
        earlier = next((other for other in sample.jobs if other.id == job.id), None)
        if earlier is None:
            return
        threads = [ThreadInterval(sample.clock, earlier, rank, rank.ledger) for rank in earlier.ranks if rank.ledger]
        if not threads:
            return
        yield window.per_sample(sample, job.id, partial(_in_flight, window, threads)) if serves else threads


def _in_flight(window: Window, threads: list[ThreadInterval]) -> list[ThreadInterval]:
    """Cuts one interval of a server down to its time with requests in flight, or leaves it all if that is unknown."""
    known_s = in_flight.busy_s(window, threads[0].job.id, threads[0].clock)
    busy_s = threads[0].ledger.wall_s if known_s is None else known_s
    return [
        ThreadInterval(
            one.clock,
            one.job,
            *in_flight.while_in_flight(one.rank, one.ledger, busy_s),
            kept_share=in_flight.working_share(one.rank, one.ledger, busy_s),
        )
        for one in threads
    ]


def recent_intervals(window: Window, job: Job) -> list[list[ThreadInterval]]:
    """Returns the intervals that are needed to confirm a state, latest first, or none until there are enough."""
    recent = window.per_tick(
        ("recent", job.id), lambda: list(islice(job_history(window, job), window.confirm_intervals))
    )
    return recent if len(recent) == window.confirm_intervals else []


def waiting_for_ranks_s(rank: Rank) -> float:
    return sum(wait.wait_s for wait in rank.waits if wait.kind == "rank")


def rank_loss(thread: ThreadInterval, lost_s: LostSeconds, guesses: bool = False) -> Estimate:
    """Returns what a rank loses in one interval, by itself and through its loaders, and the thread that loses most.

    Loaders run in parallel with the loop, so a cause that takes 30% of their time can be all of a 30% wait for them.
    """
    wall_s = thread.ledger.wall_s
    own_s = min(wall_s, lost_s(thread))
    loaders = [one for one in thread.rank.loaders if one.busy_s and (guesses or not one.guessed)]
    waited_s = sum(one.waited_s for one in loaders)
    if not waited_s:
        return Interval(thread.clock, wall_s, own_s), thread
    # The busier of a worker and the thread that hands its batches over limits the throughput.
    longest_s = max(one.waited_s for one in loaders)
    busy_s = max(waited_s, *(one.busy_s for one in loaders if one.waited_s >= longest_s / 2))
    parts = [
        (min(1.0, lost_s(loading) / one.busy_s) * one.waited_s / waited_s, loading)
        for one in loaders
        if (loading := thread.for_loader(one))
    ]
    loaders_lost_s = busy_s * sum(share for share, _ in parts)
    # What the loop loses while a loader works on is not lost a second time through that loader.
    overlap_share = min(1.0, (busy_s - waited_s) / (wall_s - waited_s)) if wall_s > waited_s else 0.0
    via_loaders_s = min(waited_s, max(0.0, loaders_lost_s - overlap_share * own_s))
    worst = max(parts, key=lambda part: part[0])[1] if via_loaders_s > own_s else thread
    return Interval(thread.clock, wall_s, min(wall_s, own_s + via_loaders_s), via_loaders_s, waited_s), worst


def by_launch(threads: list[ThreadInterval]) -> list[list[ThreadInterval]]:
    """Splits a job's ranks into those that work together. A Slurm job or a pod may hold several launches."""
    launches: dict[int | None, list[ThreadInterval]] = {}
    for thread in threads:
        launches.setdefault(thread.rank.launcher, []).append(thread)
    return list(launches.values())


def _estimate_for_job(threads: list[ThreadInterval], lost_s: LostSeconds, guesses: bool) -> Estimate:
    """Returns a job's loss in one interval: the mean over its ranks, of which those in lockstep lose alike."""
    if threads[0].kept_share is not None:
        return _estimate_for_server(threads, lost_s)
    groups = by_launch(threads) if threads[0].job.lockstep else [[thread] for thread in threads]
    parts = [_in_lockstep(group, lost_s, guesses) for group in groups]
    worst, thread = max(parts, key=lambda part: part[0].lost_s)
    if len(parts) == 1 or not worst.lost_s:
        return worst, thread
    of_ranks = [part[2:] for group, (part, _) in zip(groups, parts, strict=True) for _ in group]
    means = (sum(column) / len(threads) for column in zip(*of_ranks, strict=True))
    return Interval(worst.end, worst.span_s, *means), thread


def _estimate_for_server(threads: list[ThreadInterval], lost_s: LostSeconds) -> Estimate:
    """Returns a server's loss in one interval: its part of all the ranks' work, and at least the worst rank's loss.

    The first holds for workers that take turns, and the second for an engine that the others wait for.
    """
    wall_s = threads[0].ledger.wall_s
    parts = [min(wall_s, lost_s(thread)) for thread in threads]
    pooled_s = wall_s * sum(parts) / max(wall_s, sum(in_flight.active_s(thread.rank) for thread in threads))
    return Interval(threads[0].clock, wall_s, min(wall_s, max(pooled_s, *parts))), threads[parts.index(max(parts))]


def _in_lockstep(threads: list[ThreadInterval], lost_s: LostSeconds, guesses: bool) -> Estimate:
    """Returns the loss of ranks in lockstep, which is that of the rank with the largest loss beyond its slack."""
    parts = [rank_loss(thread, lost_s, guesses) for thread in threads]
    if len(threads) == 1 or not any(part.lost_s for part, _ in parts):
        return parts[0]
    # A rank that waits for the others anyway has that much time to spare.
    slacks = [waiting_for_ranks_s(one.rank) for one in threads]
    left = [max(0.0, part.lost_s - slack_s + min(slacks)) for (part, _), slack_s in zip(parts, slacks, strict=True)]
    worst, thread = parts[left.index(max(left))]
    return worst._replace(lost_s=max(left), via_loaders_s=min(worst.via_loaders_s, max(left))), thread


def _overlap_with(window: Window, job: Job, estimate: Estimator) -> Overlap | None:
    """Returns what the latest bursts showed. A cause that was there before and during them is among their delays.

    That matters for one that makes no pause between launches, such as interrupts or a slow clock.
    """
    if (overlap := overlap_of(window, job)) is None:
        return None
    since = overlap.began - window.ticks_s(1)
    around = list(takewhile(lambda threads: threads[0].clock > since, job_history(window, job)))[-2:]
    if not around or around[-1][0].clock > overlap.began + window.ticks_s(1):
        return overlap
    share = min(interval.lost_s / interval.span_s for interval, _ in map(estimate, around))
    return overlap._replace(delayed=min(1.0, max(overlap.delayed, share)))


def _capped(window: Window, job: Job, interval: Interval, overlap: Overlap | None) -> Interval:
    """Returns an interval's loss, without the part in which the job's GPUs had queued work to do."""
    most_s = interval.span_s * most_lost_share(window, job, interval.end, interval.lost_s / interval.span_s, overlap)
    if interval.lost_s <= most_s:
        return interval
    return interval._replace(lost_s=most_s, via_loaders_s=min(interval.via_loaders_s, most_s))


def _wait_for_burst(window: Window, job: Job, lost_since: float) -> None:
    """Ends the case for now, if a burst is about to show whether the job's queue hides a new loss."""
    is_new = awaits_burst(window, job, lost_since) and not window.has_stall(job.id)
    if is_new and read_idle_share(window, job, window.require_latest(Jobs).clock) is None:
        report_loss(job, Measurement(None, shows_loss=True))
        raise TooFewSamples(Queues)


def measure(window: Window, job: Job, lost_s: LostSeconds, *, intervals: int = 0, guesses: bool = False) -> Loss | None:
    """Returns the job's loss to a cause, or None if that is no stall.

    A stall goes on now, has come in enough intervals, and reaches the least share over their whole stretch. So one
    hiccup is no stall however long it is, and a short stall that keeps returning is one.

    `lost_s` is called for critical threads and data loaders alike; with `guesses`, also for threads that are only
    guessed to be loaders. `intervals` raises the number of intervals that are needed.
    """
    if not (is_server(window, job.id) or _may_lose_now(window, job, lost_s)):
        return None
    return measure_job(window, job, lambda threads: _estimate_for_job(threads, lost_s, guesses), intervals)


def _latest_ranks(window: Window, job: Job) -> list[tuple[ThreadInterval, float, list[tuple[ThreadInterval, float]]]]:
    """Returns each rank in the latest interval, with its wait for data loaders and each loader's busy time."""
    return [
        (
            thread,
            sum(one.waited_s for one in thread.rank.loaders),
            [
                (loading, one.busy_s)
                for one in thread.rank.loaders
                if one.busy_s and (loading := thread.for_loader(one))
            ],
        )
        for thread in next(job_history(window, job), [])
    ]


def _may_lose_now(window: Window, job: Job, lost_s: LostSeconds) -> bool:
    """Tells by a quick upper bound whether a loss is possible. Every case asks this of every rank on every tick."""
    for thread, waited_s, loaders in window.per_tick(("latest", job.id), lambda: _latest_ranks(window, job)):
        wall_s = thread.ledger.wall_s
        missing_s = window.min_loss_share * wall_s - lost_s(thread)
        if missing_s <= 0:
            return True
        if waited_s >= missing_s:
            for loading, busy_s in loaders:
                if max(wall_s, waited_s) * lost_s(loading) >= missing_s * busy_s:
                    return True
    return False


def measure_job(window: Window, job: Job, estimate: Estimator, intervals: int = 0) -> Loss | None:
    """Does what `measure` does, for a case whose `estimate` needs all ranks of an interval at once."""
    return report_loss(job, try_measure(window, job, estimate, intervals))


def try_measure(window: Window, job: Job, estimate: Estimator, intervals: int = 0) -> Measurement:
    """Measures a loss and does not report it, for a caller that may yet discard the result as noise."""
    if job.id in _spared_jobs.get():
        return Measurement(None, shows_loss=False)
    serves = is_server(window, job.id)  # its latency tells what a GPU's queue hides
    needed = 1 if window.snapshots else max(intervals, window.confirm_intervals)
    stretch: list[Interval] = []
    worst: list[ThreadInterval] = []
    overlap = None if serves else _overlap_with(window, job, estimate)
    for threads in job_history(window, job):
        interval, thread = estimate(threads)
        if interval.lost_s and not serves:
            interval = _capped(window, threads[0].job, interval, overlap)
        stretch.append(interval)
        if interval.lost_s >= window.min_loss_share * interval.span_s:
            worst.append(thread)
        if not worst or len(worst) == needed:
            break
    shows_loss = bool(worst) and (not serves or stretch[0].lost_s >= LARGE_SHARE * stretch[0].span_s)
    if len(worst) < needed or Loss(tuple(stretch), ()).share < window.min_loss_share:
        return Measurement(None, shows_loss)
    if not serves:
        _wait_for_burst(window, job, stretch[-1].end)
    first, *rest = reversed(stretch)
    if rest:  # the stall began somewhere inside its first interval
        first = first._replace(span_s=min(first.span_s, first.lost_s / Loss(tuple(rest), ()).share))
    return Measurement(Loss((first, *rest), tuple(reversed(worst))), shows_loss)


def steady_loss(window: Window, job: Job, share: float, since: float) -> Loss | None:
    """Returns a loss of this share of each tick since then, and of the latest. It is for a share that steps measure."""
    ticks = [threads[0] for threads in islice(job_history(window, job), 1)]
    ticks += takewhile(lambda one: one.clock > since, (one[0] for one in islice(job_history(window, job), 1, None)))
    intervals = (Interval(one.clock, one.ledger.wall_s, share * one.ledger.wall_s) for one in reversed(ticks))
    return Loss(tuple(intervals), (ticks[0],)) if ticks else None
