"""Finds the hangs of live jobs, for the cases `collective-hang` and `job-hang`."""

import math
from collections.abc import Callable, Sequence

from stallwatch.analyzers.case import CannotTell, Finding, Outcome, combine, fact
from stallwatch.analyzers.loss import steady_loss
from stallwatch.analyzers.pauses.blame import Blame, blame, is_hung, stop_text, stuck_text
from stallwatch.analyzers.pauses.crashes import waits_for_core_dump
from stallwatch.analyzers.pauses.progress import looks_at, pids_waiting_for_gpu
from stallwatch.analyzers.pauses.ranks import CANNOT_EXIT, pause_of, pause_signal
from stallwatch.analyzers.pauses.remedies import remedy_for_wait
from stallwatch.analyzers.pauses.servers import judge_server
from stallwatch.analyzers.pauses.workers import judge_worker
from stallwatch.analyzers.queries.jobs import NO_JOB, current_jobs, label
from stallwatch.analyzers.serving.servers import readings_of, servers_of
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, Jobs, Pauses
from stallwatch.schema.stacks import SURELY_STUCK, PauseSignal, RankPause
from stallwatch.schema.verdicts import Owner
from stallwatch.text import duration
from stallwatch.util.stacks import FOR_ITS_GPU, stacks_of

SOURCE = "/proc/PID/task"
# A job that has once gone on after a hang at the same place gets so many times as long there.
PATIENCE = 2.0
_RESTART = "stallwatch does not end the job: restart it from its last checkpoint."
REMEDIES = {
    "mismatch": "All ranks have to call the same collectives in the same order. Look for a branch that depends on the"
    f" rank, or on its data. {_RESTART}",
    "missing": f"Read that rank's output, and check the world size that the launcher was given. {_RESTART}",
    "fabric": "Check the network and the GPUs: `stallwatch fleet --job` names a port that has stopped or has errors."
    f" Also check that all ranks give the collective the same sizes. {_RESTART}",
    "elsewhere": "Ask all of its nodes with `stallwatch fleet --job`. This node cannot see whether a rank on another"
    " is stuck, or only saves a checkpoint.",
}
VERIFY = "`stallwatch top` shows steps again."


def remedy_for(found: Blame) -> str:
    if found.kind in REMEDIES:
        return REMEDIES[found.kind]
    rank = found.at_fault[0]
    wait = "gpu" if rank.what.startswith(FOR_ITS_GPU) else "exit" if rank.what.startswith(CANNOT_EXIT) else rank.doing
    return f"{remedy_for_wait(wait)} {_RESTART}"


def _ended_hangs(window: Window, job: Job) -> dict[str | None, tuple[float, float]]:
    """Returns, by the function at fault, when each of the job's hangs began and for how long it was seen."""
    return window.learnt(job.id, "hangs", dict[str | None, tuple[float, float]])


def since_hang_s(window: Window, job: Job) -> float:
    """Returns for how long a job has not been seen to hang. What was sampled before that tells only of the hang."""
    ends = [began + lasted_s for began, lasted_s in _ended_hangs(window, job).values()]
    return window.require_latest(Jobs).clock - max(ends) if ends else math.inf


def _finding(window: Window, job: Job, pause: PauseSignal, case: str, found: Blame) -> Finding | CannotTell:
    now = window.require_latest(Pauses).clock
    began, history = now - pause.stopped_s, _ended_hangs(window, job)
    function = found.at_fault[0].function if found.at_fault else None
    place = function or pause.ranks[0].function
    earlier, lasted_s = history.get(place, (began, 0.0))
    is_open = window.is_open(case, job.id)
    if not is_open and pause.has_stepped and began > earlier + lasted_s and pause.stopped_s < PATIENCE * lasted_s:
        return CannotTell(f"the job has gone on before after {duration(lasted_s)} at this place", "watch for longer")
    history[place] = began, pause.stopped_s
    quiet_s = min(rank.quiet_s for rank in pause.ranks)
    # Another verdict has already been charged with the time so far.
    loss = steady_loss(window, job, 1.0, now if window.has_stall(job.id) else now - quiet_s)
    owner: Owner = "shared" if found.kind == "fabric" else "job"
    return Finding(
        subject="job",
        owner=owner,
        job=job,
        loss=loss,
        halts=True,
        ranks=found.ranks,
        culprit=function,
        what=f"{label(job)} {stop_text(pause)} {found.text}".removesuffix("."),
        evidence=(fact("no progress of any kind for", round(quiet_s), "s", SOURCE),),
        stacks=stacks_of(looks_at(window, job.id)[0][1].ranks, pids_waiting_for_gpu(window, job.id)),
        remedy=remedy_for(found),
        verify=VERIFY,
    )


