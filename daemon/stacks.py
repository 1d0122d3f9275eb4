"""Takes the stacks of jobs for a client that asks for them now."""

from collections.abc import Sequence
from concurrent.futures import Future

from stallwatch.analyzers.pauses.progress import pids_waiting_for_gpu
from stallwatch.analyzers.window import Window
from stallwatch.probes.hangs.snapshots import JobReader, Snapshot
from stallwatch.probes.probe import Context
from stallwatch.samples import Job
from stallwatch.schema.stacks import JobStacks
from stallwatch.util.stacks import stacks_of

MAX_JOBS = 32
HANGS = "reading its threads hangs"


class StackReader:
    """Reads the threads of jobs, each on a thread of its own. A job whose reading hangs gets no second one."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._readings: dict[str, Future[Snapshot]] = {}

    def start(self, jobs: Sequence[Job]) -> list[tuple[Job, Future[Snapshot]]]:
        self._readings = {job_id: one for job_id, one in self._readings.items() if not one.done()}
        for job in jobs[:MAX_JOBS]:
            if job.id not in self._readings:
                self._readings[job.id] = JobReader(self._context).start(job.ranks, job.pids, {})
        return [(job, self._readings[job.id]) for job in jobs[:MAX_JOBS]]


def job_stacks(job: Job, reading: Future[Snapshot], window: Window) -> JobStacks:
    if not reading.done():
        return JobStacks(id=job.id, name=job.name, reason=HANGS)
    snapshot = reading.result()
    groups = stacks_of(snapshot.ranks, pids_waiting_for_gpu(window, job.id))
    return JobStacks(id=job.id, name=job.name, groups=groups, reason=snapshot.reason)
