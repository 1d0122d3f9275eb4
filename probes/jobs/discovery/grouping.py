"""Groups workers into jobs. A worker is a process that holds an accelerator, or has a framework such as PyTorch.

The workers of a Slurm job or a pod are one job. Elsewhere, the ranks that one launcher started are.
"""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping
from typing import NamedTuple

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.discovery.launches import Start, find_starts
from stallwatch.probes.jobs.discovery.members import Members
from stallwatch.probes.jobs.discovery.places import Places
from stallwatch.probes.jobs.discovery.programs import Programs
from stallwatch.probes.jobs.discovery.schedulers import STEP, Scheduled
from stallwatch.probes.processes.cgroups import Cgroup, Hierarchies
from stallwatch.probes.processes.table import Process
from stallwatch.samples import Origin

# Their children are no one job.
SUPERVISORS = ("systemd", "init", "sshd", "tmux", "screen", "containerd", "conmon", STEP, "bash", "zsh", "fish")


class _Home(NamedTuple):
    """The job that a worker belongs to."""

    id: str
    root: Process
    """The job has this process and its descendants."""
    is_settled: bool = True
    """False for a lone worker, which may yet turn out to be a launcher or a rank."""
    scheduled: Scheduled | None = None
    cgroup: Cgroup | None = None


class Grouping:
    def __init__(
        self, host: Host, places: Places, programs: Programs, hierarchies: Hierarchies, origin: Origin
    ) -> None:
        self._host, self._places, self._programs, self._hierarchies = host, places, programs, hierarchies
        self._origin = origin
        self._homes: dict[Process, _Home] = {}
        self._changes_seen = 0

    def jobs(self, workers: Collection[Process]) -> list[Members]:
        self._homes = {worker: self._homes[worker] for worker in workers if worker in self._homes}
        if len(self._homes) < len(workers) or self._changes_seen != self._programs.changes:
            self._changes_seen = self._programs.changes
            self._find_homes(workers)
        homes: dict[str, _Home] = {}
        tops: dict[Process, str] = {}
        # Of two jobs with one root, the launch gets it.
        for worker, home in sorted(self._homes.items(), key=lambda item: item[1].is_settled):
            homes[home.id] = home
            tops |= dict.fromkeys((worker, home.root) if home.root.alive else (worker,), home.id)
        jobs = {}
        for job_id, home in homes.items():
            processes = _subtrees((top for top, of_job in tops.items() if of_job == job_id), tops)
            processes |= self._places.in_cgroup(home.cgroup) if home.cgroup else {}
            jobs[job_id] = Members(job_id, self._origin, processes, None, home.scheduled)
        return list(jobs.values())

    def _find_homes(self, workers: Collection[Process]) -> None:
        starts = find_starts(self._programs, workers)
        launches = self._homes_of_launches(starts)
        for worker in sorted(workers, key=lambda one: (one.stat.started, one.pid)):
            known = self._homes.get(worker)
            if known and known.is_settled and (known.scheduled or not known.root.alive):
                continue  # a job keeps its id when its launcher has gone
            launch = next((launches[one] for one in (worker, *worker.ancestors()) if one in launches), None)
            self._homes[worker] = self._scheduled_home(worker) or launch or known or self._lone_home(worker)

    def _homes_of_launches(self, starts: Mapping[Process, Start]) -> dict[Process, _Home]:
        """Returns the home of each launch, under the processes whose descendants belong to it."""
        homes: dict[Process, _Home] = {}
        ids: dict[tuple[object, ...], str] = {}
        seats_taken: Counter[tuple[object, ...]] = Counter()
        for rank, (launcher, child) in sorted(starts.items(), key=lambda item: item[0].pid):
            if not self._is_shared(launcher):
                homes[launcher] = _Home(f"pid:{launcher.pid}", launcher)
                continue
            # Ranks that were started by hand are one job if they meet at one port.
            program, known = self._programs.of(rank), self._homes.get(rank)
            meeting = (launcher, program.variables.get("MASTER_PORT"), program.name)
            seat = (*meeting, program.seat)
            seats_taken[seat] += bool(program.seat)
            job_id = known.id if known and known.is_settled else f"pid:{child.pid}"
            homes[child] = _Home(ids.setdefault((*meeting, seats_taken[seat]), job_id), child)
        return homes

    def _is_shared(self, launcher: Process) -> bool:
        """Whether its other children may have nothing to do with the ranks, as a shell's."""
        program = self._programs.of(launcher)
        return not program.has_framework and (program.is_shell or self._supervises(launcher))

    def _supervises(self, process: Process) -> bool:
        return process.pid == 1 or process in self._places.own_lineage or process.name.startswith(SUPERVISORS)

    def _scheduled_home(self, worker: Process) -> _Home | None:
        places = self._places
        found = places.scheduled(worker) if self._origin == "accelerator" else places.scheduled_elsewhere(worker)
        if found is None:
            return None
        cgroup = self._hierarchies.named(self._host, found.cgroup) if found.cgroup else None
        return _Home(found.id, worker if cgroup else found.step or worker, True, found, cgroup)

    def _lone_home(self, worker: Process) -> _Home:
        """A worker that no launcher is seen to have started belongs to the worker or the program that did."""
        for ancestor in worker.ancestors():
            if ancestor in self._homes and ancestor not in self._places.own_lineage:
                return self._homes[ancestor]
        root = worker
        if self._origin == "accelerator":
            parent = worker.parent
            root = self._places.top_of_group(parent if parent and not self._supervises(parent) else worker)
        return _Home(f"pid:{root.pid}", root, is_settled=False)


def _subtrees(roots: Iterable[Process], tops: Container[Process]) -> dict[int, Process]:
    """Returns the roots and their descendants, without the subtrees of the other `tops`."""
    found, todo = {}, list(roots)
    while todo:
        process = todo.pop()
        found[process.pid] = process
        todo += (child for child in process.children.values() if child not in tops)
    return found
