"""Groups workers into jobs. A worker is a process that holds an accelerator, or has a framework such as PyTorch.

The workers of a Slurm job or a pod are one job. Elsewhere, the ranks that one launcher started are.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.discovery.launches import RankStart, find_starts
from stallwatch.probes.jobs.discovery.locator import JobMembers, ProcessLocator
from stallwatch.probes.jobs.discovery.programs import ProgramCache
from stallwatch.probes.jobs.discovery.schedulers import SLURMSTEPD, SchedulerJob
from stallwatch.probes.processes.cgroups import Cgroup, Hierarchies
from stallwatch.probes.processes.table import Process, with_descendants
from stallwatch.samples import Origin

# The children of these programs are unrelated to each other.
SUPERVISORS = ("systemd", "init", "sshd", "tmux", "screen", "containerd", "conmon", SLURMSTEPD, "bash", "zsh", "fish")


class _Assignment(NamedTuple):
    """Tells which job a worker belongs to."""

    id: str
    root: Process
    """The job has this process and its descendants."""
    is_settled: bool = True
    """False for a lone worker, which may yet turn out to be a launcher or a rank."""
    scheduled: SchedulerJob | None = None
    cgroup: Cgroup | None = None


class WorkerGrouper:
    """Assigns workers to jobs, and keeps each job's id stable from tick to tick."""

    def __init__(
        self, host: Host, locator: ProcessLocator, programs: ProgramCache, hierarchies: Hierarchies, origin: Origin
    ) -> None:
        self._host, self._locator, self._programs, self._hierarchies = host, locator, programs, hierarchies
        self._origin = origin
        self._assigned: dict[Process, _Assignment] = {}
        self._changes_seen = 0

    def jobs(self, workers: Collection[Process]) -> list[JobMembers]:
        """Returns the jobs of these workers, each with all its processes."""
        self._assigned = {worker: self._assigned[worker] for worker in workers if worker in self._assigned}
        if len(self._assigned) < len(workers) or self._changes_seen != self._programs.changes:
            self._changes_seen = self._programs.changes
            self._assign(workers)
        assigned: dict[str, _Assignment] = {}
        tops: dict[Process, str] = {}
        # If two jobs have one root, the settled one comes last and so gets it.
        for worker, assignment in sorted(self._assigned.items(), key=lambda item: item[1].is_settled):
            assigned[assignment.id] = assignment
            tops |= dict.fromkeys((worker, assignment.root) if assignment.root.alive else (worker,), assignment.id)
        jobs = {}
        for job_id, assignment in assigned.items():
            roots = (top for top, of_job in tops.items() if of_job == job_id)
            processes = with_descendants(roots, lambda child: child not in tops)
            processes |= self._locator.in_cgroup(assignment.cgroup) if assignment.cgroup else {}
            jobs[job_id] = JobMembers(job_id, self._origin, processes, None, assignment.scheduled)
        return list(jobs.values())

    def _assign(self, workers: Collection[Process]) -> None:
        starts = find_starts(self._programs, workers)
        launches = self._assign_launches(starts)
        for worker in sorted(workers, key=lambda one: (one.stat.started, one.pid)):
            known = self._assigned.get(worker)
            if known and known.is_settled and (known.scheduled or not known.root.alive):
                continue  # a job keeps its id when its launcher has gone
            launch = next((launches[one] for one in (worker, *worker.ancestors()) if one in launches), None)
            self._assigned[worker] = self._assign_by_scheduler(worker) or launch or known or self._assign_alone(worker)

    def _assign_launches(self, starts: Mapping[Process, RankStart]) -> dict[Process, _Assignment]:
        """Returns the job of each launch, keyed by the processes whose descendants belong to it."""
        assigned: dict[Process, _Assignment] = {}
        ids: dict[tuple[object, ...], str] = {}
        times_seen: Counter[tuple[object, ...]] = Counter()
        for rank, (launcher, child) in sorted(starts.items(), key=lambda item: item[0].pid):
            if not self._is_shared(launcher):
                assigned[launcher] = _Assignment(f"pid:{launcher.pid}", launcher)
                continue
            # Ranks that were started by hand are one job if they meet at one port.
            program, known = self._programs.of(rank), self._assigned.get(rank)
            rendezvous = (launcher, program.variables.get("MASTER_PORT"), program.name)
            identity = (*rendezvous, program.rank_variables)
            times_seen[identity] += bool(program.rank_variables)
            job_id = known.id if known and known.is_settled else f"pid:{child.pid}"
            assigned[child] = _Assignment(ids.setdefault((*rendezvous, times_seen[identity]), job_id), child)
        return assigned

    def _is_shared(self, launcher: Process) -> bool:
        """Returns whether a launcher's other children may be unrelated to the ranks, as a shell's are."""
        program = self._programs.of(launcher)
        return not program.has_framework and (program.is_shell or self._supervises(launcher))

    def _supervises(self, process: Process) -> bool:
        return process.pid == 1 or process in self._locator.own_lineage or process.name.startswith(SUPERVISORS)

    def _assign_by_scheduler(self, worker: Process) -> _Assignment | None:
        locator = self._locator
        found = locator.scheduled(worker) if self._origin == "accelerator" else locator.scheduled_elsewhere(worker)
        if found is None:
            return None
        cgroup = self._hierarchies.named(self._host, found.cgroup) if found.cgroup else None
        return _Assignment(found.id, worker if cgroup else found.step or worker, True, found, cgroup)

    def _assign_alone(self, worker: Process) -> _Assignment:
        """Assigns a worker that has no known launcher to the job of the worker or program that started it."""
        for ancestor in worker.ancestors():
            if ancestor in self._assigned and ancestor not in self._locator.own_lineage:
                return self._assigned[ancestor]
        root = worker
        if self._origin == "accelerator":
            parent = worker.parent
            root = self._locator.top_of_group(parent if parent and not self._supervises(parent) else worker)
        return _Assignment(f"pid:{root.pid}", root, is_settled=False)
