"""Gives a job's ledgers interval by interval. A server's time is only that in which it has requests in flight."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from msgspec import Struct

from stallwatch.analyzers import in_flight
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, Jobs, Ledger, Loader, Rank


class ThreadInterval(Struct, frozen=True, gc=False):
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


def job_history(window: Window, job: Job) -> Iterator[list[ThreadInterval]]:
    """Yields the critical threads of each of the job's measured intervals, latest first."""
    serves = in_flight.is_server(window, job.id)
    key = "intervals", job.id, serves
    for sample in reversed(window.series(Jobs)):
        if not (threads := window.per_sample(sample, key, partial(_critical_threads, window, sample, job.id, serves))):
            return
        yield threads


def _critical_threads(window: Window, sample: Jobs, job_id: str, serves: bool) -> list[ThreadInterval]:
    for job in sample.jobs:
        if job.id == job_id:
            threads = [ThreadInterval(sample.clock, job, rank, rank.ledger) for rank in job.ranks if rank.ledger]
            return _in_flight(window, threads) if serves and threads else threads
    return []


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


def by_launch(threads: list[ThreadInterval]) -> list[list[ThreadInterval]]:
    """Splits a job's ranks into those that work together. A Slurm job or a pod may hold several launches."""
    launches: dict[int | None, list[ThreadInterval]] = {}
    for thread in threads:
        launches.setdefault(thread.rank.launcher, []).append(thread)
    return list(launches.values())
