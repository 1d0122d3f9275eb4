"""Tells where a process runs: in which Slurm job or pod, cgroup and process group; and lists a job's members."""

import os
from dataclasses import dataclass

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.discovery.schedulers import SchedulerJob, scheduler_job_of
from stallwatch.probes.processes.cgroups import Cgroup, processes_in
from stallwatch.probes.processes.table import Process, ProcessTable, with_descendants
from stallwatch.samples import Origin


class ProcessLocator:
    """Looks up and caches where processes run, and knows our own process and its ancestors."""

    def __init__(self, host: Host, table: ProcessTable) -> None:
        self._host, self._table = host, table
        self._scheduled: dict[Process, SchedulerJob | None] = {}
        self.own: Process | None = None
        self.own_lineage: set[Process] = set()
        """Our own process, and the shell or harness that started it."""

    def next_tick(self) -> None:
        self._scheduled = {process: known for process, known in self._scheduled.items() if process.alive}
        own = self.own = self._table.by_pid.get(os.getpid()) if self._host.live else None
        self.own_lineage = {own, *own.ancestors()} if own else set()

    def scheduled(self, process: Process) -> SchedulerJob | None:
        """Returns a process's Slurm job or pod."""
        if process not in self._scheduled:
            self._scheduled[process] = scheduler_job_of(self._host, process)
        return self._scheduled[process]

    def scheduled_elsewhere(self, process: Process) -> SchedulerJob | None:
        """Returns a process's Slurm job or pod, unless we run in it too: then it holds all the jobs that we see."""
        found, ours = self.scheduled(process), self.scheduled(self.own) if self.own else None
        return None if found and ours and found.id == ours.id else found

    def in_cgroup(self, cgroup: Cgroup) -> dict[int, Process]:
        """Returns the processes in a cgroup and below it, by PID."""
        host, table = self._host, self._table
        listed = (table.by_pid.get(pid) or table.refresh(host, pid) for pid in processes_in(host, cgroup))
        members = {process.pid: process for process in listed if process}
        # Processes that started and exited within the tick were never listed.
        return members | {pid: p for pid, p in with_descendants(members.values()).items() if not p.alive}

    def top_of_group(self, process: Process) -> Process:
        """Returns the topmost ancestor in a process's group. A shell or service manager calls that group one job."""
        group = process.stat.group
        for ancestor in process.ancestors():
            if ancestor.pid == 1 or ancestor in self.own_lineage or not ancestor.alive or not group:
                break
            self._table.refresh(self._host, ancestor.pid)
            if ancestor.stat.group != group:
                break
            process = ancestor
        return process


@dataclass
class JobMembers:
    """Holds the processes of one job, with its id and how it was found."""

    id: str
    origin: Origin
    processes: dict[int, Process]
    cgroup: Cgroup | None = None
    scheduled: SchedulerJob | None = None
    serves: bool = False
