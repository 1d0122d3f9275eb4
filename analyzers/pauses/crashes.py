"""Finds the rank of a live job that failed first, for the case `rank-crash`."""

import math
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stallwatch.analyzers.case import Finding, Outcome, fact
from stallwatch.analyzers.pauses.blame import blame, is_hung
from stallwatch.analyzers.pauses.progress import looks_at
from stallwatch.analyzers.pauses.ranks import pause_signal
from stallwatch.analyzers.queries.jobs import NO_JOB, current_jobs, label
from stallwatch.analyzers.queries.kernel_log import xids
from stallwatch.analyzers.window import Window
from stallwatch.samples import Exits, Job, JobExits, Jobs, RankExit
from stallwatch.samples.devices import Gpus, KernelLog
from stallwatch.samples.exits import WorkerDeath
from stallwatch.schema.stacks import PauseSignal
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import duration
from stallwatch.util.stacks import ranks_text

SOURCE = "sched_process_exit"
FAILED_AT = "failed at"
"""The evidence by which `fleet` orders the nodes."""
# A cancel reaches all ranks within this time.
TOGETHER_S = 0.5
# A rank that has left its process group first gets this long to exit.
EXITING_S = 3.0
# A request to end still counts after so long. An Xid does too.
REQUEST_S, XID_S = 120.0, 60.0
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
    7: "A mapped file could not be read or extended. Often /dev/shm is full.",
}
_OOM_KILLED = "was killed by the kernel's OOM killer (SIGKILL)"
_MORE_MEMORY = "Give the job more memory, or fewer loader workers."


@dataclass(frozen=True)
class Crash:
    """Holds the first failure in one run of a job's ranks."""

    job: Job
    first: RankExit
    ranks: Sequence[RankExit]
    unix_time: float

    @property
    def who(self) -> str:
        return f"{_name([self.first])} of {label(self.job).replace('Job', 'job', 1).replace('Pod', 'pod', 1)}"

    @property
    def numbers(self) -> tuple[int, ...]:
        return () if self.first.rank is None else (self.first.rank,)


def _name(ranks: Sequence[RankExit]) -> str:
    return ranks_text([one.rank for one in ranks], [one.pid for one in ranks])


def _signal_name(number: int) -> str:
    return _SIGNALS.get(number) or (signal.Signals(number).name if number < 16 else f"signal {number}")


def _left(rank: RankExit) -> float:
    return rank.left or rank.ended or math.inf


def _was_asked(rank: RankExit) -> bool:
    return bool(rank.asked and 0 <= _left(rank) - rank.asked.at <= REQUEST_S)


def _is_cancel(exits: JobExits, job: Job, first: RankExit, ranks: Sequence[RankExit]) -> bool:
    """Tells whether the whole job was asked to end, as by Ctrl-C, a cancel or a time limit."""
    launcher, asked, ended = exits.launcher_asked, first.asked, first.crashed or first.ended or _left(first)
    if launcher and 0 <= (_left(first) if launcher.from_job else ended + TOGETHER_S) - launcher.at <= REQUEST_S:
        return True
    # A rank may have left its group long before, to save. It then died of the request, and no other went first.
    was_running = (
        asked and first.signal and all((one.ended or ended) >= asked.at or not one.has_failed for one in ranks)
    )
    if not (asked and (_was_asked(first) or was_running)):
        return first.signal == signal.SIGINT
    has_peers = job.collective or (job.world_size or 1) > 1
    others = [one for one in ranks if one is not first and (one.ended or ended) > asked.at]
    if not others or (asked.from_job and not has_peers):  # the latter is a sweep that stops one trial
        return asked.signal != signal.SIGKILL or asked.from_job or not has_peers
    requests = (one.asked for one in others)
    return all(one and one.at <= asked.at + TOGETHER_S and one.from_job == asked.from_job for one in requests)


