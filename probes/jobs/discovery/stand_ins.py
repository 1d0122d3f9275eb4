"""Takes the busiest process groups for jobs, on a node that has no better ones."""

from collections import Counter
from collections.abc import Mapping

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.discovery.members import Members
from stallwatch.probes.jobs.discovery.places import Places
from stallwatch.probes.jobs.discovery.schedulers import STEP
from stallwatch.probes.processes.table import Process, ProcessTable, with_descendants

# A job is active from when it wants this share of a core, until it has not for so many ticks.
BUSY_SHARE = 0.1
ACTIVE_TICKS = 30
MAX_STAND_INS = 8


class StandIns:
    def __init__(self, host: Host, table: ProcessTable, places: Places) -> None:
        self._host, self._table, self._places = host, table, places
        self._busy_at: dict[Process, int] = {}

    def jobs(self, demand: Mapping[Process, float], tick: int) -> list[Members]:
        """`demand` is the share of a core that each process which may be a part of one used or waited for."""
        trees = {root: _group_of(root) for root in self._busy_at if root.alive}
        home = {pid: root for root, members in trees.items() for pid in members}
        wanted: Counter[Process] = Counter()
        for process, share in demand.items():
            pid = process.pid
            if pid not in home and share >= BUSY_SHARE / 2 and self._table.refresh(self._host, pid):
                found = self._places.scheduled_elsewhere(process)
                home[pid] = found.step if found and found.step else self._places.top_of_group(process)
            if pid in home and home[pid].alive:
                wanted[home[pid]] += round(100 * share)
        kept = {root: at for root, at in self._busy_at.items() if root.alive and at > tick - ACTIVE_TICKS}
        kept |= {root: tick for root, percent in wanted.most_common() if percent >= 100 * BUSY_SHARE}
        self._busy_at = dict(sorted(kept.items(), key=lambda item: -item[1])[:MAX_STAND_INS])
        jobs: dict[str, Members] = {}
        for root in sorted(self._busy_at, key=lambda root: root.pid):
            processes = trees.get(root) or _group_of(root)
            first = next(iter(root.children.values()), root) if root.name == STEP else root
            found = self._places.scheduled_elsewhere(first)
            name = found.id if found else f"pid:{root.pid}"
            if found or root.name != STEP:
                jobs.setdefault(name, Members(name, "busiest", {}, None, found)).processes.update(processes)
        return list(jobs.values())


def _group_of(root: Process) -> dict[int, Process]:
    if root.name == STEP:
        return with_descendants(root.children.values())
    members, todo = {}, [root]
    while todo:
        process = todo.pop()
        members[process.pid] = process
        todo += (child for child in process.children.values() if child.stat.group in (0, root.stat.group))
    return members
