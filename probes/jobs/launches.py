"""Tells which processes a launcher started as ranks, and which launcher that was.

torchrun, accelerate, mpirun and srun give each rank its number in a variable. Lightning does too, but its rank 0 is the
launcher and has none. `torch.multiprocessing.spawn` sets nothing: its ranks are siblings that have joined a group.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from stallwatch.probes.jobs.processes import Process
from stallwatch.probes.jobs.programs import NODE_VARIABLES, RANK_VARIABLES, Programs


class Start(NamedTuple):
    """How a rank was started."""

    launcher: Process
    child: Process
    """The process that the launcher made: the rank, a wrapper script above it, or the launcher where that is a rank."""


def find_starts(programs: Programs, workers: Collection[Process]) -> dict[Process, Start]:
    """Returns the ranks among `workers`, which are the processes that hold an accelerator or have a framework."""
    numbered = {worker: start for worker in workers if (start := _start_by_variables(programs, worker))}
    seats: defaultdict[Process, set[object]] = defaultdict(set)
    for worker, start in numbered.items():
        seats[start.launcher].add(programs.of(worker).seat)
    # Slurm gives a number also to a batch script, and so to all that it runs.
    starts = {
        rank: start
        for rank, start in numbered.items()
        if _is_first_of_its_seat(rank, start, numbered)
        and (programs.of(rank).has_peers or programs.of(rank).in_group or len(seats[start.launcher]) > 1)
    }
    launchers = {start.launcher for start in starts.values()}
    # A launcher may have a number of its own, as torchrun has under srun, and so may the parent of spawned ranks.
    starts |= _spawned(programs, [one for one in workers if one not in launchers and programs.of(one).in_group])
    children: defaultdict[Process, list[Process]] = defaultdict(list)
    for rank, start in starts.items():
        children[start.launcher].append(rank)
    for launcher in children:
        for above in (launcher, *launcher.ancestors()):
            if not programs.of(above).in_group:
                starts.pop(above, None)
    for launcher, ranks in children.items():
        if launcher in workers and _trains_too(programs, launcher, ranks):
            starts[launcher] = Start(launcher, launcher)
    return starts


def _start_by_variables(programs: Programs, worker: Process) -> Start | None:
    if not (seat := programs.of(worker).seat):
        return None
    *_, child = takewhile(lambda one: programs.of(one).seat == seat, (worker, *worker.ancestors()))
    return Start(child.parent, child) if child.parent else None


def _is_first_of_its_seat(worker: Process, start: Start, numbered: Mapping[Process, Start]) -> bool:
    """A rank's data loaders and other helpers inherit its variables."""
    return not any(numbered.get(ancestor) == start for ancestor in worker.ancestors())


def _spawned(programs: Programs, in_groups: Iterable[Process]) -> dict[Process, Start]:
    """Returns the members of a process group that got no number of their own from their common parent."""
    siblings: defaultdict[tuple[Process, object], list[Start]] = defaultdict(list)
    for member in in_groups:
        program = programs.of(member)
        launcher = next((one for one in member.ancestors() if not programs.of(one).is_forkserver), None)
        if launcher and programs.of(launcher).seat == program.seat:
            siblings[launcher, program.name].append(Start(launcher, member))
    return {
        start.child: start
        for starts in siblings.values()
        # Siblings that each run a rendezvous are separate jobs.
        if len(starts) > 1 and sum(programs.of(start.child).hosts_store for start in starts) <= 1
        for start in starts
    }


def _trains_too(programs: Programs, launcher: Process, ranks: Sequence[Process]) -> bool:
    """Whether a launcher has started its own program again for every local rank but the first."""
    own, theirs = programs.of(launcher), [programs.of(rank) for rank in ranks]
    return all(one.name == own.name and one.variables.get("LOCAL_RANK", 0) > 0 for one in theirs)


def global_ranks(programs: Programs, ranks: Sequence[Process]) -> list[int | None]:
    """Returns the number of each of one launcher's ranks, which are given in the order of their start."""
    variables = [programs.of(rank).variables for rank in ranks]
    for name in RANK_VARIABLES:
        numbers = [one.get(name) for one in variables]
        if None not in numbers and len(set(numbers)) == len(ranks):
            return numbers
    local = [one.get("LOCAL_RANK", 0) for one in variables]
    last = programs.of(ranks[-1])
    if len(ranks) == 1 and last.in_group and not last.seat:
        return [None]  # it is one of a group whose other ranks are out of sight
    if len(set(local)) < len(ranks):
        local = list(range(len(ranks)))
    # A number that all of them have inherited is that of their node.
    node = last.first_of((*NODE_VARIABLES, *RANK_VARIABLES)) or 0
    per_node = last.variables.get("LOCAL_WORLD_SIZE", max(local) + 1)
    return [node * per_node + number for number in local]
