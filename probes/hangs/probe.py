"""Gives the `Pauses` sample: snapshots of the threads of each job that has stopped making steps, or answering.

It reads `/proc/PID/task` and the memory of the ranks, and counts their collectives with `collectives.bpf.c`.
"""

import time
from collections import Counter
from concurrent import futures

from msgspec.structs import replace

from stallwatch.probes.hangs.collectives import Collectives
from stallwatch.probes.hangs.servers import STUCK_S, WatchedServer
from stallwatch.probes.hangs.snapshots import JobReader, Snapshot
from stallwatch.probes.hangs.throughput import Throughput
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.samples import Job, JobPause, Jobs, Pauses, Rank, RankSteps, Steps, ThreadState
from stallwatch.samples.requests import Requests, ServerMetrics

# A job pauses once it has made no progress for this time, and for so many of its steps.
LEAST_PAUSE_S, LEAST_PAUSE_STEPS = 2.0, 2.0
# Snapshots are this share of the pause apart, within the bounds. A lone process that never stepped gets the rarest.
LOOK_SHARE, SHORTEST_LOOK_S, LONGEST_LOOK_S, IDLE_LOOK_S = 1 / 15, 1.5, 15.0, 25.0
# Such a process is not looked at while it runs for this share of the time.
RUNNING_SHARE = 0.02
POLLING_SHARE = 0.1
WAIT_S = 0.3


def has_peers(job: Job) -> bool:
    return job.collective or job.gpus > 1 or (job.world_size or 0) > 1


class _WatchedJob:
    """Follows one job's progress, and takes snapshots of it while it makes none."""

    def __init__(self, context: Context, now: float) -> None:
        self._context, self._collectives = context, context.shared(Collectives)
        self.ranks: dict[int, Rank] = {}
        """Its ranks as they last made steps. Once they idle, others may be taken for its ranks."""
        self._step_s: float | None = None
        self._steppers: dict[int, int] = {}
        self._moved_at, self._has_moved, self._looked_at = now, False, 0.0
        self._reader: JobReader | None = None
        self.reading: futures.Future[Snapshot] | None = None
        self._reading_for, self._throughput = 0.0, Throughput(context)
        self.polling: set[int] = set()
        """The ranks that woke now and then before the last snapshot, and did little else."""

    def update(self, job: Job, steps: tuple[RankSteps, ...], now: float) -> None:
        """Notes the job's progress, and starts a snapshot if one is due."""
        ranks, stepping = {rank.pid: rank for rank in _main_launch(job)}, [one for one in steps if one.counted_by]
        if self._step_s is not None and not any(pid in job.pids for pid in self.ranks):  # it has been restarted
            self._step_s, self._moved_at, self._reader = None, now, None
        kept = {pid: rank for pid, rank in self.ranks.items() if pid in job.pids and self._step_s is not None}
        is_stepping = any(one.runs for one in stepping)
        self.ranks = ranks if is_stepping or not kept else (ranks if has_peers(job) else {}) | kept
        self._steppers = {one.pid: one.tid or one.pid for one in stepping} or self._steppers
        moments = [at for pid in self.ranks if (at := self._collectives.called_at(pid))]
        for one in stepping:
            if run := one.runs[-1] if one.runs else one.last:
                self._step_s = one.recent.mean_s if one.recent else run.training_s / max(1, run.count)
                moments.append(run.end)
        if not (self._step_s or has_peers(job) or _is_asleep(job)):
            moments.append(now)
        if moments and (max(moments) > self._moved_at or not self._has_moved):
            self._moved_at, self._has_moved, self._reader = max(moments), True, None
        if self._is_paused(now) and self.reading is None and now >= self._looked_at + self._interval_s(job, now):
            self._look(job, now, has_marks=self._step_s is not None or bool(moments))

    def _look(self, job: Job, now: float, *, has_marks: bool) -> None:
        """Starts a snapshot. A job with no marks, which are steps or collectives, may show its progress otherwise."""
        self._looked_at = now
        if not has_marks and self._throughput.shows_work(self.ranks.values(), now):
            self._moved_at, self._has_moved, self._reader = now, True, None
            return
        self._reader = self._reader or JobReader(self._context, reads_all_threads=has_marks)
        self.reading = self._reader.start(list(self.ranks.values()), job.pids, self._steppers)
        self._reading_for = self._moved_at

    def _is_paused(self, now: float) -> bool:
        least_s = max(LEAST_PAUSE_S, LEAST_PAUSE_STEPS * (self._step_s or 0.0)) if self._has_moved else 0.0
        return bool(self.ranks) and now - self._moved_at >= least_s

    def _interval_s(self, job: Job, now: float) -> float:
        longest_s = LONGEST_LOOK_S if self._step_s or has_peers(job) else IDLE_LOOK_S
        return min(longest_s, max(SHORTEST_LOOK_S, LOOK_SHARE * (now - self._moved_at)))

    def describe(self, job: Job, now: float) -> JobPause | None:
        """Returns the job's pause, with the snapshot that has been finished since the last tick."""
        snapshot = None
        if self.reading and self.reading.done():
            done, self.reading = self.reading, None
            snapshot = done.result() if self._reading_for == self._moved_at else None
        if not self._is_paused(now):
            self.polling = set()
            return None
        pause = JobPause(id=job.id, stopped_s=round(now - self._moved_at, 2), step_s=self._step_s)
        if snapshot is None:
            is_stuck = self.reading and now - self._looked_at > STUCK_S
            return replace(pause, reason="reading its threads hangs too") if is_stuck else pause
        counts, span_s = self._collectives, snapshot.span_s or 0.0
        ranks = (
            replace(one, calls=counts.calls(one.pid), made_tensors=counts.tensor_made_at(one.pid) > now - span_s)
            for one in snapshot.ranks
        )
        self.polling = {one.pid for one in snapshot.ranks if self._step_s and _polls(one.threads[0], span_s)}
        return replace(pause, **snapshot._replace(ranks=tuple(ranks))._asdict())


