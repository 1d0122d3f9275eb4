"""On which NUMA nodes the pages of each rank lie."""

import mmap
import time
from collections.abc import Mapping
from dataclasses import dataclass

from stallwatch.probes.files.procfs.numa_maps import parse_private_bytes
from stallwatch.probes.memory.numa import NODES
from stallwatch.probes.memory.page_poll import poll_pages
from stallwatch.probes.probe import Context, Probe
from stallwatch.samples import FAR_DISTANCE, Jobs, Numa, Pages, Placement, Rank
from stallwatch.util.cpulist import parse_cpulist

# A rank is looked at when it appears, then after four times as long each time, and for at most a thousandth of the
# time. It is looked at sooner when it is pinned anew, or its memory grows by this share.
FIRST_PAUSE_S, GROWN_SHARE = 2.0, 0.25
LONGEST_PAUSE_S = 300.0
PAUSE_PER_READ_TIME = 1000
TICK_BUDGET_S = 0.1
# Of a rank's memory. They lie under the thresholds of `numa-misplacement` by the error of a poll.
SUSPECT_SHARE, SUSPECT_SHARE_UNPINNED = 0.35, 0.65


def is_suspect(numa: Numa, rank: Rank, bytes_by_node: Mapping[int, int]) -> bool:
    allowed = parse_cpulist(rank.allowed_cpus)
    runs_on = {node.node for node in numa.nodes if allowed & parse_cpulist(node.cpus)}
    homes = {numa.accelerator_nodes[one] for one in rank.accelerators if one in numa.accelerator_nodes} or runs_on
    distances = (item for node in numa.nodes if node.node in homes for item in node.distances.items())
    near = homes | {other for other, distance in distances if distance < FAR_DISTANCE}
    sizes = {node.node: bytes_by_node.get(node.node, 0) for node in numa.nodes if node.cpus}
    far_bytes = sum(size for node, size in sizes.items() if node not in near)
    return far_bytes > (SUSPECT_SHARE if runs_on <= near else SUSPECT_SHARE_UNPINNED) * sum(sizes.values())


@dataclass
class _Plan:
    allowed_cpus: str = ""
    earliest: float = 0.0
    latest: float = 0.0
    pause_s: float = FIRST_PAUSE_S
    grown_bytes: int = 0

    def is_due(self, now: float, rank: Rank, pages: Pages | None) -> bool:
        size_bytes = sum(pages.bytes_by_node.values()) if pages else 0
        changed = rank.allowed_cpus != self.allowed_cpus or self.grown_bytes > GROWN_SHARE * size_bytes
        return now >= self.earliest and (changed or now >= self.latest)


class PlacementProbe(Probe):
    name = "placement"
    yields = Placement
    needs = (Jobs, Numa)
    loader = "procfs"
    deadline_s = 1.0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if len(self.host.numbered(NODES, "node")) < 2:
            raise self.lacking("second NUMA node", NODES)
        self._pages: dict[int, Pages] = {}
        self._plan: dict[int, _Plan] = {}

    def read(self, span_s: float | None) -> Placement:
        began = time.monotonic()
        ranks = {rank.pid: rank for job in self.jobs for rank in job.ranks}
        self._plan = {pid: self._plan.get(pid) or _Plan() for pid in ranks}
        self._pages = {pid: pages for pid, pages in self._pages.items() if pid in ranks}
        for pid, plan in self._plan.items():
            rank, start = ranks[pid], time.monotonic()
            plan.grown_bytes += max(0, rank.grown_pages or 0) * mmap.PAGESIZE
            if self.host.live and (start > began + TICK_BUDGET_S or not plan.is_due(start, rank, self._pages.get(pid))):
                continue
            if (sizes := self._bytes_by_node(rank)) is not None:
                self._pages[pid] = Pages(pid=pid, bytes_by_node=sizes)
            earliest = start + max(FIRST_PAUSE_S, (time.monotonic() - start) * PAUSE_PER_READ_TIME)
            pause_s = min(4 * plan.pause_s, LONGEST_PAUSE_S)
            self._plan[pid] = _Plan(rank.allowed_cpus, earliest, start + plan.pause_s, pause_s)
        return Placement(source="/proc/PID/numa_maps", ranks=tuple(self._pages.values()))

    def _bytes_by_node(self, rank: Rank) -> dict[int, int] | None:
        """Only numa_maps tells what was interleaved on purpose, but it holds up the rank while it walks its pages."""
        numa, polled = self.latest(Numa), poll_pages(self.host, rank.pid) if self.host.live else None
        if polled and numa and not is_suspect(numa, rank, polled):
            return polled
        text = self.host.text(f"/proc/{rank.pid}/numa_maps")
        return parse_private_bytes(text) if text else None
