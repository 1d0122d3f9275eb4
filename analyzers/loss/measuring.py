"""Confirms a loss over several intervals, and caps it by how long the job's GPUs were idle."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice, takewhile
from typing import NamedTuple

from stallwatch.analyzers.gpu_idle import Overlap, awaits_burst, most_lost_share, overlap_of, read_idle_share
from stallwatch.analyzers.in_flight import is_server
from stallwatch.analyzers.loss.estimates import Estimator, Interval, Loss, LostSeconds, estimate_for_job, may_lose_now
from stallwatch.analyzers.loss.intervals import ThreadInterval, job_history
from stallwatch.analyzers.window import TooFewSamples, Window
from stallwatch.samples import Job, Jobs, Queues

_losing_jobs: ContextVar[list[str]] = ContextVar("losing_jobs")
_spared_jobs: ContextVar[Collection[str]] = ContextVar("spared_jobs", default=())

# A healthy server that is hardly busy loses small shares of that time again and again, though not this much.
LARGE_SHARE = 0.2


class Measurement(NamedTuple):
    """Holds a confirmed loss, if there is one, and whether the latest interval shows a loss, confirmed or not."""

    loss: Loss | None
    shows_loss: bool


@contextmanager
def watch_losses() -> Iterator[list[str]]:
    """Collects the ids of the jobs for which a measurement in the block shows a loss in the latest interval.

    The daemon shortens its ticks at the first sign of a loss, which is before any case returns a finding. Cases never
    read this list, so their outcomes do not depend on it.
    """
    token = _losing_jobs.set([])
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
        _losing_jobs.get([]).append(job.id)
    return measured.loss


def _overlap_with(window: Window, job: Job, estimate: Estimator) -> Overlap | None:
    """Returns what the latest bursts showed. A cause that was there before and during them is among their delays.

    That matters for one that makes no pause between launches, such as interrupts or a slow clock.
    """
    if (overlap := overlap_of(window, job)) is None:
        return None
    around: list[list[ThreadInterval]] = []
    for threads in job_history(window, job):  # back to the interval in which the burst began, and the one before it
        around = [*around[-1:], threads]
        if threads[0].clock <= overlap.began:
            break
    if not around or around[-1][0].clock - around[-1][0].ledger.wall_s > overlap.began:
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
    if not may_lose_now(window, job, lost_s):
        return None
    return measure_job(window, job, lambda threads: estimate_for_job(threads, lost_s, guesses), intervals)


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
