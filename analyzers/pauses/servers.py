"""Finds the servers that hang, for the case `job-hang`: requests wait, none gets on, and nothing is computed.

One silent request may be a long poll, or a long wait for a GPU. So it takes a thread that is plainly blocked, the
server's own word that its engine stands still, or several requests that have waited far longer than any before.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from msgspec.structs import replace

from stallwatch.analyzers.case import CannotTell, Finding, fact
from stallwatch.analyzers.loss import steady_loss
from stallwatch.analyzers.pauses.progress import Look, looks_at, waits_for_gpu
from stallwatch.analyzers.pauses.ranks import PATIENT_S, deed_text, place_of
from stallwatch.analyzers.pauses.remedies import remedy_for_wait
from stallwatch.analyzers.pauses.server_work import engine_of, has_worked, is_at_rest, is_blocked, stopped_with
from stallwatch.analyzers.queries.jobs import label
from stallwatch.analyzers.serving.servers import course_of
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, JobPause, Jobs, Pauses, RankSnapshot, ThreadState
from stallwatch.samples.pauses import Unanswered
from stallwatch.samples.requests import ServerReading
from stallwatch.text import count, duration
from stallwatch.util.stacks import stacks_of

SOURCE = "TCP sockets and /proc/PID/task"
# With no blocked thread, so many requests must wait, for this multiple of the slowest of at least so many before.
SEVERAL, PATIENCE, LEAST_ANSWERED = 2, 5.0, 10
RESTART = "stallwatch does not end the server: restart it. Let its liveness probe send a real request."
VERIFY = "`stallwatch top` shows requests that end."
# Its counter moves only when a batch ends.
COUNTS_BATCHES = ("Triton",)


@dataclass
class Silence:
    """Remembers a server's current pause, which may be longer than the window."""

    began: float
    usual_tids: set[int]
    worked_at: float
    judged_until: float = 0.0
    idle_looks: int = 0
    """The snapshots since `worked_at`."""


def follow(
    window: Window, job: Job, stopped_s: float, looks: list[tuple[float, JobPause]], worker: int | None = None
) -> Silence:
    """Returns the pause of a server, or of the worker with this PID, with its new snapshots judged."""
    began = window.require_latest(Pauses).clock - stopped_s
    latest = window.learnt(job.id, ("silence", worker), list[Silence])
    if not latest or began > latest[0].began + 2:
        before = (one for sample in window.series(Jobs) if sample.clock <= began + 1 for one in sample.jobs)
        last = next((one for one in reversed(list(before)) if one.id == job.id), job)
        latest[:] = [Silence(began, {rank.tid for rank in last.ranks}, began)]
    state = latest[0]
    for (clock, look), (_, earlier) in reversed(list(pairwise(looks))):
        if clock > state.judged_until and look.requests and earlier.requests:
            works = has_worked(window, clock, look, look.requests.arrivals - earlier.requests.arrivals)
            state.worked_at, state.idle_looks = (clock, 0) if works else (state.worked_at, state.idle_looks + 1)
            state.judged_until = clock
    return state


def is_plainly_stuck(looks: Sequence[JobPause], requests: Unanswered, engine: ThreadState) -> bool:
    """Tells whether the engine is blocked in both of the latest snapshots, or sleeps with no end in sight."""
    earlier = [one for look in looks[1:2] for rank in look.ranks for one in rank.threads if one.tid == engine.tid]
    if engine.doing == "sleep":
        is_endless = (engine.lasts_s or engine.ends_in_s or 0.0) > PATIENT_S and engine.own is not None
        return is_endless and bool(requests.answered) and stopped_with(looks[0], engine)
    is_bystander = engine.doing == "lock" and requests.answered and not stopped_with(looks[0], engine)
    return is_blocked(engine) and all(map(is_blocked, earlier)) and not is_bystander


def _patience_s(window: Window, requests: Unanswered, engine: ThreadState, *, is_stuck: bool) -> float | None:
    """Returns after how long with no progress the server hangs, or None if it may well only be waiting."""
    if is_stuck:
        return PATIENT_S if engine.doing == "flush" else window.hang_s
    if engine.doing == "debugger" or not (requests.engine_is_flat or requests.waiting >= SEVERAL):
        return None
    if requests.answered < LEAST_ANSWERED:  # it may be loading, and how long its requests take is unknown
        return PATIENT_S if requests.engine_is_flat or not is_at_rest(engine) else None
    is_one_sleep = engine.doing == "sleep" and not engine.wakeups and bool(engine.lasts_s or engine.ends_in_s)
    return max(window.hang_s, PATIENT_S * is_one_sleep, min(PATIENT_S, PATIENCE * requests.slowest_s))


