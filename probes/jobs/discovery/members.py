"""Defines the result of job discovery."""

from dataclasses import dataclass

from stallwatch.probes.jobs.discovery.schedulers import SchedulerJob
from stallwatch.probes.processes.cgroups import Cgroup
from stallwatch.probes.processes.table import Process
from stallwatch.samples import Origin


@dataclass
class JobMembers:
    """Holds the processes of one job, with its id and how it was found."""

    id: str
    origin: Origin
    processes: dict[int, Process]
    cgroup: Cgroup | None = None
    scheduled: SchedulerJob | None = None
