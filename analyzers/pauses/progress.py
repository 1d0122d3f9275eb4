"""Tells for how long a rank has made no progress of any kind, from its snapshots, its ledger and the profile.

Progress is anything that a hang would not do: new code, I/O, growing memory, computing in a library, a busy helper.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stallwatch.analyzers.queries.phases import pass_of
from stallwatch.analyzers.queries.spinning import COLLECTIVE_LIBRARIES, DRIVER_LIBRARIES, spun_samples
from stallwatch.analyzers.window import Window
from stallwatch.samples import JobPause, Jobs, Pauses, Profile, RankSnapshot, Stack, ThreadState
from stallwatch.text import MIB

# Under these rates, I/O is a log or a poll. The first is for the thread that makes the steps.
OWN_BYTES_PER_S, RANK_BYTES_PER_S = 2 << 10, MIB // 4
GROWN_BYTES = 4 * MIB
# Another thread or process works if it runs for this share of the time. Gloo's need less to move data.
BUSY_SHARE, TRANSFER_SHARE = 0.1, 0.03
# A poll takes less CPU time than this each time that it wakes.
POLL_S = 0.002
# A loop that is seen in more different stacks than this is taken to be work.
LOOP_STACKS = 6
START_UP_COLLECTIVES = 50
_ALL_REDUCE = re.compile(r"all_reduce \(distributed/")
_INTERPRETER = re.compile(r"(lib)?python|lib(c|m|pthread)[.-]|ld-|vdso|(math|select|_random|_queue|_socket)\.cpython")
_WAITING_LIBRARIES = (*DRIVER_LIBRARIES, *COLLECTIVE_LIBRARIES, "libcudart.so", "libamdhip64.so")
_TOOLS = re.compile(r"\((_dynamo|_inductor|_functorch|triton|compiler)/|<frozen importlib")


class Look(NamedTuple):
    """Holds one snapshot of one rank, with its job's pause and the time."""

    clock: float
    pause: JobPause
    rank: RankSnapshot

    @property
    def driver(self) -> ThreadState:
        """The thread that makes its steps."""
        return self.rank.threads[0]


def looks_at(window: Window, job: str) -> list[tuple[float, JobPause]]:
    """Returns the snapshots of a job's current pause with their times, the latest first."""
    return window.per_tick(("looks", job), lambda: list(_looks_at(window, job)))


def _looks_at(window: Window, job: str) -> Iterator[tuple[float, JobPause]]:
    for sample in reversed(window.series(Pauses)):
        for pause in sample.jobs:
            if pause.id == job:
                break
        else:
            return
        if pause.ranks:
            yield sample.clock, pause
            if pause.span_s is None:
                return


def _profiles(window: Window, look: Look) -> list[Profile]:
    """Returns the profiles since the rank's previous snapshot."""
    since = look.clock - (look.pause.span_s or 0.0)
    return [one for one in window.series(Profile) if since < one.clock <= look.clock]


def samples_of(window: Window, look: Look, tid: int) -> Iterator[tuple[Stack, bool]]:
    """Yields a thread's sampled stacks, each with whether it spins."""
    for profile in _profiles(window, look):
        spinning = {id(stack) for stack, _ in spun_samples(window, profile, tid)} if look.rank.has_accelerator else ()
        for stack in window.stacks_of(profile, tid):
            # An interrupt or a system call in the midst of a spin is no work either.
            yield stack, id(stack) in spinning or (stack.library or "").startswith(_WAITING_LIBRARIES)


def is_library_work(stack: Stack) -> bool:
    """Tells whether a sample is of computing in a library, and not in the interpreter."""
    return bool(stack.library and not _INTERPRETER.match(stack.library))


def waits_for_gpu(window: Window, look: Look) -> bool:
    """Tells whether a rank spins or sleeps until its GPU has finished."""
    if not look.rank.has_accelerator:
        return False
    if look.driver.doing == "running":
        counts: Counter[bool] = Counter()
        for stack, spins in samples_of(window, look, look.driver.tid):
            counts[spins] += stack.count
        return counts[True] > counts[False]
    sample = window.at(Jobs, look.clock)
    ranks = (rank for job in (sample.jobs if sample else ()) for rank in job.ranks if rank.pid == look.rank.pid)
    return look.driver.doing == "native" and any(wait.kind == "accelerator" for rank in ranks for wait in rank.waits)


def pids_waiting_for_gpu(window: Window, job: str) -> set[int]:
    """Returns the ranks of a pausing job that waited for their GPUs when they were last looked at."""
    looks = (Look(clock, pause, rank) for clock, pause in looks_at(window, job)[:1] for rank in pause.ranks)
    return {look.rank.pid for look in looks if waits_for_gpu(window, look)}


def _place(thread: ThreadState) -> tuple[str, ...]:
    """Returns where a thread is, down to its own code. What one that runs has called varies within a loop."""
    frames = thread.frames[: None if thread.own is None else thread.own + 1]
    return (*frames[:-1], *(frame.partition(" (")[0] for frame in frames[-1:]))


def _has_moved(before: ThreadState, now: ThreadState) -> bool:
    if "running" in (before.doing, now.doing):
        return _place(before) != _place(now)
    return (_place(before), before.own_line) != (_place(now), now.own_line)


