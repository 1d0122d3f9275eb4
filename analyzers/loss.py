"""Prices a cause from the ledgers of a job's critical threads, and of the loaders that they wait for.

Every `lost` comes from here.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from stallwatch.analyzers.gpu_waits import only_waits
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, Jobs, Ledger, Loader, Rank
from stallwatch.samples.devices import Gpu, Gpus


class ThreadInterval(NamedTuple):
    """One thread in one interval: a rank's critical thread, or one of its loaders."""

    clock: float
    job: Job
    rank: Rank
    ledger: Ledger
    feeds: Rank | None = None
    """For a loader, the rank that waits for it."""

    @property
    def top(self) -> Rank:
        return self.feeds or self.rank

    def of(self, loader: Loader) -> "ThreadInterval | None":
        return (
            ThreadInterval(self.clock, self.job, loader.thread, loader.thread.ledger, self.rank)
            if loader.thread.ledger
            else None
        )


class Interval(NamedTuple):
    end: float
    span_s: float
    lost_s: float
    fed_s: float = 0.0
    """The part of the loss that came through loaders,"""
    waited_s: float = 0.0
    """and the whole wait for them, which all causes have to share."""


@dataclass(frozen=True)
class Loss:
    intervals: tuple[Interval, ...]
    """Oldest first."""
    turns: tuple[ThreadInterval, ...]
    """The worst thread of each interval with a loss: where a case looks for its evidence."""

    @property
    def span_s(self) -> float:
        return sum(interval.span_s for interval in self.intervals)

    @property
    def share(self) -> float:
        return sum(interval.lost_s for interval in self.intervals) / self.span_s

    @property
    def thread(self) -> str:
        return "loader" if self.turns[-1].feeds else "critical thread"

    def mean_share(self, part_s: Callable[[ThreadInterval], float]) -> float:
        return sum(map(part_s, self.turns)) / sum(turn.ledger.wall_s for turn in self.turns)


def history(window: Window, job: Job) -> Iterator[list[ThreadInterval]]:
    """The job's measured intervals, latest first."""
    for sample in reversed(window.series(Jobs)):
        then = next((other for other in sample.jobs if other.id == job.id), None)
        turns = (
            [ThreadInterval(sample.clock, then, rank, rank.ledger) for rank in then.ranks if rank.ledger]
            if then
            else []
        )
        if not turns:
            return
        yield turns


def recent_turns(window: Window, job: Job) -> list[list[ThreadInterval]]:
    """The intervals that confirm a state, latest first; none until there are enough."""
    recent = window.once(("recent", job.id), lambda: list(islice(history(window, job), window.confirm_intervals)))
    return recent if len(recent) == window.confirm_intervals else []


def waiting_for_ranks_s(rank: Rank) -> float:
    return sum(wait.wait_s for wait in rank.waits if wait.kind == "rank")


def of_rank(
    turn: ThreadInterval, lost_s: Callable[[ThreadInterval], float], guesses: bool = False
) -> tuple[Interval, ThreadInterval]:
    """Returns what a rank loses in one interval, by itself and through its loaders, and the thread that loses most.

    Loaders work beside the loop, so a cause that takes 30% of their time can be all of a 30% wait for them.
    """
    wall_s = turn.ledger.wall_s
    own_s = min(wall_s, lost_s(turn))
    loaders = [one for one in turn.rank.loaders if one.busy_s and (guesses or not one.guessed)]
    waited_s = sum(one.waited_s for one in loaders)
    if not waited_s:
        return Interval(turn.clock, wall_s, own_s), turn
    # Of a worker and the thread that hands its batches over, the busier sets the pace.
    longest_s = max(one.waited_s for one in loaders)
    busy_s = max(waited_s, *(one.busy_s for one in loaders if one.waited_s >= longest_s / 2))
    parts = [
        (min(1.0, lost_s(theirs) / one.busy_s) * one.waited_s / waited_s, theirs)
        for one in loaders
        if (theirs := turn.of(one))
    ]
    theirs_s = busy_s * sum(share for share, _ in parts)
    # What the loop loses while a loader works on is not lost a second time through that loader.
    beside = min(1.0, (busy_s - waited_s) / (wall_s - waited_s)) if wall_s > waited_s else 0.0
    fed_s = min(waited_s, max(0.0, theirs_s - beside * own_s))
    worst = max(parts, key=lambda part: part[0])[1] if fed_s > own_s else turn
    return Interval(turn.clock, wall_s, min(wall_s, own_s + fed_s), fed_s, waited_s), worst


def by_launch(turns: list[ThreadInterval]) -> list[list[ThreadInterval]]:
    """Splits a job's ranks into those that work together. A Slurm job or a pod may hold several launches."""
    launches: dict[int | None, list[ThreadInterval]] = {}
    for turn in turns:
        launches.setdefault(turn.rank.launcher, []).append(turn)
    return list(launches.values())


def _of_job(
    turns: list[ThreadInterval], lost_s: Callable[[ThreadInterval], float], guesses: bool
) -> tuple[Interval, ThreadInterval]:
    groups = by_launch(turns) if turns[0].job.lockstep else [[turn] for turn in turns]
    parts = [_in_lockstep(group, lost_s, guesses) for group in groups]
    worst, turn = max(parts, key=lambda part: part[0].lost_s)
    if len(parts) == 1 or not worst.lost_s:
        return worst, turn
    of_ranks = [part[2:] for group, (part, _) in zip(groups, parts, strict=True) for _ in group]
    return Interval(
        worst.end, worst.span_s, *(sum(column) / len(turns) for column in zip(*of_ranks, strict=True))
    ), turn


