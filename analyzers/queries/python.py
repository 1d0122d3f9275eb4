"""Gives a thread's Python stacks, and the function that takes its time."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from stallwatch.analyzers.queries.stacks import Frames
from stallwatch.analyzers.window import Window
from stallwatch.samples import Jobs, Profile, Rank, Spied, Stack
from stallwatch.util.caches import stack_cache

# py-spy reports once in two or three seconds.
SPY_ROUND_S = 3.0
_LIBRARY = re.compile(r"\((<frozen |python3[\d.]*t?/|(multiprocessing|futures|json|re|collections|asyncio|importlib)/)")


def name_of(frame: str) -> str:
    return frame.rpartition(" (")[0]


def running(window: Window, tid: int, seconds: float) -> Iterator[tuple[Stack, float]]:
    """Yields a thread's on-CPU stacks, each with its seconds. They come from py-spy if the profile has no Python."""
    profiles = [one for one in window.last(Profile, seconds) if one.sees_python]
    for profile in profiles:
        yield from ((stack, stack.count / profile.hz) for stack in window.stacks_of(profile, tid))
    for spied in () if profiles else window.last(Spied, seconds):
        yield from ((stack, stack.count / spied.hz) for stack in spied.stacks if stack.tid == tid)


def waiting(window: Window, tid: int, seconds: float) -> Iterator[tuple[Stack, float]]:
    """Yields the stacks in which a thread was blocked, each with its seconds."""
    for sample in window.last(Jobs, seconds):
        yield from waits_in(window, sample, tid)


def waits_in(window: Window, sample: Jobs, tid: int) -> Sequence[tuple[Stack, float]]:
    """Returns the stacks in which a thread was blocked in one sample, each with its seconds."""
    return window.per_sample(
        sample, ("waits", tid), lambda: [(one, one.count / 1e6) for one in sample.waiting or () if one.tid == tid]
    )


def is_python(window: Window, rank: Rank, seconds: float) -> bool | None:
    """Tells whether a rank runs Python, or returns None if no stack of it was read."""
    found = None
    for stack, _ in chain(running(window, rank.tid, seconds), waiting(window, rank.tid, seconds)):
        if found := bool(stack.python):
            break
    return found


def running_at(window: Window, tid: int, clock: float) -> list[tuple[Stack, float]]:
    """Returns a thread's stacks on a CPU in one interval. py-spy's are not timed so well: its last round stands in."""
    profile = window.at(Profile, clock)
    if profile and profile.sees_python:
        return [(stack, stack.count / profile.hz) for stack in window.stacks_of(profile, tid)]
    rounds = window.last(Spied, window.ticks_s(1) + SPY_ROUND_S)
    return [(stack, stack.count / one.hz) for one in rounds for stack in one.stacks if stack.tid == tid]


def waiting_at(window: Window, tid: int, clock: float) -> Sequence[tuple[Stack, float]]:
    """Returns where a thread was blocked in one interval."""
    sample = window.at(Jobs, clock)
    return waits_in(window, sample, tid) if sample else ()


def is_read(window: Window) -> bool:
    """Tells whether Python frames are being read, by BPF or by py-spy."""
    profile = window.latest(Profile)
    return bool(profile and profile.sees_python) or any(one.stacks for one in window.last(Spied, 3 * SPY_ROUND_S))


def how_to_read(window: Window) -> str:
    """Returns what would let Python frames be read."""
    missing = window.missing(Spied)
    if missing and missing.enable:
        return missing.enable
    return "look with eBPF, as root, or with py-spy: `stallwatch check --pid PID` with no daemon"


def source_of_frames(window: Window) -> str:
    profile = window.latest(Profile)
    return profile.source if profile and profile.sees_python else "py-spy"


def sampling_hz(window: Window, clock: float) -> float:
    """Returns how many samples a second a running thread got in one interval."""
    sample = window.at(Profile, clock) or window.latest(Spied)
    return sample.hz if sample else 0.0


@stack_cache
def own_frames(python: Frames) -> Frames:
    """Drops the innermost frames of the standard library and of comprehensions, whose time counts as their caller's."""
    frames = tuple(frame for frame in python if not frame.startswith("["))
    while len(frames) > 1 and (_LIBRARY.search(frames[-1]) or name_of(frames[-1]).endswith(("comp>", "<genexpr>"))):
        frames = frames[:-1]
    return frames


class Hot(NamedTuple):
    """Holds a function's frame, and its share of a thread's time."""

    frame: str
    share: float


def hottest(stacks: Iterable[tuple[Stack, float]]) -> list[Hot]:
    """Returns up to three functions that take the most time, hottest first.

    Where no function has half of it to itself, the innermost one that has half with its callees comes first.
    """
    weights: defaultdict[Frames, int] = defaultdict(int)
    for stack, seconds in stacks:
        if (frames := own_frames(stack.python)) and (weight := round(1e6 * seconds)):
            weights[frames] += weight
    own: Counter[str] = Counter()
    for frames, weight in weights.items():
        own[frames[-1]] += weight
    whole = own.total()
    found = [Hot(frame, weight / whole) for frame, weight in own.most_common(3)]
    if found and found[0].share < 0.5:
        paths: defaultdict[Frames, int] = defaultdict(int)
        for frames, weight in weights.items():
            for depth in range(len(frames)):
                paths[frames[: depth + 1]] += weight
        if most := [path for path, weight in paths.items() if weight >= whole / 2]:
            deepest = max(most, key=len)
            found = [Hot(deepest[-1], paths[deepest] / whole), *(one for one in found if one.frame != deepest[-1])]
    return found[:3]
