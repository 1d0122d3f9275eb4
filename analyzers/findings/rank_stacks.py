"""Tells from the stacks of a job's ranks which of them wait in a collective, and what the others do."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from stallwatch.analyzers.findings.rank_words import hosts_of, name_ranks
from stallwatch.analyzers.queries.phases import COMPILATION, is_in_compiler, phase_named_by
from stallwatch.analyzers.queries.python import name_of
from stallwatch.samples.ranks import RankStack, RankStates
from stallwatch.text import some_of

LOADER, LOCK, RENDEZVOUS, DEBUGGER = "its data loader", "a lock or another thread", "the rendezvous", "a debugger"
_COLLECTIVE = re.compile(
    r"_?(?:monitored_)?"
    r"(barrier|all_reduce|all_gather|reduce_scatter|all_to_all"
    r"|broadcast|reduce|gather|scatter|send|recv)"
    r"\w* \(\w+/(?:distributed_c10d|_functional_collectives)\.py"
)
# On a GPU a collective is only enqueued, so a rank waits for it wherever it next needs a result.
_MAY_WAIT = re.compile(
    r"(?:synchronize|wait) \((?:cuda|xpu)/|(?:_engine_run_backward|backward) \((?:autograd/|torch/_tensor)"
    r"|_(?:sync_\w+|distributed_broadcast_coalesced|pre_forward|verify_param\w+)"
    r" \((?:parallel/distributed|distributed/utils)"
)
_WAITS = {
    DEBUGGER: re.compile(r"\((?:\w+/)?(?:pdb|bdb|pydevd\w*|code)\.py|\((?:IPython|ipykernel|ipdb)/"),
    RENDEZVOUS: re.compile(r"(?:init_process_group|new_group) \(\w+/distributed_c10d|\(distributed/rendezvous\.py"),
    LOADER: re.compile(r"_(?:try_)?get_data \(data/dataloader\.py"),
}
_LOCK = re.compile(r"(?:wait|acquire|join|__enter__|_wait_for_tstate_lock) \((?:[\w.]+/)?(?:threading|synchronize)\.py")
_TRAINING = re.compile(r"(?:\w+_)?(?:train\w*|fit|epoch|step|forward|backward)(?:_\w+)?")
_SERVING = re.compile(r"\((?:[\w.]+/)?(?:selectors|socketserver|base_events|runners)\.py")


def _python_frames(stack: RankStack) -> list[str]:
    return [frame for frame in stack.frames if ".py:" in frame]


def collective_in(stack: RankStack) -> str | None:
    """Returns the collective that a rank has called, such as `all-reduce`."""
    match = next(filter(None, map(_COLLECTIVE.match, stack.frames)), None)
    return match[1].replace("_", "-") if match else None


def awaited_by(stack: RankStack) -> str | None:
    """Returns what a rank waits for, if its frames tell."""
    named = next((name for name, frame in _WAITS.items() if any(map(frame.search, stack.frames))), None)
    return named or (LOCK if any(map(_LOCK.match, _python_frames(stack)[-1:])) else None)


def long_phase_of(stack: RankStack) -> str | None:
    """Returns the phase that a rank is in, if it is one that others rightly wait for, such as a checkpoint."""
    if awaited_by(stack) == DEBUGGER:
        return DEBUGGER
    if is_in_compiler(stack.frames):
        return COMPILATION
    return next(filter(None, map(phase_named_by, stack.frames)), None)


def is_in_training(stack: RankStack) -> bool:
    """Tells whether a stack is that of a training loop, and not of a server, a shell or a notebook."""
    is_named = any(_TRAINING.fullmatch(name_of(frame).rpartition(".")[2]) for frame in stack.frames)
    return (is_named or awaited_by(stack) == LOADER) and not any(map(_SERVING.search, _python_frames(stack)[-3:]))


def is_still(stack: RankStack) -> bool:
    """Tells whether a rank was at the same place in two looks."""
    return stack.looks > 1 and not stack.has_moved


def activity(stack: RankStack) -> str:
    """Returns what a rank does, as in `waits for its data loader in run_epoch (loop.py:118)`."""
    innermost = (_python_frames(stack) or [*stack.frames, "an unknown place"])[-1]
    place = stack.line or innermost
    if awaited := awaited_by(stack):
        return f"waits {'in' if awaited in (RENDEZVOUS, DEBUGGER) else 'for'} {awaited}, in {place}"
    inside = f", inside {innermost}" if innermost != place else ""
    return f"{'is blocked' if stack.is_blocked else 'runs'} in {place}{inside}"


class Split(NamedTuple):
    """Divides the ranks into those that wait for the others, and the rest."""

    waiters: list[RankStack]
    others: list[RankStack]
    collective: str | None
    """What most of the waiters have called. None if they only wait for the GPU, or in a backward pass."""


def split_by_wait(stacks: Sequence[RankStack]) -> Split:
    """Returns which ranks wait in a collective. Where none has called one, those that may wait for one count."""
    names = [collective_in(stack) for stack in stacks]
    are_waiting = [
        bool(name) or any(map(_MAY_WAIT.match, _python_frames(stack)[-1:]))
        for name, stack in zip(names, stacks, strict=True)
    ]
    # Such a wait is often in the job's own line, as in `loss.item()`. Most ranks then spin at the same place.
    place, ranks_there = Counter(tuple(_python_frames(stack)) for stack in stacks).most_common(1)[0]
    if 2 * ranks_there > len(stacks) > 2:
        for at, stack in enumerate(stacks):
            spins = not (stack.is_blocked or awaited_by(stack) or long_phase_of(stack))
            are_waiting[at] |= spins and tuple(_python_frames(stack)) == place
    usual = Counter(filter(None, names)).most_common(1)
    return Split(
        [stack for stack, is_waiting in zip(stacks, are_waiting, strict=True) if is_waiting],
        [stack for stack, is_waiting in zip(stacks, are_waiting, strict=True) if not is_waiting],
        usual[0][0] if usual else None,
    )


def ranks_of(stacks: Sequence[RankStack]) -> tuple[int, ...]:
    """Returns the global ranks of these stacks, as far as they are known."""
    return tuple(sorted(stack.rank for stack in stacks if stack.rank is not None))


def name_stacks(stacks: Sequence[RankStack]) -> str:
    """Names the ranks of these stacks, or their processes where a rank is unknown."""
    if len(ranks := ranks_of(stacks)) == len(stacks):
        return name_ranks(ranks)
    return f"PID{'s' * (len(stacks) > 1)} {some_of(str(stack.pid) for stack in stacks)}"


def hosts_of_stacks(stacks: Sequence[RankStack], job: RankStates) -> tuple[str, ...]:
    return tuple(sorted({stack.host for stack in stacks if stack.host} or hosts_of(ranks_of(stacks), job)))


def remedy_for(stack: RankStack) -> str:
    """Returns where to look next, for a rank that is stuck at this stack."""
    if awaited_by(stack) == LOADER:
        return f"See what its loader's workers do: `py-spy dump --subprocesses --pid {stack.pid}`."
    return f"See its other threads, and what it waits for in native code: `py-spy dump --native --pid {stack.pid}`."
