"""Tells what each rank of a pausing job does: whether it works, waits in a collective or is stuck, and on what."""

import re
from collections.abc import Sequence
from itertools import pairwise

from stallwatch.analyzers.pauses.progress import Look, Quiet, looks_at, quiet_of, waits_for_gpu
from stallwatch.analyzers.queries.phases import pass_of, phase_named_by
from stallwatch.analyzers.window import Window
from stallwatch.samples import DATA_WORKER, Job, JobPause, Pauses, RankSnapshot, ThreadState
from stallwatch.schema.stacks import PauseSignal, RankPause, RankState
from stallwatch.text import some_of
from stallwatch.util.stacks import FOR_ITS_GPU, doing_text

RENDEZVOUS, GPU_WAIT = "rendezvous", "a wait for the GPU"
CANNOT_EXIT = "has left its program but cannot exit"
# A rank is stuck after `tracker.hang_s` with no progress, and no sooner than after so many of its steps.
HANG_STEPS = 3.0
# This holds instead where slow work may look like none: a file that is written out, a loop or a poll under a name
# such as `save_checkpoint`, one sleep that will end by then, and a rendezvous with other nodes.
PATIENT_S = 120.0
MAX_CHAIN = 3
_SETTING_UP = re.compile(
    r"(init_process_group|_new_process_group_helper|_store_based_barrier|_create_c10d_store) \(distributed/"
    r"|initialize \(_src/distributed\.py"
)
_CALLED = re.compile(
    r"_?(all_reduce|all_gather|reduce_scatter|all_to_all|broadcast|monitored_barrier|barrier|gather|scatter|reduce"
    r"|send|recv|destroy_process_group)\w* \(distributed/distributed_c10d\.py:"
)
_KINDS = {"monitored-barrier": "barrier", "recv": "receive", "destroy-process-group": "shutdown"}
_AT_REST = ("queue", "event", "sleep", "native", "socket", "pipe", "join")


def _collective(window: Window, look: Look) -> str | None:
    """Returns the kind of collective that a rank waits in, if it does."""
    driver, calls = look.driver, look.rank.calls
    is_blocked = driver.doing in ("native", "lock")
    if (is_blocked or driver.doing in ("sleep", "socket", "running")) and any(map(_SETTING_UP.match, driver.frames)):
        return RENDEZVOUS
    called = next(filter(None, map(_CALLED.match, reversed(driver.frames))), None)
    if called and (is_blocked or driver.doing == "socket"):
        kind = called[1].replace("_", "-")
        return _KINDS.get(kind, kind)
    if is_blocked and look.rank.in_gloo:
        is_backward = pass_of(driver.frames) == "backward"
        return calls[0].kind if calls else "all-reduce" if is_backward else "collective"
    if waits_for_gpu(window, look):
        return calls[0].kind if calls else GPU_WAIT
    return None


def place_of(thread: ThreadState) -> str | None:
    return thread.own_line or next(reversed(thread.frames), None)


def _awaited(thread: ThreadState, rank: RankSnapshot) -> ThreadState | None:
    """Returns the thread or process of the rank that a thread most likely waits for."""
    others = [one for one in rank.threads if one is not thread and one is not rank.threads[0]]
    if thread.holder:
        return next((one for one in others if one.tid == thread.holder), None)
    children = [one for one in others if one.pid != rank.pid]
    workers = [one for one in children if one.name == DATA_WORKER]
    # An idle worker has the rank's frames from the fork, and then only PyTorch's.
    loading = [one for one in workers if one.doing in ("stopped", "dead") or any("/fetch.py:" in f for f in one.frames)]
    threads = [one for one in others if one.pid == thread.pid and one.own is not None]
    dead = [one for one in children if one.doing in ("dead", "stopped")]
    candidates = {
        "loader": loading,
        "child": [one for one in children if one not in workers and one.pid != thread.pid][::-1],
        "join": threads,
        "queue": dead,
        "pipe": dead,
    }.get(thread.doing, [])
    # One that sleeps is often a heartbeat, which nobody waits for.
    return min(candidates, key=lambda one: (one.doing in _AT_REST, one.doing == "sleep"), default=None)


