"""Reads which CPUs a thread may use, and guesses who restricted it to them."""

import os
from collections.abc import Mapping

from stallwatch.probes.host import Host
from stallwatch.probes.processes.cgroups import Hierarchies
from stallwatch.probes.processes.table import Process, status_field
from stallwatch.samples import MaskSource
from stallwatch.util.cpulist import parse_cpulist


def allowed_cpus(host: Host, pid: int, tid: int) -> frozenset[int]:
    """Returns a thread's affinity mask, which is empty if it is unknown."""
    if host.live:
        try:
            return frozenset(os.sched_getaffinity(tid))
        except OSError:
            return frozenset()
    status = host.text(f"/proc/{pid}/task/{tid}/status") or host.text(f"/proc/{pid}/status")
    return parse_cpulist(status_field(status, "Cpus_allowed_list"))


def mask_source(
    host: Host, hierarchies: Hierarchies, process: Process, mask: frozenset[int], job: Mapping[int, Process]
) -> MaskSource:
    """Tells whether a mask comes from the cpuset, from whoever launched the job, or from the job itself."""
    cgroup = hierarchies.of_process(host, process.pid, "cpuset")
    for level in cgroup.lineage() if cgroup else ():
        folder = level.folder
        if cpus := host.text(f"{folder}/cpuset.cpus.effective") or host.text(f"{folder}/cpuset.effective_cpus"):
            if parse_cpulist(cpus) == mask:
                return "cpuset"
            break
    topmost = [process, *(ancestor for ancestor in process.ancestors() if ancestor.pid in job)][-1]
    return "launcher" if allowed_cpus(host, topmost.pid, topmost.pid) == mask else "job"
