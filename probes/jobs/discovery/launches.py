"""Tells which processes a launcher started as ranks, which launcher that was, and the ranks' numbers.

torchrun, accelerate, mpirun and srun give each rank its number in a variable. Lightning does too, but its rank 0 is the
launcher and has none. `torch.multiprocessing.spawn` sets nothing: its ranks are siblings that have joined a group.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from stallwatch.probes.jobs.discovery.programs import NODE_VARIABLES, RANK_VARIABLES, ProgramCache
from stallwatch.probes.processes.table import Process

LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "mpirun", "srun")


class RankStart(NamedTuple):
    """Tells which launcher started a rank, and through which child process."""

    launcher: Process
    child: Process
    """The process that the launcher made: the rank, a wrapper script above it, or the launcher where that is a rank."""


def find_starts(programs: ProgramCache, workers: Collection[Process]) -> dict[Process, RankStart]:
    """Returns the ranks among `workers`, which are the processes that hold an accelerator or have a framework."""
    numbered = {worker: start for worker in workers if (start := _start_by_variables(programs, worker))}
    variable_sets: defaultdict[Process, set[object]] = defaultdict(set)
    for worker, start in numbered.items():
        variable_sets[start.launcher].add(programs.of(worker).rank_variables)
    # Slurm gives a number also to a batch script, and so to all that it runs.
    starts = {
        rank: start
        for rank, start in numbered.items()
        if _is_topmost(rank, start, numbered)
        and (programs.of(rank).has_peers or programs.of(rank).in_group or len(variable_sets[start.launcher]) > 1)
    }
    peers = {rank for rank, start in starts.items() if _is_a_copy(programs, rank, start.launcher)}
    first_ranks = {starts[rank].launcher for rank in peers} - {
        start.launcher for rank, start in starts.items() if rank not in peers and _is_first_local(programs, rank, start)
    }
    # What else a rank starts inherits the variables that the rank has set for itself.
    starts = {
        rank: start
        for rank, start in starts.items()
        if rank in peers or not (start.launcher in first_ranks or _is_helper(programs, rank, start.launcher))
    }
    launchers = {start.launcher for start in starts.values()}
    # A launcher may have a number of its own, as torchrun has under srun, and so may the parent of spawned ranks.
    starts |= _spawned(programs, [one for one in workers if one not in launchers and programs.of(one).in_group])
    for above in {one for start in starts.values() for one in (start.launcher, *start.launcher.ancestors())}:
        if not programs.of(above).in_group:
            starts.pop(above, None)
    return starts | {rank: RankStart(rank, rank) for rank in first_ranks if rank in workers}


def _is_a_copy(programs: ProgramCache, rank: Process, launcher: Process) -> bool:
    """Returns whether a launcher has started its own program again, as a local rank other than the first."""
    own = programs.of(rank)
    return own.name == programs.of(launcher).name and own.variables.get("LOCAL_RANK", 0) > 0


def _is_first_local(programs: ProgramCache, rank: Process, start: RankStart) -> bool:
    """Returns whether a launcher has also started its own program as the first local rank, and so does not train."""
    own, launcher = programs.of(rank), programs.of(start.launcher)
    return own.name == launcher.name and not launcher.in_group


def _is_helper(programs: ProgramCache, process: Process, parent: Process) -> bool:
    """Returns whether a process is a mere helper of a rank: its parent is in a process group, and it is not."""
    return programs.of(parent).in_group and not programs.of(process).in_group


def _start_by_variables(programs: ProgramCache, worker: Process) -> RankStart | None:
    """Finds a worker's launcher: the nearest ancestor whose rank variables differ from the worker's."""
    if not (variables := programs.of(worker).rank_variables):
        return None
    *_, child = takewhile(lambda one: programs.of(one).rank_variables == variables, (worker, *worker.ancestors()))
    return RankStart(child.parent, child) if child.parent else None


def _is_topmost(worker: Process, start: RankStart, numbered: Mapping[Process, RankStart]) -> bool:
    """Returns whether no ancestor has the same start. A rank's data loaders and other helpers inherit its variables."""
    return not any(numbered.get(ancestor) == start for ancestor in worker.ancestors())


