"""Estimates what a cause takes from a rank and from its job in one interval, directly and through data loaders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stallwatch.analyzers import in_flight
from stallwatch.analyzers.loss.intervals import ThreadInterval, by_launch, job_history, waiting_for_ranks_s
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job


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


Estimate = tuple[Interval, ThreadInterval]
"""The loss in one interval, and the thread that loses most."""
LostSeconds = Callable[[ThreadInterval], float]
"""Returns the time that a cause took from one thread in one interval."""
Estimator = Callable[[list[ThreadInterval]], Estimate]
"""Returns a job's loss in one interval, from all of its critical threads."""


def rank_loss(thread: ThreadInterval, lost_s: LostSeconds, guesses: bool = False) -> Estimate:
    """Returns what a rank loses in one interval, by itself and through its loaders, and the thread that loses most.

    Loaders run in parallel with the loop, so a cause that takes 30% of their time can be all of a 30% wait for them.
    """
    wall_s = thread.ledger.wall_s
    own_s = min(wall_s, lost_s(thread))
    waited_s, losing = 0.0, []
    for one in thread.rank.loaders:
        if one.busy_s and (guesses or not one.guessed):
            waited_s += one.waited_s
            if (loading := thread.for_loader(one)) and (seconds := lost_s(loading)):
                losing.append((min(1.0, seconds / one.busy_s) * one.waited_s, loading))
    if not (waited_s and losing):
        return Interval(thread.clock, wall_s, own_s, 0.0, waited_s), thread
    loaders = [one for one in thread.rank.loaders if one.busy_s and (guesses or not one.guessed)]
    # The busier of a worker and the thread that hands its batches over limits the throughput.
    longest_s = max(one.waited_s for one in loaders)
    busy_s = max(waited_s, *(one.busy_s for one in loaders if one.waited_s >= longest_s / 2))
    loaders_lost_s = busy_s * sum(part_s / waited_s for part_s, _ in losing)
    # What the loop loses while a loader works on is not lost a second time through that loader.
    overlap_share = min(1.0, (busy_s - waited_s) / (wall_s - waited_s)) if wall_s > waited_s else 0.0
    via_loaders_s = min(waited_s, max(0.0, loaders_lost_s - overlap_share * own_s))
    worst = max(losing, key=lambda part: part[0])[1] if via_loaders_s > own_s else thread
    return Interval(thread.clock, wall_s, min(wall_s, own_s + via_loaders_s), via_loaders_s, waited_s), worst


def estimate_for_job(threads: list[ThreadInterval], lost_s: LostSeconds, guesses: bool) -> Estimate:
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


def may_lose_now(window: Window, job: Job, lost_s: LostSeconds) -> bool:
    """Tells by a quick upper bound whether a loss is possible. Every case asks this of every rank on every tick."""
    if in_flight.is_server(window, job.id):
        return True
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
