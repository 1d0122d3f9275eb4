"""Takes snapshots of a server's processes while its requests wait with no progress. An idle server is not read."""

from concurrent import futures

from msgspec.structs import replace

from stallwatch.probes.hangs.silence import Silence
from stallwatch.probes.hangs.snapshots import JobReader, Snapshot
from stallwatch.probes.probe import Context
from stallwatch.samples import Job, JobPause, Rank

LEAST_PAUSE_S = 4.0
# Snapshots are this share of the pause apart, within the bounds.
LOOK_SHARE, SHORTEST_LOOK_S, LONGEST_LOOK_S = 1 / 10, 2.5, 15.0
STUCK_S = 10.0
MAX_PROCESSES = 32


def _processes(job: Job) -> list[Rank]:
    """Returns the job's processes, each as a rank, so that all of its threads are read. Any may be the engine."""
    ranks = {rank.pid: rank for rank in job.ranks}
    return [*job.ranks, *(Rank(pid=pid, tid=pid, name="") for pid in job.pids if pid not in ranks)][:MAX_PROCESSES]


class WatchedServer:
    """Follows one server. Its owner updates `silence` on each tick."""

    def __init__(self, context: Context, now: float) -> None:
        self._context, self.silence = context, Silence(now)
        self.reading: futures.Future[Snapshot] | None = None
        self._reader: JobReader | None = None
        self._reading_for: float | None = None
        self._looked_at = 0.0

    def _stopped_s(self, now: float) -> float:
        return 0.0 if self.silence.since is None else now - self.silence.since

    def look(self, job: Job, now: float) -> None:
        """Starts a snapshot if one is due."""
        stopped_s = self._stopped_s(now)
        interval_s = min(LONGEST_LOOK_S, max(SHORTEST_LOOK_S, LOOK_SHARE * stopped_s))
        if stopped_s < LEAST_PAUSE_S or self.reading or now < self._looked_at + interval_s:
            return
        if self._reader is None or self._reading_for != self.silence.since:
            self._reader = JobReader(self._context, of_server=True)
        self.reading = self._reader.start(_processes(job), job.pids, {})
        self._looked_at, self._reading_for = now, self.silence.since

    def describe(self, job: Job, now: float) -> JobPause | None:
        """Returns the server's pause, with the snapshot that has been finished since the last tick."""
        snapshot = None
        if self.reading and self.reading.done():
            done, self.reading = self.reading, None
            snapshot = done.result() if self._reading_for == self.silence.since else None
        if (stopped_s := self._stopped_s(now)) < LEAST_PAUSE_S:
            return None
        pause = JobPause(id=job.id, stopped_s=round(stopped_s, 2), requests=self.silence.describe())
        if snapshot:
            return replace(pause, **snapshot._asdict())
        is_stuck = self.reading and now - self._looked_at > STUCK_S
        return replace(pause, reason="reading its threads hangs too") if is_stuck else pause