def judge_server(
    window: Window, case: str, job: Job, pause: JobPause, requests: Unanswered
) -> Finding | CannotTell | None:
    """Returns the hang of a server that is silent, or why that cannot be told. None if it works."""
    looks = list(takewhile(lambda look: not look[1].silent_workers, looks_at(window, job.id)))
    state = follow(window, job, pause.stopped_s, looks)
    waits = f"{label(job)} has been silent for {duration(pause.stopped_s)}"
    if not looks or not (found := engine_of(looks[0][1], state.usual_tids)):
        reason = pause.reason or (looks[0][1].reason if looks else None)
        return CannotTell(f"{waits}: {reason}") if reason else CannotTell(waits, "watch for 30 s", idle=True)
    (clock, latest), engine = looks[0], found[1]
    process = replace(found[0], threads=(engine, *(one for one in found[0].threads if one is not engine)))
    on_gpu, quiet_s = waits_for_gpu(window, Look(clock, latest, process)), clock - state.worked_at
    if (state.worked_at > state.began and quiet_s < window.hang_s / 3) or not requests.waiting:
        return None
    is_stuck = not on_gpu and is_plainly_stuck([look for _, look in looks], requests, engine)
    if (patience_s := _patience_s(window, requests, engine, is_stuck=is_stuck)) is None:
        return CannotTell(f"{waits}, as in a long poll or a long request", "read `stallwatch stacks`", idle=True)
    if state.idle_looks < 2 or (quiet_s < patience_s and not window.is_open(case, job.id)):
        return CannotTell(f"{waits}, too short a time to tell", f"watch for {duration(patience_s)}", idle=True)
    note_hang(window, job)
    others = [rank for rank in latest.ranks if rank.pid != process.pid]
    return _finding(window, job, pause, requests, process, others, quiet_s, on_gpu=on_gpu)


def note_hang(window: Window, job: Job) -> None:
    """Keeps the requests that wait through a hang out of the server's latency."""
    if course := course_of(window, job.id):
        course.hung_at = window.require_latest(Pauses).clock


def unanswered_text(waiting: int) -> str:
    return f"{count(waiting, 'request')} {'is' if waiting == 1 else 'are'} unanswered"


def engine_text(engine: ThreadState, *, on_gpu: bool) -> str:
    """Says what the thread does that holds the requests up."""
    who = f"Its process {engine.pid} ({engine.name})" if engine.tid == engine.pid else f"Its thread {engine.name}"
    if on_gpu:
        return f"{who} waits for its GPU" + (f" in {place}" if (place := place_of(engine)) else "")
    if is_at_rest(engine) or not (engine.frames or is_blocked(engine)):
        return "None of its threads works on them"
    return f"{who} {deed_text(engine)}"


def _finding(
    window: Window,
    job: Job,
    pause: JobPause,
    requests: Unanswered,
    process: RankSnapshot,
    others: list[RankSnapshot],
    quiet_s: float,
    *,
    on_gpu: bool,
) -> Finding:
    now, engine = window.require_latest(Pauses).clock, process.threads[0]
    return Finding(
        subject="job",
        owner="job",
        job=job,
        # Another verdict has already been charged with the time so far.
        loss=steady_loss(window, job, 1.0, now if window.has_stall(job.id) else now - quiet_s),
        halts=True,
        culprit=None if is_at_rest(engine) else place_of(engine),
        what=f"{label(job)} has made no progress for {duration(pause.stopped_s)},"
        f" and {unanswered_text(requests.waiting)}. {engine_text(engine, on_gpu=on_gpu)}",
        evidence=(fact("no progress of any kind for", round(quiet_s), "s", SOURCE),),
        stacks=(*stacks_of([process]), *stacks_of(others)),
        remedy=f"{remedy_for_wait('driver' if on_gpu else engine.doing)} {RESTART}",
        verify=VERIFY,
    )


def judge_scrapes(window: Window, reading: ServerReading) -> Finding | CannotTell | None:
    """Judges a server by two saved scrapes of its metrics, which seldom say how far apart they are."""
    before = reading.earlier
    if before is None or reading.progress is None or reading.running is None:
        return CannotTell("the server's metrics do not show its progress", "add a second scrape, a minute later")
    if reading.progress or reading.finished or not (reading.running and before.running):
        return None
    if reading.server in COUNTS_BATCHES or (reading.span_s or window.hang_s) < window.hang_s:
        return CannotTell("nothing ended between the scrapes, as in a long request", "take them further apart")
    span = f"in the {duration(reading.span_s)} " if reading.span_s else ""
    running, waiting = round(reading.running), round(reading.waiting or 0)
    return Finding(
        subject="server",
        key=reading.source,
        owner="job",
        what=f"{reading.server} has made no progress {span}between two scrapes, with {count(running, 'request')}"
        " running" + (f" and {waiting} waiting" if waiting else ""),
        evidence=(fact("steps of its engine", 0, "", reading.source),),
        remedy=f"Take `py-spy dump` of its engine's process. {RESTART}",
        verify="Its count of generated tokens rises again.",
    )
