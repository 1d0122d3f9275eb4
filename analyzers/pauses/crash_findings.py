"""Says how the first rank to fail has ended, for the cases `rank-crash` and `memory-pressure`."""

import signal

from stallwatch.analyzers.case import Finding, Outcome, fact
from stallwatch.analyzers.pauses.blame import blame, is_hung
from stallwatch.analyzers.pauses.crashes import EXITING_S, Crash, crashes, left_at, name_exits, was_asked
from stallwatch.analyzers.pauses.ranks import pause_signal
from stallwatch.analyzers.queries.jobs import NO_JOB, current_jobs
from stallwatch.analyzers.queries.kernel_log import xids
from stallwatch.analyzers.window import Window
from stallwatch.samples import Exits, RankExit
from stallwatch.samples.devices import Gpus, KernelLog
from stallwatch.samples.exits import WorkerDeath
from stallwatch.schema.stacks import PauseSignal
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import duration

SOURCE = "sched_process_exit"
FAILED_AT = "failed at"
"""The evidence by which `fleet` orders the nodes."""
# An Xid counts as related to a crash for so long.
XID_S = 60.0
# A collective times out no sooner than this.
LEAST_TIMEOUT_S = 4.0
# NCCL's watchdog first aborts the collective, so the rank goes on for a moment. It dies within this time.
ABORTING_S = 30.0
# PyTorch raises an error within this time of a DataLoader worker's death, unless the rank is held up in native code.
WORKER_S = 30.0
# A quicker core dump is not worth a mention.
SLOW_DUMP_S = 5.0
# Linux's numbers. `analyze` also runs on other systems, which number some differently.
_SIGNALS = {7: "SIGBUS", 10: "SIGUSR1", 12: "SIGUSR2", 24: "SIGXCPU", 25: "SIGXFSZ", 31: "SIGSYS"}
_MEANINGS = {
    signal.SIGSEGV: "A fault in native code: run it with PYTHONFAULTHANDLER=1 to get its stack.",
    signal.SIGABRT: "A library gave up: its last lines of output say why.",
    9: "Find out who sent that signal. It may be an OOM daemon, such as earlyoom or systemd-oomd.",
    7: "A mapped file could not be read or extended. Often /dev/shm is full.",
}
_OOM_KILLED = "was killed by the kernel's OOM killer (SIGKILL)"
_MORE_MEMORY = "Give the job more memory, or fewer loader workers."


def _signal_name(number: int) -> str:
    return _SIGNALS.get(number) or (signal.Signals(number).name if number < 16 else f"signal {number}")


def _dump_text(rank: RankExit) -> str:
    if not (rank.dumps_core and rank.crashed):
        return ""
    if not rank.ended:
        return " It is still writing its core dump."
    took_s = rank.ended - rank.crashed
    return f" Its core dump delayed its end by {duration(took_s)}." if took_s >= SLOW_DUMP_S else ""


def _fatal_worker(rank: RankExit) -> WorkerDeath | None:
    """Returns the death of a DataLoader worker, if that is why its rank exited with an error."""
    is_fatal = rank.worker and rank.status and not was_asked(rank) and 0 <= left_at(rank) - rank.worker.at <= WORKER_S
    return rank.worker if is_fatal else None


def _out_of_memory(crash: Crash) -> tuple[str, int] | None:
    """Returns the name and the PID of the process whose end by the OOM killer made a job fail."""
    if crash.first.out_of_memory:
        return crash.who, crash.first.pid
    worker = _fatal_worker(crash.first)
    owner = crash.who[0].lower() + crash.who[1:]
    return (f"A DataLoader worker of {owner}", worker.pid) if worker and worker.out_of_memory else None


def _how(rank: RankExit, *, has_peers: bool) -> tuple[str, str]:
    """Returns how a rank ended, and what to do about it."""
    read = "Its own output has the cause" + "; the errors of the other ranks only follow from it" * has_peers + "."
    if rank.out_of_memory:
        return _OOM_KILLED, _MORE_MEMORY
    if worker := _fatal_worker(rank):
        after = f"exited with status {rank.status} after its DataLoader worker (PID {worker.pid})"
        if worker.out_of_memory:
            return f"{after} {_OOM_KILLED}", _MORE_MEMORY
        return f"{after} died of {_signal_name(worker.signal)}", _MEANINGS.get(worker.signal, read)
    if rank.asked and was_asked(rank):
        sender = f"{rank.asked.sender_name} (PID {rank.asked.sender})"
        return f"was ended by {_signal_name(rank.asked.signal)} from {sender}", "Find out why that process sent it."
    if rank.asked and rank.signal == rank.asked.signal:
        return "left its process group, and was then ended by its launcher", read
    if rank.signal:
        return f"died of {_signal_name(rank.signal)}", _MEANINGS.get(rank.signal, read)
    if rank.status:
        return f"exited with status {rank.status}", read
    return "exited with status 0 while the others went on to a collective", "All ranks have to make equally many steps."


