"""Finds the rank of a live job that failed first, and tells a failure from a cancel."""

import math
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stallwatch.analyzers.pauses.progress import looks_at
from stallwatch.analyzers.queries.jobs import label
from stallwatch.analyzers.window import Window
from stallwatch.samples import Exits, Job, JobExits, Jobs, RankExit
from stallwatch.util.stacks import ranks_text

# A cancel reaches all ranks within this time.
TOGETHER_S = 0.5
# A rank that has left its process group first gets this long to exit.
EXITING_S = 3.0
# A request to end still counts after so long.
REQUEST_S = 120.0


@dataclass(frozen=True)
class Crash:
    """Holds the first failure in one run of a job's ranks."""

    job: Job
    first: RankExit
    ranks: Sequence[RankExit]
    unix_time: float

    @property
    def who(self) -> str:
        return f"{name_exits([self.first])} of {label(self.job).replace('Job', 'job', 1).replace('Pod', 'pod', 1)}"

    @property
    def numbers(self) -> tuple[int, ...]:
        return () if self.first.rank is None else (self.first.rank,)


def name_exits(ranks: Sequence[RankExit]) -> str:
    return ranks_text([one.rank for one in ranks], [one.pid for one in ranks])


def left_at(rank: RankExit) -> float:
    return rank.left or rank.ended or math.inf


def was_asked(rank: RankExit) -> bool:
    return bool(rank.asked and 0 <= left_at(rank) - rank.asked.at <= REQUEST_S)


def _is_cancel(exits: JobExits, job: Job, first: RankExit, ranks: Sequence[RankExit]) -> bool:
    """Tells whether the whole job was asked to end, as by Ctrl-C, a cancel or a time limit."""
    launcher, asked, ended = exits.launcher_asked, first.asked, first.crashed or first.ended or left_at(first)
    if launcher and 0 <= (left_at(first) if launcher.from_job else ended + TOGETHER_S) - launcher.at <= REQUEST_S:
        return True
    # A rank may have left its group long before, to save. It then died of the request, and no other went first.
    was_running = (
        asked and first.signal and all((one.ended or ended) >= asked.at or not one.has_failed for one in ranks)
    )
    if not (asked and (was_asked(first) or was_running)):
        return first.signal == signal.SIGINT
    has_peers = job.collective or (job.world_size or 1) > 1
    others = [one for one in ranks if one is not first and (one.ended or ended) > asked.at]
    if not others or (asked.from_job and not has_peers):  # the latter is a sweep that stops one trial
        return asked.signal != signal.SIGKILL or asked.from_job or not has_peers
    requests = (one.asked for one in others)
    return all(one and one.at <= asked.at + TOGETHER_S and one.from_job == asked.from_job for one in requests)


def _first_failure(ranks: Sequence[RankExit], now: float) -> RankExit | None:
    """Returns the rank that failed first, once that is sure. Its peers fail or are ended only after it has left."""
    first = min((one for one in ranks if one.has_failed), key=left_at)
    if now < left_at(first) + TOGETHER_S:
        return None
    earlier = sorted((one for one in ranks if 0 < left_at(first) - left_at(one) < 10 * EXITING_S), key=left_at)
    if any(not one.ended and now - left_at(one) < EXITING_S for one in earlier):
        return None
    # One that ended well has still failed the others, if they went on to a collective that it never called.
    early = (one for one in earlier if one.ended and 0 < (one.collectives or 0) < (first.collectives or 0))
    return first if first.signal not in (0, signal.SIGABRT) else next(early, first)


def _runs(ranks: Sequence[RankExit]) -> Iterator[list[RankExit]]:
    """Splits a job's ranks by when they ran, as after a restart, and yields the runs in which one failed."""
    rest = list(ranks)
    while failed := [one for one in rest if one.has_failed]:
        first = min(failed, key=left_at)
        ended = max(first.ended or math.inf, first.seen)
        yield [one for one in rest if one is first or (one.seen <= ended and (one.ended or ended) >= first.seen)]
        rest = [one for one in rest if one.seen > ended]


def crashes(window: Window) -> list[Crash]:
    """Returns the first failure of each job that has had one lately, and was not asked to end."""

    def find() -> Iterator[Crash]:
        sample = window.latest(Exits)
        for exits in sample.jobs if sample else ():
            past = (job for one in reversed(window.series(Jobs)) for job in one.jobs if job.id == exits.id)
            pids = {rank.pid for rank in exits.ranks}
            job = next((job for job in past if any(rank.pid in pids for rank in job.ranks)), None)
            for ranks in _runs(exits.ranks) if job else ():
                assert job and sample
                first = _first_failure(ranks, sample.clock)
                # Any script may import a framework and exit with an error.
                is_rank = first and (first.signal or first.has_stepped or job.collective or (job.world_size or 1) > 1)
                if first and is_rank and (first.out_of_memory or not _is_cancel(exits, job, first, ranks)):
                    yield Crash(job, first, ranks, left_at(first) + sample.unix_offset_s)

    return window.per_tick("crashes", lambda: list(find()))


def waits_for_core_dump(window: Window, job: Job) -> bool:
    """Tells whether a job's last snapshot shows it held up by the core dump of a rank whose crash is reported."""
    dumping = {rank.pid for crash in crashes(window) for rank in crash.ranks if rank.dumps_core}
    return any(rank.pid in dumping for _, pause in looks_at(window, job.id)[:1] for rank in pause.ranks)