def _in_lockstep(
    turns: list[ThreadInterval], lost_s: Callable[[ThreadInterval], float], guesses: bool
) -> tuple[Interval, ThreadInterval]:
    parts = [of_rank(turn, lost_s, guesses) for turn in turns]
    if len(turns) == 1 or not any(part.lost_s for part, _ in parts):
        return parts[0]
    # A rank that waits for the others anyway has that much time to spare.
    slacks = [waiting_for_ranks_s(one.rank) for one in turns]
    left = [max(0.0, part.lost_s - slack_s + min(slacks)) for (part, _), slack_s in zip(parts, slacks, strict=True)]
    worst, turn = parts[left.index(max(left))]
    return worst._replace(lost_s=max(left), fed_s=min(worst.fed_s, max(left))), turn


def _activity(gpu: Gpu | None, job: Job) -> float | None:
    """Returns the share of the time in which a GPU did the job's work, if its readings tell."""
    if gpu is None or gpu.slices is not None:
        return None
    if {pid in job.pids for pid in gpu.pids or ()} == {True, False}:
        return None  # another job keeps it busy too
    if only_waits(gpu):
        return gpu.sm_active or 0.0
    return max((share for share in (gpu.utilisation, gpu.sm_active) if share is not None), default=None)


def most_to_lose_s(window: Window, turn: ThreadInterval) -> float:
    """Returns the time in which the job's GPUs had nothing to do. Their work is queued: the host costs no more."""
    sample = window.at(Gpus, turn.clock)
    by_address = {gpu.address: gpu for gpu in sample.gpus} if sample else {}
    active = [_activity(by_address.get(gpu), turn.job) for rank in turn.job.ranks for gpu in rank.accelerators]
    known = [share for share in active if share is not None]
    if not known or len(known) < len(active):
        return turn.ledger.wall_s
    # In lockstep, the GPUs that wait for a late one look busy.
    return turn.ledger.wall_s * (1 - (min(known) if turn.job.lockstep else sum(known) / len(known)))


def measure(
    window: Window, job: Job, lost_s: Callable[[ThreadInterval], float], *, intervals: int = 0, guesses: bool = False
) -> Loss | None:
    """The loss, if it goes on now, has come in enough intervals, and reaches the least share over their whole stretch.

    So one hiccup is no stall however long it is, and a short stall that keeps returning is one.
    `lost_s` is asked about critical threads and loaders alike; with `guesses`, also about loaders that may be none.
    """
    if not _may_lose_now(window, job, lost_s):
        return None
    return measure_job(window, job, lambda turns: _of_job(turns, lost_s, guesses), intervals)


def _latest_turns(window: Window, job: Job) -> list[tuple[ThreadInterval, float, list[tuple[ThreadInterval, float]]]]:
    """Each rank, with its wait for loaders, and these with their busy time."""
    return [
        (
            turn,
            sum(one.waited_s for one in turn.rank.loaders),
            [(theirs, one.busy_s) for one in turn.rank.loaders if one.busy_s and (theirs := turn.of(one))],
        )
        for turn in next(history(window, job), [])
    ]


def _may_lose_now(window: Window, job: Job, lost_s: Callable[[ThreadInterval], float]) -> bool:
    """A quick upper bound, since on a healthy node every case asks this of every rank."""
    for turn, waited_s, loaders in window.once(("latest", job.id), lambda: _latest_turns(window, job)):
        wall_s = turn.ledger.wall_s
        lacking_s = window.min_loss_share * wall_s - lost_s(turn)
        if lacking_s <= 0:
            return True
        if waited_s >= lacking_s:
            for theirs, busy_s in loaders:
                if max(wall_s, waited_s) * lost_s(theirs) >= lacking_s * busy_s:
                    return True
    return False


def measure_job(
    window: Window,
    job: Job,
    price: Callable[[list[ThreadInterval]], tuple[Interval, ThreadInterval]],
    intervals: int = 0,
) -> Loss | None:
    """For a case that prices all ranks of an interval at once."""
    needed = 1 if window.snapshots else max(intervals, window.confirm_intervals)
    stretch: list[Interval] = []
    worst: list[ThreadInterval] = []
    for turns in history(window, job):
        interval, turn = price(turns)
        if interval.lost_s and interval.lost_s > (most_s := most_to_lose_s(window, turns[0])):
            interval = interval._replace(lost_s=most_s, fed_s=min(interval.fed_s, most_s))
        stretch.append(interval)
        if interval.lost_s >= window.min_loss_share * interval.span_s:
            worst.append(turn)
            window.shows_loss = True
        if not worst or len(worst) == needed:
            break
    if len(worst) < needed or Loss(tuple(stretch), ()).share < window.min_loss_share:
        return None
    first, *rest = reversed(stretch)
    if rest:  # the stall began somewhere inside its first interval
        first = first._replace(span_s=min(first.span_s, first.lost_s / Loss(tuple(rest), ()).share))
    return Loss((first, *rest), tuple(reversed(worst)))
