"""Tells from two snapshots of a silent server whether it has worked in between, and which thread is its engine.

A hung server still accepts requests and answers health checks, so what that takes is no work.
"""

import re
from collections.abc import Iterator

from stallwatch.analyzers.pauses.progress import (
    BUSY_SHARE,
    GROWN_BYTES,
    POLL_S,
    RANK_BYTES_PER_S,
    TRANSFER_SHARE,
    Look,
    is_library_work,
    samples_of,
)
from stallwatch.analyzers.window import Window
from stallwatch.samples import JobPause, Profile, RankSnapshot, ThreadState

# Taking in a request costs at most this much.
ARRIVAL_S, ARRIVAL_BYTES = 0.002, 128 << 10
# An event loop that is seen waiting for clients has done no more than that, unless it ran for this share of the time.
SERVING_SHARE = 0.5
SAME_MOMENT_S = 5.0
_MODEL_LIBRARIES = re.compile(r"lib(torch|ggml|llama|onnxruntime|tensorflow|nvinfer|cublas|cudnn|mkl|\w*openblas)|jax")
# Where Python's own pools and loops wait for work.
_AT_REST = re.compile(
    r"_worker \(futures/thread\.py|(run|run_forever|run_until_complete) \((asyncio|uvloop)/|\w+ \(multiprocessing/"
)
_BLOCKED = ("file", "flush", "file lock", "driver", "stopped", "dead")
_ENGINE_NAMES = re.compile(r"engine|scheduler|worker", re.IGNORECASE)


def _works(window: Window, look: Look, thread: ThreadState, arrivals: int) -> bool:
    """Tells whether a Python thread has worked. A loop in the interpreter alone may be endless, and is no work."""
    span_s, own_s = look.pause.span_s or 0.0, thread.running_s - ARRIVAL_S * arrivals * (thread.doing != "sleep")
    samples = list(samples_of(window, look, thread.tid))
    working = [stack for stack, spins in samples if not spins]
    is_busy = own_s >= (SERVING_SHARE if thread.doing == "input" else BUSY_SHARE) * span_s
    if any(_MODEL_LIBRARIES.match(stack.library or "") for stack in working):
        return True
    if is_busy:
        return not samples or any(map(is_library_work, working))
    # A thread that steps between waits for its GPU runs for longer each time than one that polls.
    steps = thread.doing != "input" and own_s >= max(POLL_S * thread.wakeups, span_s / 100)
    is_served = bool(thread.wakeups and (thread.doing in ("file", "flush") or thread.kernel))
    return steps or is_served


def _native_work_s(window: Window, look: Look) -> float:
    """Returns the CPU time of a process's threads that run no Python, less their spinning beside a GPU."""
    if not look.rank.has_accelerator:
        return look.rank.native_s
    python = {thread.tid for thread in look.rank.threads if thread.frames}
    stacks = (stack for profile in window.last(Profile, window.hang_s) for stack in profile.stacks)
    tids = {stack.tid for stack in stacks if stack.pid == look.rank.pid} - python
    samples = [(stack.count, spins) for tid in tids for stack, spins in samples_of(window, look, tid)]
    total = sum(count for count, _ in samples)
    return look.rank.native_s * (sum(count for count, spins in samples if not spins) / total if total else 1.0)


def has_worked(window: Window, clock: float, pause: JobPause, arrivals: int) -> bool:
    """Judges the time since the previous snapshot, in which so many requests arrived."""
    span_s, looks = pause.span_s or 0.0, [Look(clock, pause, rank) for rank in pause.ranks]
    threads = [(look, one) for look in looks for one in look.rank.threads if one.running_s or one.wakeups]
    return any(_works(window, look, one, arrivals) for look, one in threads if one.frames or one.kernel) or any(
        _native_work_s(window, look) + look.rank.helpers_s >= TRANSFER_SHARE * span_s + ARRIVAL_S * arrivals
        or look.rank.io_bytes >= RANK_BYTES_PER_S * span_s + ARRIVAL_BYTES * arrivals
        or look.rank.grown_bytes >= GROWN_BYTES + ARRIVAL_BYTES * arrivals
        for look in looks
    )


def is_blocked(thread: ThreadState) -> bool:
    """Tells whether a thread waits in a way in which no idle server does."""
    if thread.doing == "lock":
        return thread.own is not None and not is_at_rest(thread)
    return thread.doing in _BLOCKED or bool(thread.kernel)


def is_at_rest(thread: ThreadState) -> bool:
    """Tells whether a thread waits for work, or for others to do it."""
    is_in_pool = thread.doing not in (*_BLOCKED, "running") and any(map(_AT_REST.match, thread.frames[-1:]))
    return is_in_pool or thread.doing in ("input", "queue", "join", "child")


def stopped_with(pause: JobPause, thread: ThreadState) -> bool:
    """Tells whether a thread may have last run when the server fell silent. One that slept before is a bystander."""
    return (thread.asleep_s or 0.0) < pause.stopped_s + SAME_MOMENT_S


def _threads(pause: JobPause) -> Iterator[tuple[RankSnapshot, ThreadState]]:
    """Yields each thread with its process. Dead children are left out: a server may never have waited for one."""
    return ((rank, one) for rank in pause.ranks for one in rank.threads if one.pid == rank.pid)


def engine_of(pause: JobPause, usual_tids: set[int]) -> tuple[RankSnapshot, ThreadState] | None:
    """Returns the thread that most likely holds the requests up. `usual_tids` are those that did the work before."""
    holders = {one.holder for _, one in _threads(pause) if one.doing == "gil"}

    def likelihood(pair: tuple[RankSnapshot, ThreadState]) -> tuple[object, ...]:
        rank, thread = pair
        is_in_work = not is_at_rest(thread)
        return (
            is_blocked(thread) and is_in_work,
            thread.tid in holders,
            is_in_work and stopped_with(pause, thread),
            is_in_work and thread.tid in usual_tids,
            is_in_work and thread.doing == "running",
            is_in_work and thread.own is not None,
            bool(_ENGINE_NAMES.search(thread.name)) or rank.has_accelerator,
            thread.tid in usual_tids,
            len(thread.frames),
        )

    if (found := max(_threads(pause), key=likelihood, default=None)) is None:
        return None
    rank, waiter = found
    return rank, next((one for one in rank.threads if _may_hold_lock(pause, one, waiter)), waiter)


def _may_hold_lock(pause: JobPause, thread: ThreadState, waiter: ThreadState) -> bool:
    """Tells whether a thread that is not blocked may hold the lock that another waits for, as a long request does."""
    if waiter.doing != "lock" or thread.own is None or is_blocked(thread) or is_at_rest(thread):
        return False
    function = (waiter.own_line or "").partition(":")[0]
    is_loading = pause.requests is not None and not pause.requests.answered and thread.doing in ("sleep", "socket")
    return is_loading or thread.doing == "running" or any(one.partition(":")[0] == function for one in thread.frames)