def _xid_text(window: Window, rank: RankExit) -> str:
    log, cards = window.latest(KernelLog), window.latest(Gpus)
    known = (*(log.events if log else ()), *(cards.xids or () if cards else ()))
    events = (event for event in known if event.address in rank.accelerators)
    event = next((one for one in events if one.kind == "xid" and one.age_s is not None and one.age_s <= XID_S), None)
    return f" Just before, its GPU {event.address} had Xid {event.code}: {xids.meaning(event).words}." if event else ""


def _last_waits(window: Window, job: str) -> list[tuple[float, PauseSignal]]:
    """Holds a job's last pause in which ranks waited in a collective, and its last recent hang, with their times."""
    return window.learnt(job, "last waits", list[tuple[float, PauseSignal]])


def _timed_out_in(window: Window, crash: Crash) -> PauseSignal | None:
    """Returns the pause in which the first rank to fail waited for others, if it gave up on them."""
    first = crash.first
    for clock, pause in _last_waits(window, crash.job.id):
        own = next((rank for rank in pause.ranks if rank.pid == first.pid and rank.collective), None)
        has_own_cause = was_asked(first) or _fatal_worker(first)
        gave_up = first.has_failed and first.signal in (0, signal.SIGABRT) and not has_own_cause
        within_s = ABORTING_S if is_hung(pause) and first.signal == signal.SIGABRT else 2 * EXITING_S
        if own and gave_up and clock > left_at(first) - within_s and pause.stopped_s >= LEAST_TIMEOUT_S:
            return pause
    return None


def _finding(window: Window, crash: Crash) -> Finding:
    has_peers = max(len(crash.ranks), crash.job.world_size or 0) > 1
    first, (how, remedy) = crash.first, _how(crash.first, has_peers=has_peers)
    ranks, what = crash.numbers, f"{crash.who} {how}."
    later = [one for one in crash.ranks if one is not first and one.has_failed]
    if pause := _timed_out_in(window, crash):
        found = blame(pause)
        what = f"{crash.who} gave up waiting for other ranks, and {how}. Until then: {found.text}"
        ranks, remedy = found.ranks, "That is a collective's timeout. The rank that timed out is not at fault."
    else:
        what += _dump_text(first) + (f" {name_exits(later)} ended only after that." if later else "")
    if _dump_text(first):
        remedy += " With `ulimit -c 0`, a rank that crashes writes no core dump, and ends sooner."
    if len(crash.ranks) < (crash.job.world_size or 0) and not pause:
        what += " It was the first to fail on this node."
        remedy += " `stallwatch fleet --job` tells whether one on another node failed before it."
    return Finding(
        subject="job",
        key=str(first.pid),
        owner="job",
        job=crash.job,
        ranks=ranks,
        what=(what + _xid_text(window, first)).removesuffix("."),
        evidence=(
            fact("signal", _signal_name(first.signal), "", SOURCE)
            if first.signal
            else fact("exit status", first.status, "", SOURCE),
            fact("PID", first.pid, "", SOURCE),
            Evidence(FAILED_AT, f"{crash.unix_time:.3f}", "in Unix time", SOURCE),
        ),
        remedy=remedy,
        verify="The next run gets past that step.",
    )


def rank_crashes(window: Window) -> Outcome:
    sample = window.require_latest(Exits)
    failing = {exits.id for exits in sample.jobs}
    for job in (job for job in current_jobs(window) if job.id not in failing):
        pause = pause_signal(window, job)
        waits = pause and any(rank.collective for rank in pause.ranks) and len(pause.ranks) >= len(job.ranks)
        if waits or not pause:
            last = _last_waits(window, job.id)
            hangs = [(clock, one) for clock, one in last if is_hung(one) and sample.clock - clock < ABORTING_S]
            last[:] = ([(sample.clock, pause)] if pause else []) + hangs[:1]
    found = [_finding(window, crash) for crash in crashes(window)]
    return found if found or current_jobs(window) else NO_JOB


def killed_for_memory(window: Window) -> list[Finding]:
    """Returns a finding of `memory-pressure` for each job whose first failure was the OOM killer's doing."""
    return [
        Finding(
            subject="memory",
            key=f"killed {crash.first.pid}",
            owner="job",
            job=crash.job,
            ranks=crash.numbers,
            what=f"{victim[0]} ran out of memory, and the kernel's OOM killer ended it",
            evidence=(fact("PID", victim[1], "", SOURCE),),
            remedy="`dmesg` says whether its cgroup or the whole node was full. Give the job more memory, or use fewer"
            " loader workers and a smaller prefetch_factor.",
            verify="The next run's memory stays under its limit in `stallwatch top`.",
        )
        for crash in crashes(window)
        if (victim := _out_of_memory(crash))
    ]
