"""What Python frames say of a thread: the phase that it is in, and the function that takes its time."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from stallwatch.analyzers.loss import Loss, Turn
from stallwatch.analyzers.stacks import Frames
from stallwatch.analyzers.window import Window
from stallwatch.samples import Jobs, Profile, Rank, Spied, Stack

# A phase has to hold this much of an interval's stacks.
PHASE_SHARE = 0.3
# The names that PyTorch, Lightning, Transformers, DeepSpeed, Megatron, Keras and most scripts give these phases.
# A bare `checkpoint` is left out: it also means recomputing activations, which is training.
_PHASES = {
    "start-up": re.compile(r"_find_and_load|from_pretrained|_?load_(state_dict|\w*checkpoint|weights|model)\w*"),
    "evaluation": re.compile(r"_?((run|do)_)?(eval|evaluate|evaluation|val|valid|validate|validation)(_(?!frame)\w+)?"),
    "a checkpoint": re.compile(r"_?(save|write)_(state_dict|\w*(checkpoint|ckpt)|weights|model|pretrained)\w*"),
}
_LIBRARY = re.compile(r"\((<frozen |python3[\d.]*t?/|(multiprocessing|futures|json|re|collections|asyncio|importlib)/)")


def name_of(frame: str) -> str:
    return frame.rpartition(" (")[0]


@lru_cache(maxsize=4096)
def _phase_of(frames: Frames) -> str | None:
    for frame in frames:
        name = name_of(frame).rpartition(".")[2]
        if "(torch/serialization.py" in frame and name == "save":
            return "a checkpoint"
        if "(loops/evaluation_loop.py" in frame:  # Lightning fetches its batches outside the step
            return "evaluation"
        if phase := next((phase for phase, names in _PHASES.items() if names.fullmatch(name)), None):
            return phase
    return None


def running(window: Window, tid: int, seconds: float) -> Iterator[tuple[Stack, float]]:
    """A thread's stacks on a CPU, each with its seconds; from py-spy where the profile has no Python."""
    profiles = [one for one in window.last(Profile, seconds) if one.sees_python]
    for profile in profiles:
        yield from ((stack, stack.count / profile.hz) for stack in window.stacks_of(profile, tid))
    for spied in () if profiles else window.last(Spied, seconds):
        yield from ((stack, stack.count / spied.hz) for stack in spied.stacks if stack.tid == tid)


def waiting(window: Window, tid: int, seconds: float) -> Iterator[tuple[Stack, float]]:
    for sample in window.last(Jobs, seconds):
        yield from ((stack, stack.count / 1e6) for stack in sample.waiting or () if stack.tid == tid)


def is_python(window: Window, rank: Rank, seconds: float) -> bool | None:
    """None where frames are not read."""
    stacks = [stack for stack, _ in (*running(window, rank.tid, seconds), *waiting(window, rank.tid, seconds))]
    return any(stack.python for stack in stacks) if stacks else None


def phase(window: Window, turn: Turn) -> str | None:
    """What the rank does other than train, if its frames show it."""
    tid, weights = turn.top.tid, Counter[str | None]()
    profile, jobs, spied = window.at(Profile, turn.clock), window.at(Jobs, turn.clock), window.last(Spied, 3.0)
    for stack in window.stacks_of(profile, tid) if profile else ():
        weights[_phase_of(stack.python)] += round(1e6 * stack.count / profile.hz) if profile and stack.python else 0
    for stack in (jobs and jobs.waiting) or ():
        weights[_phase_of(stack.python)] += stack.count if stack.tid == tid and stack.python else 0
    for stack in (stack for sample in spied for stack in sample.stacks if stack.tid == tid):
        weights[_phase_of(stack.python)] += stack.count
    return next(
        (name for name, weight in weights.items() if name and weight >= PHASE_SHARE * weights.total() > 0), None
    )


def phase_during(window: Window, loss: Loss) -> str | None:
    return next(filter(None, (phase(window, turn) for turn in loss.turns)), None)


@lru_cache(maxsize=4096)
def own_frames(python: Frames) -> Frames:
    """Time in the standard library, or in a comprehension, is its caller's."""
    frames = tuple(frame for frame in python if not frame.startswith("["))
    while len(frames) > 1 and (_LIBRARY.search(frames[-1]) or name_of(frames[-1]).endswith(("comp>", "<genexpr>"))):
        frames = frames[:-1]
    return frames


class Hot(NamedTuple):
    frame: str
    share: float


def hottest(stacks: Iterable[tuple[Stack, float]]) -> list[Hot]:
    """The functions that hold the time, most first.

    Where no function has half of it to itself, the innermost one that has half with its callees comes first.
    """
    own: Counter[str] = Counter()
    paths: Counter[Frames] = Counter()
    for stack, seconds in stacks:
        frames = own_frames(stack.python)
        if frames and (weight := round(1e6 * seconds)):
            own[frames[-1]] += weight
            paths.update({frames[: depth + 1]: weight for depth in range(len(frames))})
    whole = own.total()
    found = [Hot(frame, weight / whole) for frame, weight in own.most_common(3)]
    if found and found[0].share < 0.5 and (most := [path for path, weight in paths.items() if weight >= whole / 2]):
        deepest = max(most, key=len)
        found = [Hot(deepest[-1], paths[deepest] / whole), *(one for one in found if one.frame != deepest[-1])]
    return found[:3]
