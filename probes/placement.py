"""On which NUMA nodes the pages of each rank lie."""

import time

from stallwatch.probes.files.numa_maps import parse_private_bytes
from stallwatch.probes.numa import NODES
from stallwatch.probes.probe import Context, Probe
from stallwatch.samples import Pages, Placement

# Reading numa_maps walks a process's page tables under its mmap lock. So a rank is read when it appears,
# then after twice as long each time, and never for more than a thousandth of the time.
FIRST_PAUSE_S = 2.0
LONGEST_PAUSE_S = 300.0
PAUSE_PER_READ_TIME = 1000
TICK_BUDGET_S = 0.1


class PlacementProbe(Probe):
    name = "placement"
    yields = Placement
    loader = "procfs"
    deadline_s = 1.0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if len(self.host.numbered(NODES, "node")) < 2:
            raise self.lacking("second NUMA node", NODES)
        self._pages: dict[int, Pages] = {}
        self._plan: dict[int, tuple[float, float]] = {}

    def read(self, span_s: float | None) -> Placement:
        began = time.monotonic()
        ranks = [rank for job in self.context.jobs for rank in job.ranks]
        self._plan = {rank.pid: self._plan.get(rank.pid, (0.0, FIRST_PAUSE_S)) for rank in ranks}
        self._pages = {pid: pages for pid, pages in self._pages.items() if pid in self._plan}
        for pid, (due, pause_s) in self._plan.items():
            start = time.monotonic()
            if self.host.live and (start < due or start > began + TICK_BUDGET_S):
                continue
            if text := self.host.text(f"/proc/{pid}/numa_maps"):
                self._pages[pid] = Pages(pid=pid, bytes_by_node=parse_private_bytes(text))
            wait_s = max(pause_s, (time.monotonic() - start) * PAUSE_PER_READ_TIME)
            self._plan[pid] = (start + wait_s, min(2 * pause_s, LONGEST_PAUSE_S))
        return Placement(source="/proc/PID/numa_maps", ranks=tuple(self._pages.values()))
