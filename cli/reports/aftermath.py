"""Finds out what has become of a period since: how far the history reaches, and which jobs and processes have ended."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from stallwatch.daemon.history.reader import History
from stallwatch.daemon.history.storefile import Damaged
from stallwatch.probes.host import Host
from stallwatch.probes.system.identity import boot_id
from stallwatch.samples import Jobs
from stallwatch.schema.history import VerdictSpan
from stallwatch.schema.verdicts import Answer, Verdict, iso_time, unix_time

# A process's start is known only to the second, and moves when the clock is adjusted.
START_ERROR_S = 2.0


def _has_run_since(pid: int, moment: float) -> bool:
    """Tells whether a process of this node is there now, and already was at that time."""
    import psutil  # only a report on the node itself needs it

    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= moment + START_ERROR_S
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


@dataclass(frozen=True)
class Aftermath:
    """Holds the state of a node at the latest time that is known."""

    time: float
    jobs: dict[str, tuple[int, ...]] | None = None
    """The processes of each job that still ran. None if that is unknown."""
    is_this_boot: bool = False
    """The history is of the running kernel, so its processes can be looked up."""

    def has_job_ended(self, job: str | None) -> bool:
        return job is not None and self.jobs is not None and job not in self.jobs

    def has_process_ended(self, pid: int) -> bool:
        """Tells whether a process is gone by now, or its PID is a newer one's. Elsewhere than on its node, none is."""
        return self.is_this_boot and not _has_run_since(pid, self.time)

    def is_job_gone(self, job: str | None) -> bool:
        """Tells whether a job has ended, or none of its processes can be found now, as from within a container."""
        pids: Collection[int] = (self.jobs or {}).get(job or "", ())
        return self.has_job_ended(job) or (bool(pids) and all(map(self.has_process_ended, pids)))

    def settled(self, verdict: Verdict, span: VerdictSpan | None) -> Verdict:
        """Closes a stall whose job has ended. The daemon would do so only some seconds later, if it still runs."""
        if verdict.state == "closed" or not verdict.lost or not self.has_job_ended(verdict.job):
            return verdict
        since, last = unix_time(verdict.since), span.last_time if span else self.time
        return replace(verdict, state="closed", until=iso_time(max(since, last)))


def read_aftermath(history: History, answer: Answer, boot: str | None = None) -> Aftermath:
    """Returns the state at the end of a history. The jobs of `answer` may still run though nobody watches them.

    `boot` is the id of its last boot, where redaction has replaced that.
    """
    last, jobs = history.segments[-1], None
    with suppress(Damaged):
        ticks = history.ticks(last) if last.detail_bytes else []
        samples = (one for tick in reversed(ticks) for one in (*tick.frame.samples, *tick.carried))
        if latest := next((one for one in samples if isinstance(one, Jobs)), None):
            jobs = {job.id: job.pids for job in latest.jobs}
        elif (part := history.part(last)) and part.digest and part.digest.answer.signals.jobs is not None:
            jobs = dict(part.digest.members)
    is_this_boot = bool(last.boot) and (boot or last.boot) == boot_id(Host())
    if is_this_boot and jobs is not None:
        last_seen = {one.job: unix_time(one.until or one.since) for one in answer.verdicts}
        for job in (one for one in answer.signals.jobs or () if one.id in last_seen and one.id not in jobs):
            if alive := tuple(rank.pid for rank in job.ranks if _has_run_since(rank.pid, last_seen[job.id])):
                jobs[job.id] = alive
    return Aftermath(last.last_time, jobs, is_this_boot)