def _chain(rank: RankSnapshot) -> list[ThreadState]:
    """Follows a rank's wait through its threads and processes, as far as it leads."""
    chain = [rank.threads[0]]
    while len(chain) < MAX_CHAIN and (awaited := _awaited(chain[-1], rank)) and awaited not in chain:
        chain.append(awaited)
    return chain


def deed_text(thread: ThreadState) -> str:
    """Says what a stuck thread does, and where."""
    doing = "runs in a loop" if thread.doing == "running" else doing_text(thread)
    where = f"{',' if thread.target else ''} in {place}" if (place := place_of(thread)) else ""
    holder = f", which process {thread.holder} holds" if thread.doing == "file lock" and thread.holder else ""
    return doing + holder + where + (f", in the kernel's {thread.kernel}" if thread.kernel else "")


def _stuck_text(rank: RankSnapshot, chain: Sequence[ThreadState]) -> str:
    text, last = deed_text(chain[0]), chain[-1]
    if rank.is_exiting:
        text = f"{CANNOT_EXIT}, since {'it' if chain[0].tid == rank.pid else f'its thread {chain[0].name}'} {text}"
    for waiter, thread in pairwise(chain):
        kind = "worker" if thread.name == DATA_WORKER else f"child {thread.name}"
        who = f"its thread {thread.name}" if thread.pid == waiter.pid else f"its {kind} (PID {thread.pid})"
        text += f"; {who}{', which holds it,' * (waiter.doing == 'gil')} {deed_text(thread)}"
    locked = [one for one in rank.threads if one.doing == "lock" and one.pid == last.pid and one not in chain]
    if last.doing == "lock" and (names := [one.name for one in locked if one.own is not None]):
        text += f", as {'do its threads' if len(names) > 1 else 'does its thread'} {some_of(names)}"
    return text


def _is_idle(thread: ThreadState) -> bool:
    """Tells whether a thread waits for work or for a person, as a server's, a notebook's or a pool's does."""
    return thread.doing in ("input", "debugger") or (thread.own is None and thread.doing in _AT_REST)


def _patience_s(look: Look, last: ThreadState, quiet: Quiet, collective: str | None, hang_s: float) -> float:
    """Returns after how long with no progress a rank is stuck."""
    if collective:
        is_slow = collective == RENDEZVOUS and look.pause.spans_nodes is not False
    elif last.doing == "sleep" and not quiet.has_woken and (last.ends_in_s or last.lasts_s):
        is_slow = (last.lasts_s or quiet.seconds + (last.ends_in_s or 0.0)) <= PATIENT_S
    else:
        is_named = last.doing in ("sleep", "running") and any(map(phase_named_by, last.frames))
        is_slow = is_named or last.doing == "flush"
    return max(
        PATIENT_S * is_slow, hang_s, HANG_STEPS * (look.pause.step_s or 0.0) - look.pause.stopped_s + quiet.seconds
    )


