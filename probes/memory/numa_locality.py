"""Locates each rank's pages, by `move_pages` or `/proc/PID/numa_maps`, and gives `Placement` samples."""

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

# A rank is read when it appears, and then at intervals that grow fourfold. Reading takes at most a thousandth of the
# time. It is read sooner when its CPU affinity changes, or its memory grows by `GROWN_SHARE`.
FIRST_INTERVAL_S, GROWN_SHARE = 2.0, 0.25
MAX_INTERVAL_S = 300.0
INTERVAL_PER_READ_TIME = 1000
TICK_BUDGET_S = 0.1
# Shares of a rank's memory on far nodes. They are the thresholds of `numa-misplacement`, less the error of a poll.
SUSPECT_SHARE, SUSPECT_SHARE_UNPINNED = 0.35, 0.65


def is_suspect(numa: Numa, rank: Rank, bytes_by_node: Mapping[int, int]) -> bool:
    """Returns whether so much of a rank's memory is on far nodes that `numa-misplacement` might give a verdict."""
    allowed = parse_cpulist(rank.allowed_cpus)
    runs_on = {node.node for node in numa.nodes if allowed & parse_cpulist(node.cpus)}
    homes = {numa.accelerator_nodes[one] for one in rank.accelerators if one in numa.accelerator_nodes} or runs_on
    distances = (item for node in numa.nodes if node.node in homes for item in node.distances.items())
    near = homes | {other for other, distance in distances if distance < FAR_DISTANCE}
    sizes = {node.node: bytes_by_node.get(node.node, 0) for node in numa.nodes if node.cpus}
    far_bytes = sum(size for node, size in sizes.items() if node not in near)
    return far_bytes > (SUSPECT_SHARE if runs_on <= near else SUSPECT_SHARE_UNPINNED) * sum(sizes.values())


@dataclass
class _Schedule:
    """Says when one rank's pages are to be read again."""

    allowed_cpus: str = ""
    earliest: float = 0.0
    latest: float = 0.0
    interval_s: float = FIRST_INTERVAL_S
    grown_bytes: int = 0

    def is_due(self, now: float, rank: Rank, pages: Pages | None) -> bool:
        size_bytes = sum(pages.bytes_by_node.values()) if pages else 0
        changed = rank.allowed_cpus != self.allowed_cpus or self.grown_bytes > GROWN_SHARE * size_bytes
        return now >= self.earliest and (changed or now >= self.latest)


class NumaLocalityProbe(Probe):
    """Reports how much of each rank's private memory is on each NUMA node."""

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
        self._schedules: dict[int, _Schedule] = {}

    def read(self, span_s: float | None) -> Placement:
        began = time.monotonic()
        ranks = {rank.pid: rank for job in self.jobs for rank in job.ranks}
        self._schedules = {pid: self._schedules.get(pid) or _Schedule() for pid in ranks}
        self._pages = {pid: pages for pid, pages in self._pages.items() if pid in ranks}
        for pid, schedule in self._schedules.items():
            rank, start = ranks[pid], time.monotonic()
            schedule.grown_bytes += max(0, rank.grown_pages or 0) * mmap.PAGESIZE
            is_due = start <= began + TICK_BUDGET_S and schedule.is_due(start, rank, self._pages.get(pid))
            if self.host.live and not is_due:
                continue
            if (sizes := self._bytes_by_node(rank)) is not None:
                self._pages[pid] = Pages(pid=pid, bytes_by_node=sizes)
            earliest = start + max(FIRST_INTERVAL_S, (time.monotonic() - start) * INTERVAL_PER_READ_TIME)
            interval_s = min(4 * schedule.interval_s, MAX_INTERVAL_S)
            self._schedules[pid] = _Schedule(rank.allowed_cpus, earliest, start + schedule.interval_s, interval_s)
        return Placement(source="/proc/PID/numa_maps", ranks=tuple(self._pages.values()))

    def _bytes_by_node(self, rank: Rank) -> dict[int, int] | None:
        """Returns the rank's bytes on each node: from a poll, or from `numa_maps` if the poll fails or looks suspect.

        Only `numa_maps` tells what was interleaved on purpose, but it blocks the rank while it walks all its pages.
        """
        numa, polled = self.latest(Numa), poll_pages(self.host, rank.pid) if self.host.live else None
        if polled and numa and not is_suspect(numa, rank, polled):
            return polled
        text = self.host.text(f"/proc/{rank.pid}/numa_maps")
        return parse_private_bytes(text) if text else None
