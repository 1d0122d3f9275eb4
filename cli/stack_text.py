"""Formats the merged stacks of a job's ranks as text."""

from collections.abc import Iterable, Iterator

from stallwatch.schema.fleets import fold
from stallwatch.schema.stacks import StackGroup, Stacks, ThreadStack
from stallwatch.text import count, printable
from stallwatch.util.stacks import ranks_text

# A verdict shows so many groups and threads, and of each thread the innermost frames.
BRIEF_GROUPS, BRIEF_THREADS, BRIEF_FRAMES = 3, 3, 6


def _thread_lines(thread: ThreadStack, most_frames: int | None) -> Iterator[str]:
    yield f"  {thread.name}{f' ({thread.count} alike)' * (thread.count > 1)} {thread.doing}"
    frames = thread.frames[::-1]
    yield from (f"      {frame}" for frame in frames[:most_frames])
    if most_frames and len(frames) > most_frames:
        yield f"      and {count(len(frames) - most_frames, 'outer frame')}"


def _group_lines(group: StackGroup, *, brief: bool) -> Iterator[str]:
    where = f" on {fold(group.hosts)}" if group.hosts else ""
    pid = f", PID {group.pids[0]}" if len(group.pids) == len(group.ranks) == 1 else ""
    yield f"{ranks_text(group.ranks, group.pids)}{where}{pid}"
    threads = group.threads[: BRIEF_THREADS if brief else None]
    for thread in threads:
        yield from _thread_lines(thread, BRIEF_FRAMES if brief else None)
    if rest := sum(thread.count for thread in group.threads[len(threads) :]):
        yield f"  and {count(rest, 'more thread')}"
    elif group.native_threads and not brief:
        yield f"  and {count(group.native_threads, 'thread')} with no Python"


def stack_lines(groups: Iterable[StackGroup], *, brief: bool = False) -> list[str]:
    """Returns the lines of these groups, with the innermost frame first. Each is safe for a terminal."""
    every = list(groups)
    shown = every[: BRIEF_GROUPS if brief else None]
    lines = [printable(line) for group in shown for line in _group_lines(group, brief=brief)]
    return lines + [f"and {count(len(every) - len(shown), 'more group')} of ranks"] * (len(every) > len(shown))


def stacks_text(stacks: Stacks) -> str:
    """Formats the result of `stacks`."""
    blocks = [
        "\n".join([printable(f"Job {job.id} ({job.name})"), *stack_lines(job.groups), *filter(None, [job.reason])])
        for job in stacks.jobs
    ]
    by_reason: dict[str, list[str]] = {}
    for node, reason in stacks.unanswered.items():
        by_reason.setdefault(reason, []).append(node)
    blocks += (printable(f"No stacks from {fold(nodes)}: {reason}") for reason, nodes in by_reason.items())
    return "\n\n".join(blocks)
