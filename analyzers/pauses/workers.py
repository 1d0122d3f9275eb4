"""Finds the workers that hang in a server whose other workers go on, for the case `job-hang`.

A silent worker may only wait for an engine in another process, or hold long polls. So the number of its requests
proves nothing, and one of its own threads has to be stuck.
"""

from msgspec.structs import replace

from stallwatch.analyzers.case import CannotTell, Finding, fact
from stallwatch.analyzers.loss import steady_loss
from stallwatch.analyzers.pauses.progress import Look, looks_at, waits_for_gpu
from stallwatch.analyzers.pauses.ranks import PATIENT_S, place_of
from stallwatch.analyzers.pauses.remedies import remedy_for_wait
from stallwatch.analyzers.pauses.server_work import engine_of, is_at_rest, stopped_with
from stallwatch.analyzers.pauses.servers import (
    PATIENCE,
    SOURCE,
    engine_text,
    follow,
    is_plainly_stuck,
    note_hang,
    unanswered_text,
)
from stallwatch.analyzers.queries.jobs import label
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, JobPause, Pauses, ThreadState
from stallwatch.samples.pauses import Unanswered
from stallwatch.samples.requests import SilentWorker
from stallwatch.text import duration
from stallwatch.util.stacks import stacks_of


def _looks_at(window: Window, job: Job, worker: SilentWorker) -> list[tuple[float, JobPause]]:
    """Returns the snapshots of one worker's silence, the latest first, each as if it were a server of its own."""
    began, looks = window.require_latest(Pauses).clock - worker.silent_s, []
    for clock, look in looks_at(window, job.id):
        ranks = tuple(rank for rank in look.ranks if rank.pid == worker.pid)
        then = next((one for one in look.silent_workers if one.pid == worker.pid), None)
        if clock > began and ranks and then and look.requests:
            requests = replace(look.requests, waiting=then.waiting, arrivals=then.arrivals)
            looks.append((clock, replace(look, stopped_s=then.silent_s, ranks=ranks, requests=requests)))
    return looks


def _patience_s(window: Window, looks: list[JobPause], requests: Unanswered, thread: ThreadState) -> float | None:
    """Returns after how long with no progress a worker hangs, or None if it may well only be waiting."""
    usual_s = PATIENCE * requests.slowest_s
    if thread.doing != "flush" and is_plainly_stuck(looks, requests, thread):
        return max(window.hang_s, min(PATIENT_S, usual_s))
    is_in_request = thread.own is not None and not is_at_rest(thread) and stopped_with(looks[0], thread)
    takes_requests = thread.tid == thread.pid and thread.doing != "debugger"
    return max(PATIENT_S, usual_s) if is_in_request and takes_requests else None


def judge_worker(
    window: Window, case: str, job: Job, pause: JobPause, worker: SilentWorker
) -> Finding | CannotTell | None:
    """Returns the hang of a worker that is silent, or why that cannot be told. None if it works or rests."""
    looks, subject = _looks_at(window, job, worker), f"PID {worker.pid}"
    state = follow(window, job, worker.silent_s, looks, worker.pid)
    waits = f"a worker of {label(job)} has been silent for {duration(worker.silent_s)}"
    if not (looks and (requests := looks[0][1].requests) and (found := engine_of(looks[0][1], state.usual_tids))):
        return (
            CannotTell(f"{waits}: {pause.reason}") if pause.reason else CannotTell(waits, "watch for 30 s", idle=True)
        )
    (clock, latest), (process, thread) = looks[0], found
    patience_s, quiet_s = _patience_s(window, [look for _, look in looks], requests, thread), clock - state.worked_at
    if patience_s is None or (state.worked_at > state.began and quiet_s < window.hang_s / 3):
        return None
    if state.idle_looks < 2 or (quiet_s < patience_s and not window.is_open(case, job.id, subject)):
        return CannotTell(f"{waits}, too short a time to tell", f"watch for {duration(patience_s)}", idle=True)
    note_hang(window, job)
    process = replace(process, threads=(thread, *(one for one in process.threads if one is not thread)))
    on_gpu, now = waits_for_gpu(window, Look(clock, latest, process)), window.require_latest(Pauses).clock
    return Finding(
        subject=subject,
        owner="job",
        job=job,
        loss=steady_loss(window, job, 1 / pause.workers, now if window.has_stall(job.id) else now - quiet_s),
        halts=True,
        of_one_worker=True,
        culprit=place_of(thread),
        what=f"One of the {pause.workers} workers of {label(job)} has made no progress for {duration(worker.silent_s)},"
        f" and {unanswered_text(worker.waiting)}. {engine_text(thread, on_gpu=on_gpu)}",
        evidence=(fact("no progress of any kind for", round(quiet_s), "s", SOURCE),),
        stacks=stacks_of([process]),
        remedy=f"{remedy_for_wait('driver' if on_gpu else thread.doing)} `kill -9 {worker.pid}` ends this worker"
        " alone, and gunicorn or uvicorn then starts another.",
        verify="No request times out.",
    )
