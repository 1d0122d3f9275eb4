"""Learns the servers' baselines again from the history, so that they outlast a restart of the daemon."""

from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.serving.course import Course
from stallwatch.analyzers.serving.servers import course_of, servers_of
from stallwatch.analyzers.serving.totals import totals_of
from stallwatch.daemon.history.reader import History
from stallwatch.daemon.history.store import Store
from stallwatch.daemon.history.storefile import Damaged
from stallwatch.samples import Frame
from stallwatch.samples.requests import Requests

# A segment is up to a minute. A baseline from longer ago may be of another load, or of another process with that PID.
SEGMENTS, MAX_AGE_S = 10, 3600.0
# A server is known again only from its next request. It gets its baseline if that comes within this time.
WAIT_S = 3600.0

Courses = dict[tuple[str, tuple[int, ...]], Course]
"""By a server's job and ports."""


def past_courses(history: History, own_runs: Collection[int], now: Frame) -> Courses:
    """Returns what the last minutes of earlier runs in this boot teach of each server."""
    courses: Courses = {}
    for segment in [one for one in history.segments if one.run not in own_runs and one.detail_bytes][-SEGMENTS:]:
        with suppress(Damaged):
            for tick in history.ticks(segment):
                if tick.frame.boot_id != now.boot_id or tick.frame.clock < now.clock - MAX_AGE_S:
                    break
                stalled = {one.job for one in tick.verdicts if one.lost and one.state == "open"}
                for sample in (one for one in tick.frame.samples if isinstance(one, Requests)):
                    for server in sample.jobs:
                        if sample.span_s and not server.reason:
                            course = courses.setdefault((server.id, server.ports), Course())
                            course.add(totals_of(sample.clock, sample.span_s, server), is_stalled=server.id in stalled)
    return courses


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
        for server in servers.values():
            if (past := earlier.pop((server.id, server.ports), None)) and (own := course_of(engine.window, server.id)):
                own.resume(past)
        if not earlier:
            self._reading = None
