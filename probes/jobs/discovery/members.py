"""The processes of one job."""

from dataclasses import dataclass

from stallwatch.probes.jobs.discovery.schedulers import Scheduled
from stallwatch.probes.processes.cgroups import Cgroup
from stallwatch.probes.processes.table import Process
from stallwatch.samples import Origin


@dataclass
class Members:
    id: str
    origin: Origin
    processes: dict[int, Process]
    cgroup: Cgroup | None = None
    scheduled: Scheduled | None = None