def _rank_pause(window: Window, looks: Sequence[Look], hang_s: float, *, has_peers: bool) -> RankPause:
    look, chain = looks[0], _chain(looks[0].rank)
    collective = _collective(window, look) if has_peers else None
    quiet, last = quiet_of(window, looks, is_waiting=bool(collective)), chain[-1]
    # The window holds only a minute, and a job's pause may be longer.
    is_whole = quiet.has_worked or looks[-1].pause.span_s is None
    quiet = quiet if is_whole else quiet._replace(seconds=max(quiet.seconds, _quiet_before_s(window, looks)))
    _remember(window, look, quiet)
    what = f"waits in {place_of(look.driver)}" if collective else _stuck_text(look.rank, chain)
    what = f"{FOR_ITS_GPU} in {place_of(last)}" if not collective and waits_for_gpu(window, look) else what
    state: RankState = "waiting" if collective else "stopped" if last.doing == "stopped" and len(chain) < 2 else "stuck"
    if not collective and _is_idle(last) and look.driver.doing not in ("loader", "child"):
        state = "idle"
    if quiet.seconds < _patience_s(look, last, quiet, collective, hang_s):
        works = quiet.has_worked and quiet.seconds < hang_s / 3
        state = "working" if works else "idle" if state == "idle" else "unsure"
        what = f"makes progress in {place_of(look.driver)}" if works else what
    calls = look.rank.calls or ()
    call = calls[0] if calls and calls[0].kind == collective else None
    return RankPause(
        pid=look.rank.pid,
        rank=look.rank.rank,
        state=state,
        what=what.removesuffix(" in None"),
        quiet_s=round(quiet.seconds, 1),
        function=place_of(last),
        doing=last.doing,
        collective=collective,
        number=call.number if call and collective not in ("send", "receive") else None,
        is_new=bool(call and call.is_new),
        counts={one.group: one.number for one in calls if one.group and one.number},
    )


def _last_progress(window: Window, look: Look) -> dict[int, float]:
    return window.learnt(look.pause.id, "last progress", dict[int, float])


def _remember(window: Window, look: Look, quiet: Quiet) -> None:
    _last_progress(window, look)[look.rank.pid] = look.clock - quiet.seconds


def _quiet_before_s(window: Window, looks: Sequence[Look]) -> float:
    return looks[0].clock - _last_progress(window, looks[0]).get(looks[0].rank.pid, looks[0].clock)


def pause_of(window: Window, job: Job) -> JobPause | None:
    sample = window.latest(Pauses)
    return next((one for one in sample.jobs if one.id == job.id), None) if sample else None


def _rank_pauses(window: Window, job: Job, snapshots: Sequence[tuple[float, JobPause]]) -> tuple[RankPause, ...]:
    """Tells what each rank does. Snapshots come seconds apart, so the result is kept until there is another."""

    def judge() -> tuple[RankPause, ...]:
        by_pid: dict[int, list[Look]] = {rank.pid: [] for rank in snapshots[0][1].ranks}
        for clock, earlier in snapshots:
            for rank in earlier.ranks:
                by_pid.get(rank.pid, []).append(Look(clock, earlier, rank))
        has_peers = max(job.world_size or 0, len(by_pid)) > 1 or any(one[0].rank.in_gloo for one in by_pid.values())
        return tuple(_rank_pause(window, looks, window.hang_s, has_peers=has_peers) for looks in by_pid.values())

    sample = next(one for one in reversed(window.series(Pauses)) if one.clock == snapshots[0][0])
    return window.per_sample(sample, ("ranks", job.id, job.world_size), judge)


def pause_signal(window: Window, job: Job) -> PauseSignal | None:
    """Describes a job's pause and the state of each rank. None if it makes progress, or is a server."""

    def describe() -> PauseSignal | None:
        if (pause := pause_of(window, job)) is None or pause.requests:
            return None
        snapshots = looks_at(window, job.id)
        ranks = _rank_pauses(window, job, snapshots) if snapshots else ()
        has_stepped = pause.step_s is not None
        waited_s = min((rank.quiet_s for rank in ranks if rank.collective), default=0.0)
        longest_s = waited_s or min((rank.quiet_s for rank in ranks), default=0.0)
        return PauseSignal(
            stopped_s=round(pause.stopped_s if has_stepped else max(pause.stopped_s, longest_s), 1),
            has_stepped=has_stepped,
            world_size=max(job.world_size or 0, len(ranks)),
            spans_nodes=snapshots[0][1].spans_nodes if snapshots else None,
            ranks=ranks,
        )

    return window.per_tick(("pause", job.id), describe)


def has_stopped(window: Window, job: Job) -> bool:
    """Tells whether a job is known to stand still, be it in a hang, a checkpoint or any other pause of its steps."""
    pause = pause_signal(window, job)
    return bool(pause and (pause.has_stepped or any(rank.state == "waiting" for rank in pause.ranks)))
