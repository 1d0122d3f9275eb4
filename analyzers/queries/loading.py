"""Measures the parts of a thread's time that go to the loading of data."""

import re

from stallwatch.analyzers.loss import ThreadInterval
from stallwatch.analyzers.queries import python
from stallwatch.analyzers.queries.stacks import Frames
from stallwatch.analyzers.window import Window
from stallwatch.samples import Rank, Stack
from stallwatch.util.caches import stack_cache

# With workers, these frames are theirs. In the loop's own stack, they show a DataLoader with none.
_LOADS_A_BATCH = re.compile(r"\(_utils/fetch\.py:")


@stack_cache
def loads_a_batch(frames: Frames) -> bool:
    return any(map(_LOADS_A_BATCH.search, frames))


def sleeps(stack: Stack) -> bool:
    return any("nanosleep" in frame for frame in stack.frames)


def asleep_s(thread: Rank) -> float:
    return sum(wait.wait_s for wait in thread.waits if wait.kind == "sleep")


def crowded_s(thread: Rank) -> float:
    """Returns a thread's wait for a CPU behind the processes that the job's ranks have started."""
    return sum(holder.wait_s for holder in thread.behind_loaders)


def own_loading_s(window: Window, interval: ThreadInterval) -> float:
    """Returns a critical thread's time inside a DataLoader with no workers. Its waits for storage go to other cases."""
    if interval.loader_of:
        return 0.0
    stacks = python.running_at(window, interval.rank.tid, interval.clock)
    loading_s = sum(seconds for stack, seconds in stacks if loads_a_batch(stack.python))
    running_s = interval.ledger.running_s * loading_s / sum(seconds for _, seconds in stacks) if loading_s else 0.0
    return running_s + asleep_in_loading_s(window, interval)


def asleep_in_loading_s(window: Window, interval: ThreadInterval) -> float:
    """Returns the part of a thread's sleeps that is inside a DataLoader."""
    waits = python.waiting_at(window, interval.rank.tid, interval.clock) if asleep_s(interval.rank) else ()
    return sum(seconds for stack, seconds in waits if loads_a_batch(stack.python) and sleeps(stack))
