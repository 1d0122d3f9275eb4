"""Keeps each job's launched ranks and their numbers from tick to tick, until one of its processes changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stallwatch.probes.jobs.discovery.launches import RankNumber, RankNumbering, RankStart, find_starts
from stallwatch.probes.jobs.discovery.locator import JobMembers
from stallwatch.probes.jobs.discovery.programs import ProgramCache
from stallwatch.probes.jobs.discovery.ranks import Holders, holds_by_itself
from stallwatch.probes.processes.table import Process

# A launcher may lie outside of the job, where its end goes unnoticed. So nothing is kept for longer than this.
KEEP_TICKS = 10


@dataclass
class _Launch:
    """Holds what was worked out for one job, and the facts that it rests on."""

    facts: object
    starts: dict[Process, RankStart]
    ranks: Sequence[Process] = ()
    numbers: dict[Process, RankNumber] = field(default_factory=dict)


class LaunchCache:
    """Finds and numbers the ranks that launchers have started."""

    def __init__(self, programs: ProgramCache) -> None:
        self._programs, self._numbering = programs, RankNumbering(programs)
        self._by_job: dict[str, _Launch] = {}
        self._ticks = 0

    def next_tick(self) -> None:
        self._ticks += 1
        self._numbering.next_tick()
        if self._ticks % KEEP_TICKS == 0:
            self._by_job = {}

    def starts(self, job: JobMembers, held: Holders) -> Mapping[Process, RankStart]:
        """Returns the processes that a launcher started as ranks."""
        alive = [one for one in job.processes.values() if one.alive]
        facts = self._programs.changes, [(one, one.parent, one.stat.name, one in held) for one in alive]
        if (known := self._by_job.get(job.id)) is None or known.facts != facts:
            workers = {one for one in alive if holds_by_itself(one, held)}
            workers = workers or {one for one in alive if self._programs.of(one).has_framework}
            known = self._by_job[job.id] = _Launch(facts, find_starts(self._programs, workers))
        return known.starts

    def numbers(self, job: JobMembers, ranks: Sequence[Process]) -> Mapping[Process, RankNumber]:
        """Returns the number of each rank. Call it after `starts`."""
        known = self._by_job[job.id]
        if ranks != known.ranks:
            known.ranks, known.numbers = ranks, self._numbering.numbers(ranks, known.starts)
        return known.numbers