def _first_failure(ranks: Sequence[RankExit], now: float) -> RankExit | None:
    """Returns the rank that failed first, once that is sure. Its peers fail or are ended only after it has left."""
    first = min((one for one in ranks if one.has_failed), key=_left)
    if now < _left(first) + TOGETHER_S:
        return None
    earlier = sorted((one for one in ranks if 0 < _left(first) - _left(one) < 10 * EXITING_S), key=_left)
    if any(not one.ended and now - _left(one) < EXITING_S for one in earlier):
        return None
    # One that ended well has still failed the others, if they went on to a collective that it never called.
    early = (one for one in earlier if one.ended and 0 < (one.collectives or 0) < (first.collectives or 0))
    return first if first.signal not in (0, signal.SIGABRT) else next(early, first)


def _runs(ranks: Sequence[RankExit]) -> Iterator[list[RankExit]]:
    """Splits a job's ranks by when they ran, as after a restart, and yields the runs in which one failed."""
    rest = list(ranks)
    while failed := [one for one in rest if one.has_failed]:
        first = min(failed, key=_left)
        ended = max(first.ended or math.inf, first.seen)
        yield [one for one in rest if one is first or (one.seen <= ended and (one.ended or ended) >= first.seen)]
        rest = [one for one in rest if one.seen > ended]


def crashes(window: Window) -> list[Crash]:
    """Returns the first failure of each job that has had one lately, and was not asked to end."""

    def find() -> Iterator[Crash]:
        sample = window.latest(Exits)
        for exits in sample.jobs if sample else ():
            past = (job for one in reversed(window.series(Jobs)) for job in one.jobs if job.id == exits.id)
            pids = {rank.pid for rank in exits.ranks}
            job = next((job for job in past if any(rank.pid in pids for rank in job.ranks)), None)
            for ranks in _runs(exits.ranks) if job else ():
                assert job and sample
                first = _first_failure(ranks, sample.clock)
                # Any script may import a framework and exit with an error.
                is_rank = first and (first.signal or first.has_stepped or job.collective or (job.world_size or 1) > 1)
                if first and is_rank and (first.out_of_memory or not _is_cancel(exits, job, first, ranks)):
                    yield Crash(job, first, ranks, _left(first) + sample.unix_offset_s)

    return window.per_tick("crashes", lambda: list(find()))


def waits_for_core_dump(window: Window, job: Job) -> bool:
    """Tells whether a job's last snapshot shows it held up by the core dump of a rank whose crash is reported."""
    dumping = {rank.pid for crash in crashes(window) for rank in crash.ranks if rank.dumps_core}
    return any(rank.pid in dumping for _, pause in looks_at(window, job.id)[:1] for rank in pause.ranks)


def _dump_text(rank: RankExit) -> str:
    if not (rank.dumps_core and rank.crashed):
        return ""
    if not rank.ended:
        return " It is still writing its core dump."
    took_s = rank.ended - rank.crashed
    return f" Its core dump delayed its end by {duration(took_s)}." if took_s >= SLOW_DUMP_S else ""


def _fatal_worker(rank: RankExit) -> WorkerDeath | None:
    """Returns the death of a DataLoader worker, if that is why its rank exited with an error."""
    is_fatal = rank.worker and rank.status and not _was_asked(rank) and 0 <= _left(rank) - rank.worker.at <= WORKER_S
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
    if rank.asked and _was_asked(rank):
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
        has_own_cause = _was_asked(first) or _fatal_worker(first)
        gave_up = first.has_failed and first.signal in (0, signal.SIGABRT) and not has_own_cause
        within_s = ABORTING_S if is_hung(pause) and first.signal == signal.SIGABRT else 2 * EXITING_S
        if own and gave_up and clock > _left(first) - within_s and pause.stopped_s >= LEAST_TIMEOUT_S:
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
        what += _dump_text(first) + (f" {_name(later)} ended only after that." if later else "")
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