def _was_served(window: Window, look: Look) -> bool:
    """Tells whether a server or a disk has answered the rank or its loaders since its previous snapshot."""
    if any(one.wakeups for one in look.rank.threads if one.doing in ("file", "flush") or one.kernel):
        return True
    since = look.clock - (look.pause.span_s or 0.0)
    jobs = (job for sample in window.series(Jobs) if since < sample.clock <= look.clock for job in sample.jobs)
    ranks = (rank for job in jobs if job.id == look.pause.id for rank in job.ranks if rank.pid == look.rank.pid)
    driving = (rank for rank in ranks if rank.tid == look.driver.tid)  # a busier thread may have taken its place
    threads = (thread for rank in driving for thread in (rank, *(loader.thread for loader in rank.loaders)))
    waits = (wait for one in threads for wait in one.waits if not (wait.connection and wait.connection.to_rank))
    return any(wait.count and wait.kind in ("network", "file system") for wait in waits)


def _has_trained(pause: JobPause) -> bool:
    """Tells whether a job is past its start: it has made steps or many collectives, or was found reducing gradients."""
    waiters = (rank.threads[0] for rank in pause.ranks if rank.in_gloo)
    found = [one.frames for one in waiters if (one.asleep_s or 0.0) > pause.stopped_s + 1]
    reduces = any(pass_of(frames) == "backward" or any(map(_ALL_REDUCE.match, frames)) for frames in found)
    numbers = (call.number or 0 for rank in pause.ranks for call in rank.calls or ())
    return pause.step_s is not None or reduces or max(numbers, default=0) >= START_UP_COLLECTIVES


def _computes(window: Window, look: Look, thread: ThreadState, stacks: set[object]) -> bool:
    """Tells whether a thread's CPU time was work, and adds its stacks to those that were seen since."""
    span_s, is_driver = look.pause.span_s or 0.0, thread is look.driver
    is_busy = thread.running_s >= BUSY_SHARE * span_s
    if not (is_driver or is_busy):
        return False
    samples = list(samples_of(window, look, thread.tid))
    working = [stack for stack, spins in samples if not spins]
    if any(map(is_library_work, working)):
        return True
    if not is_busy:
        return thread.running_s >= POLL_S * max(1, thread.wakeups)
    if is_driver and waits_for_gpu(window, look):
        return look.rank.calls is None and look.pause.step_s is None  # nothing would show it if its work did end
    stacks.update((thread.tid, stack.python) for stack in working)
    is_unknown = not any(stack.python for stack, _ in samples) or not _has_trained(look.pause)
    return is_unknown or len(stacks) > LOOP_STACKS or any(map(_TOOLS.search, thread.frames))


def _advanced(window: Window, look: Look, stacks: set[object], *, is_waiting: bool) -> bool:
    """Tells whether a rank made progress between a snapshot and the one before."""
    rank, span_s = look.rank, look.pause.span_s or 0.0
    if look.driver.doing in ("stopped", "debugger"):
        return False
    if is_waiting:
        if rank.in_gloo:
            return bool(look.driver.running_s >= POLL_S or rank.native_s >= TRANSFER_SHARE * span_s)
        return waits_for_gpu(window, look) and _computes(window, look, look.driver, stacks)
    # NCCL's own threads spin, so beside a GPU their CPU time tells nothing, once the job is set up.
    native_s = 0.0 if rank.has_accelerator and (look.pause.step_s or rank.calls) else rank.native_s
    return (
        look.driver.io_bytes >= OWN_BYTES_PER_S * span_s
        or rank.io_bytes >= RANK_BYTES_PER_S * span_s
        or rank.made_tensors
        or rank.grown_bytes >= GROWN_BYTES
        or max(native_s, rank.helpers_s) >= BUSY_SHARE * span_s
        or _was_served(window, look)
        or any(_computes(window, look, thread, stacks) for thread in rank.threads if thread.frames)
        or (not look.driver.frames and look.driver.running_s >= POLL_S)
    )


class Quiet(NamedTuple):
    """Tells for how long a rank has made no progress."""

    seconds: float
    has_worked: bool
    """It was seen to make progress before that."""
    has_woken: bool
    """It has run meanwhile, as a loop or a poll does."""


def quiet_of(window: Window, looks: Sequence[Look], *, is_waiting: bool) -> Quiet:
    """Goes back through a rank's snapshots, which come latest first, until one shows progress."""
    latest, stacks, places, has_woken = looks[0], set[object](), {_place(looks[0].driver)}, False
    for look, before in zip(looks, (*looks[1:], None), strict=True):
        places.add(_place((before or look).driver))
        # A loop comes back to its few places. A rank that waits has just one.
        is_looping = has_woken and not is_waiting
        has_moved = len(places) > LOOP_STACKS // 2 if is_looping else before and _has_moved(before.driver, look.driver)
        has_resumed = before and before.driver.doing == "stopped" and look.driver.doing != "stopped"
        if has_moved or has_resumed or (look.pause.span_s and _advanced(window, look, stacks, is_waiting=is_waiting)):
            return Quiet(latest.clock - look.clock, True, has_woken)
        has_woken |= bool(look.driver.wakeups) or look.driver.doing == "running"
    first = looks[-1]
    # Its other threads were not watched before the first snapshot, but they have done nothing since.
    return Quiet(latest.clock - first.clock + (first.driver.asleep_s or 0.0) * (len(looks) > 1), False, has_woken)
