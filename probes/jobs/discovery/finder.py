"""Decides which processes make up which job.

The jobs are those that a user named, and those that hold accelerators. A node with no accelerator has those that
run a framework such as PyTorch, and while none of these is active, its busiest process groups. A job that has
answered requests stays one until it ends.
"""

from collections.abc import Iterable, Mapping

from stallwatch.probes.jobs.discovery.busiest import ACTIVE_TICKS, BUSY_SHARE, BusiestGroups
from stallwatch.probes.jobs.discovery.gpu_users import GpuUsers
from stallwatch.probes.jobs.discovery.grouping import WorkerGrouper
from stallwatch.probes.jobs.discovery.locator import JobMembers, ProcessLocator
from stallwatch.probes.jobs.discovery.programs import FRAMEWORK_PAGES, ProgramCache
from stallwatch.probes.jobs.discovery.schedulers import SchedulerJob
from stallwatch.probes.jobs.discovery.servers import ServerFinder
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.cgroups import Hierarchies
from stallwatch.probes.processes.table import Process, ProcessTable, with_descendants
from stallwatch.probes.processes.targets import Target
from stallwatch.samples.requests import Requests

MAX_FRAMEWORK_JOBS = 32
# Sleeping processes are looked at in so many ticks, if they are as large as a rank is at least.
FIRST_TICKS, RANK_PAGES = 3, 4 * FRAMEWORK_PAGES


