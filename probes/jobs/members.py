"""The processes of one job."""

from dataclasses import dataclass

from stallwatch.probes.jobs.cgroups import Cgroup
from stallwatch.probes.jobs.processes import Process
from stallwatch.probes.jobs.schedulers import Scheduled
from stallwatch.samples import Origin


@dataclass
class Members:
    id: str
    origin: Origin
    processes: dict[int, Process]
    cgroup: Cgroup | None = None
    scheduled: Scheduled | None = None