def _main_launch(job: Job) -> list[Rank]:
    """Returns the ranks of a job's largest launch. A Slurm job or a pod may hold others, such as a server."""
    if all(rank.launcher is None for rank in job.ranks):
        return list(job.ranks)
    largest = Counter(rank.launcher for rank in job.ranks).most_common(1)
    return [rank for rank in job.ranks if rank.launcher == largest[0][0]]


def _polls(thread: ThreadState, span_s: float) -> bool:
    return thread.wakeups > 0 and thread.running_s < POLLING_SHARE * span_s and thread.doing != "gil"


def _is_asleep(job: Job) -> bool:
    return all(not rank.ledger or rank.ledger.running_s < RUNNING_SHARE * rank.ledger.wall_s for rank in job.ranks)


class PausesProbe(Probe):
    """Watches each server, and each job that uses a framework or an accelerator. It reads none that makes progress."""

    name = "pauses"
    yields = Pauses
    needs = (Jobs, Steps, Requests, ServerMetrics)
    loader = "procfs"
    deadline_s = 2.0  # the tick that meets the first job loads the program

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if not context.host.live:
            raise Unavailable("a copied tree has no stacks", "run stallwatch on the node itself")
        self._collectives = context.shared(Collectives)
        self._jobs: dict[str, _WatchedJob] = {}
        self._servers: dict[str, WatchedServer] = {}
        self._requests: Requests | None = None
        self._scraped: ServerMetrics | None = None

    def _follow_servers(self, span_s: float, now: float) -> list[Job]:
        """Passes on this tick's requests, and returns the servers. With no new sample, their silence is unknown."""
        sample, scraped = self.latest(Requests), self.latest(ServerMetrics)
        requests = {one.id: one for one in sample.jobs} if sample and sample is not self._requests else {}
        readings = {one.job: one for one in scraped.servers} if scraped and scraped is not self._scraped else {}
        self._requests, self._scraped = sample, scraped
        jobs = [job for job in self.jobs if job.id in requests or job.id in self._servers]
        self._servers = {job.id: self._servers.get(job.id) or WatchedServer(self.context, now) for job in jobs}
        for job in jobs:
            self._servers[job.id].update(requests.get(job.id), readings.get(job.id), span_s, now)
        return jobs

    def read(self, span_s: float | None) -> Pauses:
        now, steps = time.monotonic(), self.latest(Steps)
        servers = self._follow_servers(span_s or 0.0, now)
        jobs = [job for job in self.jobs if job.has_framework or job.gpus or job.id in self._jobs]
        jobs = [job for job in jobs if job.id not in self._servers]
        ranks = [rank for job in jobs if has_peers(job) for rank in job.ranks]
        on_gpus = {rank.pid for rank in ranks if rank.accelerators}
        self._collectives.update({rank.pid for rank in ranks}, on_gpus, span_s or 0.0)
        self._jobs = {job.id: self._jobs.get(job.id) or _WatchedJob(self.context, now) for job in jobs}
        steps_of = {one.id: one.ranks for one in steps.jobs} if steps else {}
        watchers: dict[str, _WatchedJob | WatchedServer] = {**self._jobs, **self._servers}
        under_way = {watched.reading for watched in watchers.values()}
        for job in jobs:
            self._jobs[job.id].update(job, steps_of.get(job.id, ()), now)
        for job in servers:
            self._servers[job.id].look(job, now)
        if begun := [one.reading for one in watchers.values() if one.reading and one.reading not in under_way]:
            futures.wait(begun, WAIT_S)
        pauses = [watchers[job.id].describe(job, now) for job in (*jobs, *servers)]
        self._collectives.watch_tensors({pid for watched in self._jobs.values() for pid in watched.polling})
        return Pauses(source="/proc/PID/task", jobs=tuple(filter(None, pauses)))

    def close(self) -> None:
        self._collectives.close()
