"""Prices a cause from the ledgers of a job's critical threads. Every `lost` comes from here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, Jobs, Ledger, Rank


class Turn(NamedTuple):
    """One rank in one interval."""

    clock: float
    job: Job
    rank: Rank
    ledger: Ledger


class Interval(NamedTuple):
    end: float
    span_s: float
    lost_s: float


@dataclass(frozen=True)
class Loss:
    intervals: tuple[Interval, ...]
    """Oldest first."""
    turns: tuple[Turn, ...]
    """The worst rank of each interval with a loss: where a case looks for its evidence."""

    @property
    def share(self) -> float:
        return sum(interval.lost_s for interval in self.intervals) / sum(part.span_s for part in self.intervals)

    def mean_share(self, part_s: Callable[[Turn], float]) -> float:
        return sum(map(part_s, self.turns)) / sum(turn.ledger.wall_s for turn in self.turns)


def history(window: Window, job: Job) -> Iterator[list[Turn]]:
    """The job's measured intervals, latest first."""
    for sample in reversed(window.series(Jobs)):
        then = next((other for other in sample.jobs if other.id == job.id), None)
        turns = [Turn(sample.clock, then, rank, rank.ledger) for rank in then.ranks if rank.ledger] if then else []
        if not turns:
            return
        yield turns


def recent_turns(window: Window, job: Job) -> list[list[Turn]]:
    """The intervals that confirm a state, latest first; none until there are enough."""
    recent = list(islice(history(window, job), window.confirm_intervals))
    return recent if len(recent) == window.confirm_intervals else []


def measure(window: Window, job: Job, lost_s: Callable[[Turn], float], *, intervals: int = 0) -> Loss | None:
    """The loss, if it goes on now, has come in enough intervals, and reaches the least share over their whole stretch.

    So one hiccup is no stall however long it is, and a short stall that keeps returning is one.
    """
    needed = 1 if window.snapshots else max(intervals, window.confirm_intervals)
    stretch: list[Interval] = []
    worst: list[Turn] = []
    for turns in history(window, job):
        losses = [min(turn.ledger.wall_s, lost_s(turn)) for turn in turns]
        lost = max(losses) if turns[0].job.lockstep else sum(losses) / len(losses)
        stretch.append(Interval(turns[0].clock, turns[0].ledger.wall_s, lost))
        if lost >= window.min_loss_share * turns[0].ledger.wall_s:
            worst.append(turns[losses.index(max(losses))])
        if not worst or len(worst) == needed:
            break
    if len(worst) < needed or Loss(tuple(stretch), ()).share < window.min_loss_share:
        return None
    first, *rest = reversed(stretch)
    if rest:  # the stall began somewhere inside its first interval
        first = first._replace(span_s=min(first.span_s, first.lost_s / Loss(tuple(rest), ()).share))
    return Loss((first, *rest), tuple(reversed(worst)))
