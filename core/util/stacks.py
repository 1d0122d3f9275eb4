"""Puts the threads of ranks into words, and merges the ranks that are at the same place."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from stallwatch.samples import Doing, RankSnapshot, ThreadState
from stallwatch.schema.stacks import StackGroup, ThreadStack

MAX_THREADS, MAX_RANGES = 16, 8
IN_COLLECTIVE, FOR_ITS_GPU = "waits in a collective", "waits for its GPU"
_WORDS: dict[Doing, str] = {
    "running": "runs",
    "lock": "waits for a lock",
    "event": "waits for an event or a condition",
    "queue": "waits on a queue",
    "join": "waits for a thread",
    "gil": "waits for the GIL",
    "loader": "waits for its DataLoader",
    "sleep": "sleeps",
    "file": "waits for a file",
    "flush": "waits for a file to be written out",
    "file lock": "waits for a file's lock",
    "pipe": "waits on a pipe",
    "socket": "waits on a socket",
    "child": "waits for a child process",
    "driver": "waits in the GPU's driver",
    "native": "waits in native code",
    "input": "waits for input",
    "debugger": "is held by a debugger",
    "stopped": "is stopped by a signal",
    "dead": "has died",
    "unknown": "waits",
}
_WITH_TARGET: dict[Doing, str] = {
    "file": "waits for the file {}",
    "flush": "waits for the file {} to be written out",
    "file lock": "waits for a lock on the file {}",
    "pipe": "waits on the pipe {}",
    "socket": "waits on a socket for {}",
    "driver": "waits in the GPU's driver, on {}",
    "stopped": "is {}",
    "dead": "has crashed, and is writing {}",
}


def doing_text(thread: ThreadState) -> str:
    """Says what a thread does, as in `waits for the file /data/x on the mount /data`."""
    with_target = _WITH_TARGET.get(thread.doing) if thread.target else None
    text = with_target.format(thread.target) if with_target else _WORDS[thread.doing]
    return text + (f" on the mount {thread.mount}" if thread.mount else "")


def ranges_text(numbers: Iterable[int]) -> str:
    """Lists numbers as in `0, 1 and 3` or `0-5 and 7`. Of many, the last are only counted."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = [part for run in runs[:MAX_RANGES] for part in ([f"{run[0]}-{run[-1]}"] if len(run) > 3 else map(str, run))]
    if rest := sum(map(len, runs[MAX_RANGES:])):
        parts.append(f"{rest} more")
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def ranks_text(ranks: Iterable[int | None], pids: Sequence[int]) -> str:
    """Names ranks by their numbers, as in `Ranks 0 and 1`, or by their PIDs if a number is unknown."""
    known = [rank for rank in ranks if rank is not None]
    several = len(pids) > 1
    if len(known) < len(pids):
        return f"{'Processes' if several else 'Process'} {ranges_text(pids)}"
    return f"{'Ranks' if several else 'Rank'} {ranges_text(known)}"


def _threads_of(rank: RankSnapshot, *, waits_for_gpu: bool) -> tuple[ThreadStack, ...]:
    first, *others = (
        ThreadStack(f"{one.name}{'' if one.pid == rank.pid else ', a child process'}", doing_text(one), one.frames)
        for one in (rank.threads[0], *sorted(rank.threads[1:], key=lambda one: one.own is None))
    )
    if rank.in_gloo and rank.threads[0].doing in ("native", "lock"):
        first = replace(first, doing=IN_COLLECTIVE)
    elif waits_for_gpu and rank.threads[0].doing in ("running", "native"):
        first = replace(first, doing=FOR_ITS_GPU)
    return first, *(replace(one, count=count) for one, count in Counter(others).items())


def merge_groups(groups: Iterable[StackGroup]) -> tuple[StackGroup, ...]:
    """Joins the groups whose first threads are alike, and returns the smallest first."""
    alike: dict[object, list[StackGroup]] = {}
    for group in (group for group in groups if group.threads):
        alike.setdefault((group.threads[0].doing, group.threads[0].frames), []).append(group)
    merged = (
        replace(
            same[0],
            ranks=tuple(sorted(rank for one in same for rank in one.ranks)),
            pids=tuple(pid for one in same for pid in one.pids),
            hosts=tuple(dict.fromkeys(host for one in same for host in one.hosts)),
        )
        for same in alike.values()
    )
    waits = IN_COLLECTIVE, FOR_ITS_GPU
    return tuple(sorted(merged, key=lambda one: (len(one.pids), one.threads[0].doing in waits, one.ranks)))


def stacks_of(ranks: Iterable[RankSnapshot], waiting_for_gpu: Collection[int] = ()) -> tuple[StackGroup, ...]:
    """Returns the stacks of a job's ranks, with equal ranks merged.

    A rank spins while it waits for its GPU, so one look shows it running. `waiting_for_gpu` has the PIDs of such ranks.
    """
    return merge_groups(
        StackGroup(
            ranks=() if rank.rank is None else (rank.rank,),
            pids=(rank.pid,),
            threads=_threads_of(rank, waits_for_gpu=rank.pid in waiting_for_gpu)[:MAX_THREADS],
            native_threads=rank.native_threads,
        )
        for rank in ranks
        if rank.threads
    )
