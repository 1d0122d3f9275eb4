"""Gives each rank of a job its global number, and tells which ranks work together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stallwatch.probes.jobs.discovery.launches import RankStart, global_ranks
from stallwatch.probes.jobs.discovery.programs import ProgramCache
from stallwatch.probes.processes.table import Process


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
