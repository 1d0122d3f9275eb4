"""Takes snapshots of a server's processes while its requests wait with no progress. An idle server is not read."""

from collections.abc import Sequence
from concurrent import futures

from msgspec.structs import replace

from stallwatch.probes.hangs.silence import Silence
from stallwatch.probes.hangs.snapshots import JobReader, Snapshot
from stallwatch.probes.probe import Context
from stallwatch.samples import Job, JobPause, Rank
from stallwatch.samples.requests import JobRequests, ServerReading, SilentWorker

LEAST_PAUSE_S = 4.0
# Snapshots are this share of the pause apart, within the bounds.
LOOK_SHARE, SHORTEST_LOOK_S, LONGEST_LOOK_S = 1 / 10, 2.5, 15.0
STUCK_S = 10.0
MAX_PROCESSES = 32


def _processes(job: Job, only: Sequence[int]) -> list[Rank]:
    """Returns the job's processes, or `only` these, each as a rank, so that all of its threads are read."""
    ranks = {rank.pid: rank for rank in job.ranks}
    pids = only or list(dict.fromkeys((*ranks, *job.pids)))[:MAX_PROCESSES]
    return [ranks.get(pid) or Rank(pid=pid, tid=pid, name="") for pid in pids]


class WatchedServer:
    """Follows one server, and looks at all of it while it is silent, or at the workers that are."""

    def __init__(self, context: Context, now: float) -> None:
        self._context, self._silence = context, Silence(now)
        self.reading: futures.Future[Snapshot] | None = None
        self._reader: JobReader | None = None
        self._reading_for: object = None
        self._looked_at = 0.0
        self._workers, self._silent = tuple[int, ...](), tuple[SilentWorker, ...]()

    def update(self, requests: JobRequests | None, reading: ServerReading | None, span_s: float, now: float) -> None:
        """Takes one tick. With no `requests`, the server's silence is unknown."""
        if requests and span_s:
            self._silence.update(requests, reading, span_s, now)
            self._workers, self._silent = requests.workers, requests.silent_workers[:MAX_PROCESSES]
        else:
            self._silence.since, self._silent = None, ()

    @property
    def _subject(self) -> object:
        """Returns what identifies the present series of snapshots."""
        return "workers" if self._silent else self._silence.since

    def _stopped_s(self, now: float) -> float:
        if self._silent:
            return min(worker.silent_s for worker in self._silent)
        return 0.0 if self._silence.since is None else now - self._silence.since

    def look(self, job: Job, now: float) -> None:
        """Starts a snapshot if one is due."""
        stopped_s = self._stopped_s(now)
        interval_s = min(LONGEST_LOOK_S, max(SHORTEST_LOOK_S, LOOK_SHARE * stopped_s))
        if stopped_s < LEAST_PAUSE_S or self.reading or now < self._looked_at + interval_s:
            return
        if self._reader is None or self._reading_for != self._subject:
            self._reader = JobReader(self._context, of_server=True)
        silent = [worker.pid for worker in self._silent]
        # One worker may have started the others. Their work is none of its own.
        pids = [pid for pid in job.pids if not (silent and pid in self._workers)]
        self.reading = self._reader.start(_processes(job, silent), pids, {})
        self._looked_at, self._reading_for = now, self._subject

    def describe(self, job: Job, now: float) -> JobPause | None:
        """Returns the server's pause, with the snapshot that has been finished since the last tick."""
        snapshot = None
        if self.reading and self.reading.done():
            done, self.reading = self.reading, None
            snapshot = done.result() if self._reading_for == self._subject else None
        if (stopped_s := self._stopped_s(now)) < LEAST_PAUSE_S:
            self._reading_for = None
            return None
        pause = JobPause(
            id=job.id,
            stopped_s=round(stopped_s, 2),
            requests=self._silence.describe(),
            workers=len(self._workers),
            silent_workers=self._silent,
        )
        if snapshot:
            return replace(pause, **snapshot._asdict())
        is_stuck = self.reading and now - self._looked_at > STUCK_S
        return replace(pause, reason="reading its threads hangs too") if is_stuck else pause