def _spawned(programs: ProgramCache, in_groups: Iterable[Process]) -> dict[Process, RankStart]:
    """Returns the members of a process group that got no number of their own from their common parent."""
    siblings: defaultdict[tuple[Process, object], list[RankStart]] = defaultdict(list)
    for member in in_groups:
        program = programs.of(member)
        launcher = next((one for one in member.ancestors() if not programs.of(one).is_forkserver), None)
        if launcher and programs.of(launcher).rank_variables == program.rank_variables:
            siblings[launcher, program.name].append(RankStart(launcher, member))
    return {
        start.child: start
        for starts in siblings.values()
        # Siblings that each run a rendezvous are separate jobs.
        if len(starts) > 1 and sum(programs.of(start.child).hosts_store for start in starts) <= 1
        for start in starts
    }


def global_ranks(programs: ProgramCache, ranks: Sequence[Process]) -> list[int | None]:
    """Returns the number of each of one launcher's ranks, which are given in the order of their start."""
    if len(ranks) == 1 and programs.of(ranks[0]).name in LAUNCHERS:
        return [None]  # it stands in for ranks that have yet to start, or have ended
    variables = [programs.of(rank).variables for rank in ranks]
    for name in RANK_VARIABLES:
        numbers = [one.get(name) for one in variables]
        if None not in numbers and len(set(numbers)) == len(ranks):
            return numbers
    local = [one.get("LOCAL_RANK", 0) for one in variables]
    last = programs.of(ranks[-1])
    if len(ranks) == 1 and last.in_group and not last.rank_variables:
        return [None]  # it is one of a group whose other ranks we cannot see
    if len(set(local)) < len(ranks):
        # Rank 0 runs the rendezvous. If it was not started first, the order tells nothing.
        first = next((at for at, rank in enumerate(ranks) if programs.of(rank).hosts_store), 0)
        if first:
            return [0 if at == first else 1 if len(ranks) == 2 else None for at in range(len(ranks))]
        local = list(range(len(ranks)))
    # A number that all of them have inherited is that of their node.
    node = last.first_of((*NODE_VARIABLES, *RANK_VARIABLES)) or 0
    per_node = last.variables.get("LOCAL_WORLD_SIZE", max(local) + 1)
    return [node * per_node + number for number in local]


class RankNumber(NamedTuple):
    """Holds a rank's global number, if that is known."""

    rank: int | None
    launcher: int | None = None
    """The launcher's PID, if the job holds several launches whose numbers collide."""


class RankNumbering:
    """Numbers the ranks of jobs.

    It remembers the ranks that have ended, so that the others keep the numbers that they got by the order of launch.
    """

    def __init__(self, programs: ProgramCache) -> None:
        self._programs = programs
        self._launches: dict[Process, dict[Process, int | None]] = {}
        """For each rank, the numbers of all the ranks of its launch."""

    def next_tick(self) -> None:
        self._launches = {rank: numbers for rank, numbers in self._launches.items() if rank.alive}

    def numbers(self, ranks: Sequence[Process], starts: Mapping[Process, RankStart]) -> dict[Process, RankNumber]:
        """Returns the number of each of a job's ranks."""
        launches: defaultdict[Process | None, list[Process]] = defaultdict(list)
        for rank in sorted(ranks, key=lambda one: (one.stat.started, one.pid)):
            launches[starts[rank].launcher if rank in starts else None].append(rank)
        numbers: dict[Process, int | None] = {}
        for peers in launches.values():
            known = self._launches.get(peers[0], {})
            has_lost_ranks = set(peers) < known.keys() and not all(rank.alive for rank in known)
            if not has_lost_ranks:
                known = dict(zip(peers, global_ranks(self._programs, peers), strict=True))
            self._launches |= dict.fromkeys(peers, known)
            numbers |= {rank: known[rank] for rank in peers}
        collide = len(launches) > 1 and len(set(numbers.values())) < len(numbers)
        return {
            rank: RankNumber(numbers[rank], (launcher or rank).pid if collide else None)
            for launcher, peers in launches.items()
            for rank in peers
        }
