"""Learns the servers' baselines again from the history, so that they outlast a restart of the daemon."""

from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.analyzers.serving.course import Course
from stallwatch.analyzers.serving.servers import course_of, servers_of
from stallwatch.analyzers.serving.totals import totals_of
from stallwatch.daemon.history.reader import History
from stallwatch.daemon.history.store import Store
from stallwatch.daemon.history.storefile import Damaged
from stallwatch.samples import Frame, Job, Jobs
from stallwatch.samples.requests import Requests

# A segment is up to a minute. A baseline from longer ago may be of another load, or of another process with that PID.
SEGMENTS, MAX_AGE_S = 10, 3600.0
# A server is known again only from its next request. It gets its baseline if that comes within this time.
WAIT_S = 3600.0


@dataclass
class PastServer:
    """Holds what the history teaches of one server."""

    course: Course = field(default_factory=Course)
    pids: frozenset[int] = frozenset()
    """Its ranks when it was last seen."""

    def runs_in(self, job: Job) -> bool:
        """Tells whether a job still has this server. A cgroup, a Slurm job or a pod keeps its id for the next one."""
        return not self.pids.isdisjoint(job.pids)


Courses = dict[tuple[str, tuple[int, ...]], PastServer]
"""By a server's job and ports."""


def past_courses(history: History, own_runs: Collection[int], now: Frame) -> Courses:
    """Returns what the last minutes of earlier runs in this boot teach of each server."""
    courses: Courses = {}
    for segment in [one for one in history.segments if one.run not in own_runs and one.detail_bytes][-SEGMENTS:]:
        with suppress(Damaged):
            for tick in history.ticks(segment):
                if tick.frame.boot_id != now.boot_id or tick.frame.clock < now.clock - MAX_AGE_S:
                    break
                _add_tick(courses, tick.frame, {one.job for one in tick.verdicts if one.lost and one.state == "open"})
    return courses


def _add_tick(courses: Courses, frame: Frame, stalled: Collection[str | None]) -> None:
    jobs = {job.id: job for sample in frame.samples if isinstance(sample, Jobs) for job in sample.jobs}
    for sample in (one for one in frame.samples if isinstance(one, Requests)):
        for server in sample.jobs:
            if sample.span_s and not server.reason and (job := jobs.get(server.id)):
                past = courses.get(key := (server.id, server.ports))
                if not (past and past.runs_in(job)):
                    past = courses[key] = PastServer()
                past.pids = frozenset(rank.pid for rank in job.ranks)
                past.course.add(totals_of(sample.clock, sample.span_s, server), is_stalled=server.id in stalled)


class ServerBaselines:
    """Reads the history once, when the first server appears, and gives each server its earlier baseline."""

    def __init__(self, store: Store | None) -> None:
        self._unread = store
        self._reading: Future[Courses] | None = None
        self._read_at = 0.0

    def update(self, engine: Engine, frame: Frame) -> None:
        if not ((self._unread or self._reading) and (servers := servers_of(engine.window))):
            return
        if store := self._unread:
            self._unread, self._reading = None, store.read(partial(past_courses, own_runs=store.own_runs, now=frame))
            self._read_at = frame.clock
        if not (self._reading and self._reading.done()):
            return
        is_usable = not self._reading.exception() and frame.clock < self._read_at + WAIT_S
        earlier = self._reading.result() if is_usable else {}
        for job in current_jobs(engine.window):
            past = earlier.pop((job.id, servers[job.id].ports), None) if job.id in servers else None
            if past and past.runs_in(job) and (own := course_of(engine.window, job.id)):
                own.resume(past.course)
        if not earlier:
            self._reading = None
