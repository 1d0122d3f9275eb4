"""Treats the busiest process groups as jobs, on a node where no others are found."""

from collections import Counter
from collections.abc import Mapping

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.discovery.locator import JobMembers, ProcessLocator
from stallwatch.probes.jobs.discovery.schedulers import SLURMSTEPD
from stallwatch.probes.processes.table import Process, ProcessTable, with_descendants

# A job becomes active when it wants BUSY_SHARE of a core, and stays so for ACTIVE_TICKS after it last did.
BUSY_SHARE = 0.1
ACTIVE_TICKS = 30
MAX_GROUPS = 8


class BusiestGroups:
    """Keeps track of the process groups that have been busy lately."""

    def __init__(self, host: Host, table: ProcessTable, locator: ProcessLocator) -> None:
        self._host, self._table, self._locator = host, table, locator
        self._busy_at: dict[Process, int] = {}

    def jobs(self, demand: Mapping[Process, float], tick: int) -> list[JobMembers]:
        """Returns those groups as jobs. `demand` is the share of a core that each candidate used or waited for."""
        trees = {root: _group_of(root) for root in self._busy_at if root.alive}
        root_of = {pid: root for root, members in trees.items() for pid in members}
        wanted: Counter[Process] = Counter()
        for process, share in demand.items():
            pid = process.pid
            if pid not in root_of and share >= BUSY_SHARE / 2 and self._table.refresh(self._host, pid):
                found = self._locator.scheduled_elsewhere(process)
                root_of[pid] = found.step if found and found.step else self._locator.top_of_group(process)
            if pid in root_of and root_of[pid].alive:
                wanted[root_of[pid]] += round(100 * share)
        kept = {root: at for root, at in self._busy_at.items() if root.alive and at > tick - ACTIVE_TICKS}
        kept |= {root: tick for root, percent in wanted.most_common() if percent >= 100 * BUSY_SHARE}
        self._busy_at = dict(sorted(kept.items(), key=lambda item: -item[1])[:MAX_GROUPS])
        jobs: dict[str, JobMembers] = {}
        for root in sorted(self._busy_at, key=lambda root: root.pid):
            processes = trees.get(root) or _group_of(root)
            first = next(iter(root.children.values()), root) if root.name == SLURMSTEPD else root
            found = self._locator.scheduled_elsewhere(first)
            name = found.id if found else f"pid:{root.pid}"
            if found or root.name != SLURMSTEPD:
                jobs.setdefault(name, JobMembers(name, "busiest", {}, None, found)).processes.update(processes)
        return list(jobs.values())


def _group_of(root: Process) -> dict[int, Process]:
    """Returns the processes of a Slurm step, or else a root and its descendants in the same process group."""
    if root.name == SLURMSTEPD:
        return with_descendants(root.children.values())
    return with_descendants([root], lambda child: child.stat.group in (0, root.stat.group))