class JobFinder:
    """Finds the node's jobs in each tick."""

    def __init__(
        self,
        context: Context,
        table: ProcessTable,
        gpu_users: GpuUsers,
        hierarchies: Hierarchies,
        programs: ProgramCache,
    ) -> None:
        self._context, self._table, self._gpu_users, self._programs = context, table, gpu_users, programs
        host = context.host
        self._locator = ProcessLocator(host, table)
        self._by_accelerator = WorkerGrouper(host, self._locator, programs, hierarchies, "accelerator")
        self._by_framework = WorkerGrouper(host, self._locator, programs, hierarchies, "framework")
        self._busiest = BusiestGroups(host, table, self._locator)
        self._servers = ServerFinder(host, table, self._locator, programs)
        self._serving: dict[str, bool] = {}
        """Whether each server had requests in the last tick."""
        self._named: dict[Target, dict[int, Process]] = {}
        self._workers: set[Process] = set()
        """The processes with a framework that have been seen at work."""
        self._busy_at: dict[str, int] = {}
        """The tick on which each named or framework job last wanted a CPU."""
        self._working: frozenset[int] = frozenset()
        self._ticks = 0

    def jobs(self, demand: Mapping[int, float]) -> list[JobMembers]:
        """Returns the jobs of this tick. `demand` is the share of a core that each process used or waited for."""
        self._ticks += 1
        self._locator.next_tick()
        self._programs.next_tick()
        self._servers.next_tick()
        requests = self._context.latest(Requests)  # of the last tick, since that probe runs after this one
        self._serving = {one.id: bool(one.busy_s or one.reason) for one in requests.jobs} if requests else {}
        self._working = frozenset(self._context.working_pids)
        self._named = {target: self._members_of(target) for target in self._context.targets}
        jobs = {
            target.id: JobMembers(target.id, "named", processes, target.cgroup, self._enclosing_job(target, processes))
            for target, processes in self._named.items()
            if processes or target.cgroup
        }
        taken = {pid for target, processes in self._named.items() if target.permanent for pid in processes}
        for job in self._discover(list(jobs.values()), demand) if self._context.find_jobs else ():
            if taken.isdisjoint(job.processes):
                jobs.setdefault(job.id, job)
        for job in jobs.values():
            self._programs.read(job.processes.values(), self._working)
            job.processes = {pid: one for pid, one in job.processes.items() if not self._is_ours(one)}
            job.serves = job.id in self._serving
        return [job for job in jobs.values() if job.processes or job.cgroup]

    def _is_ours(self, process: Process) -> bool:
        is_helper = self._context.host.live and process.pid in self._context.helpers
        return is_helper or process is self._locator.own or self._programs.of(process).is_ours

    def _enclosing_job(self, target: Target, processes: Mapping[int, Process]) -> SchedulerJob | None:
        """Returns the Slurm job or the pod that a named job is a part of."""
        found = self._locator.scheduled(processes[min(processes)]) if processes else None
        is_wider = found and target.cgroup and not f"{target.cgroup.path}/".startswith(found.cgroup or "-")
        return None if is_wider else found

    def _members_of(self, target: Target) -> dict[int, Process]:
        if target.cgroup:
            return self._locator.in_cgroup(target.cgroup)
        if known := self._named.get(target):  # the job outlives its first process
            return with_descendants(one for one in known.values() if self._table.by_pid.get(one.pid) is one)
        root = self._table.refresh(self._context.host, target.pid or 0)
        is_there = root and root.stat.started == target.started and (root.alive or target not in self._named)
        return with_descendants([root] if root and is_there else [])

    def _discover(self, named: list[JobMembers], demand: Mapping[int, float]) -> list[JobMembers]:
        """Returns the jobs that nobody named: by accelerator, else by framework and by CPU demand."""
        self._programs.read(self._gpu_users.held, self._working)
        found = self._servers.join(self._by_accelerator.jobs(self._gpu_users.held))
        if found or self._gpu_users.addresses or any(target.permanent for target in self._named):
            return self._servers.with_kept(found, self._serving)
        by_pid = self._table.by_pid
        busy = {by_pid[pid]: share for pid, share in demand.items() if pid in by_pid and not by_pid[pid].in_kernel}
        found = self._framework_jobs(busy)
        has_real_job = self._note_activity([*named, *found], demand)
        found = sorted(found, key=lambda job: -self._busy_at.get(job.id, 0))[:MAX_FRAMEWORK_JOBS]
        in_jobs = {pid for job in found for pid in job.processes}
        outside = self._locator.own_lineage
        others = {
            process: share
            for process, share in busy.items()
            if process.pid != 1 and process.pid not in in_jobs and process not in outside and not self._is_ours(process)
        }
        in_named = {pid for job in named for pid in job.processes}
        busiest = [job for job in self._busiest.jobs(others, self._ticks) if in_jobs.isdisjoint(job.processes)]
        for job in self._servers.with_kept([*found, *busiest], self._serving)[len(found) :]:
            # Beside a real job, other busy programs are causes, and their own waits are no stall.
            is_real = job.id.startswith("slurm:") or not in_named.isdisjoint(job.processes)
            if is_real or job.origin != "busiest" or not has_real_job:
                found.append(job)
        return found

    def _framework_jobs(self, demand: Mapping[Process, float]) -> list[JobMembers]:
        """Returns the jobs of the processes that have loaded a framework and have been seen to work."""
        working = sorted((one for one in demand if one.pid in self._working), key=lambda one: -demand[one])
        self._programs.read(working, self._working)
        known = (*self._workers, *working, *self._sleeping_ranks(), *self._quiet_servers(demand))
        workers = {one for one in known if one.alive and self._is_worker(one)}
        # A launcher only waits, so it is found by its ranks.
        above = {
            ancestor for one in workers - self._workers for ancestor in one.ancestors()
        } - self._locator.own_lineage
        self._workers = workers | {one for one in above if one.alive and self._programs.of(one).has_framework}
        jobs = self._servers.join(self._by_framework.jobs(self._workers))
        in_jobs = {process: job for job in jobs for process in job.processes.values()}

        def only_launches(job: JobMembers) -> bool:
            """Returns whether it idles above another job, as accelerate over mpirun or a notebook over torchrun."""
            children = (child for process in job.processes.values() for child in process.children.values())
            is_idle = sum(demand.get(process, 0.0) for process in job.processes.values()) < BUSY_SHARE
            is_idle &= job.id not in self._serving
            return is_idle and any(in_jobs.get(child, job) is not job for child in children)

        return [job for job in jobs if not only_launches(job)]

    def _sleeping_ranks(self) -> list[Process]:
        """Returns the ranks that were there before our first ticks. A job that hangs is never seen to work."""
        if self._ticks > FIRST_TICKS or not self._context.host.live:
            return []
        large = [one for one in self._table.by_pid.values() if (one.stat.rss_pages or 0) >= RANK_PAGES]
        self._programs.read(large, ())
        programs = ((one, self._programs.of(one)) for one in large)
        return [one for one, program in programs if program.has_framework and (program.in_group or program.has_peers)]

    def _quiet_servers(self, awake: Iterable[Process]) -> list[Process]:
        """Returns the servers among the processes that woke, and in our first ticks among those that sleep too."""
        if not self._context.host.live:
            return []
        if self._ticks <= FIRST_TICKS:
            large = (one for one in self._table.by_pid.values() if (one.stat.rss_pages or 0) >= FRAMEWORK_PAGES)
            awake = sorted(large, key=lambda one: -(one.stat.rss_pages or 0))
        return self._servers.among(one for one in awake if one not in self._workers)

    def _is_worker(self, process: Process) -> bool:
        program = self._programs.of(process)
        return program.has_framework or (program.has_peers and not program.is_shell and not program.is_ours)

    def _note_activity(self, jobs: list[JobMembers], demand: Mapping[int, float]) -> bool:
        """Notes which of the jobs want a CPU or have requests now, and returns whether one has done so lately."""
        self._busy_at = {job.id: self._busy_at[job.id] for job in jobs if job.id in self._busy_at}
        for job in jobs:
            if self._serving.get(job.id) or sum(demand.get(pid, 0.0) for pid in job.processes) >= BUSY_SHARE:
                self._busy_at[job.id] = self._ticks
        return any(tick > self._ticks - ACTIVE_TICKS for tick in self._busy_at.values())