def _undecided(job: Job, pause: PauseSignal) -> CannotTell | None:
    """Says why a pause is neither a hang nor ruled out. One in which a rank is seen to work is ruled out."""
    if any(rank.state == "working" for rank in pause.ranks):
        return None
    if not pause.ranks or pause.may_hang:
        return CannotTell(
            f"{label(job)} {stop_text(pause)[:-1]}, too short a time to tell", "watch for 30 s", idle=True
        )
    return None


def _collective_hang(job: Job, pause: PauseSignal) -> Blame | CannotTell | None:
    if is_hung(pause):
        return blame(pause)
    return _undecided(job, pause) if (pause.world_size or 0) > 1 else None


def _stuck(pause: PauseSignal) -> Sequence[RankPause]:
    """Returns the ranks that hang with no collective to blame. A job whose ranks are all stopped is suspended."""
    states = {rank.state for rank in pause.ranks}
    if states & {"working", "unsure", "waiting"} or states == {"stopped"}:
        return ()
    stuck = [rank for rank in pause.ranks if rank.state != "idle"]
    return stuck if pause.has_stepped else [rank for rank in stuck if rank.doing in SURELY_STUCK]


def _job_hang(job: Job, pause: PauseSignal) -> Blame | CannotTell | None:
    if stuck := _stuck(pause):
        return Blame("outside", stuck_text(stuck), stuck)
    if (
        {rank.state for rank in pause.ranks} <= {"stuck", "unsure"}
        and pause.ranks
        and not (pause.may_hang or pause.has_stepped)
    ):
        what = f"{label(job)} {pause.ranks[0].what}, but was never seen to train"
        return CannotTell(what, "read `stallwatch stacks`", idle=True)
    return _undecided(job, pause)


def _server_hangs(window: Window, case: str, job: Job) -> list[Finding | CannotTell | None]:
    if waits_for_core_dump(window, job):
        return []
    if (pause := pause_of(window, job)) and pause.silent_workers:
        return [judge_worker(window, case, job, pause, worker) for worker in pause.silent_workers]
    if pause and pause.requests:
        return [judge_server(window, case, job, pause, pause.requests)]
    requests = servers_of(window).get(job.id)
    if requests and requests.reason and all(one.progress is None for one in readings_of(window, job.id, window.hang_s)):
        return [CannotTell(f"{label(job)}: {requests.reason}", requests.enable)]
    return []


def _judge(
    window: Window,
    case: str,
    judge_job: Callable[[Job, PauseSignal], Blame | CannotTell | None],
    of_servers: Sequence[Finding | CannotTell | None] = (),
) -> Outcome:
    window.require_latest(Pauses)
    results = list(of_servers)
    for job in (jobs := current_jobs(window)):
        if (signal := pause_signal(window, job)) is None:
            continue
        if waits_for_core_dump(window, job):
            results.append(CannotTell(f"{label(job)} has crashed, and is writing a core dump", idle=True))
        elif not signal.ranks and (pause := pause_of(window, job)) and pause.reason:
            results.append(CannotTell(f"{label(job)}: {pause.reason}"))
        else:
            found = judge_job(job, signal)
            results.append(_finding(window, job, signal, case, found) if isinstance(found, Blame) else found)
    return combine(results) if jobs else NO_JOB


def collective_hangs(window: Window, case: str) -> Outcome:
    return _judge(window, case, _collective_hang)


def job_hangs(window: Window, case: str) -> Outcome:
    of_servers = [one for job in current_jobs(window) for one in _server_hangs(window, case, job)]
    return _judge(window, case, _job_hang, of_servers)
