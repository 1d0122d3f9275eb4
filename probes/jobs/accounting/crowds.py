"""Finds the groups of a job's threads that share an affinity mask, and wait for each other on its CPUs."""

from collections import defaultdict
from collections.abc import Mapping

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.accounting.affinity import mask_source
from stallwatch.probes.jobs.accounting.blame import Blame
from stallwatch.probes.jobs.activity import ThreadTime
from stallwatch.probes.processes.cgroups import Hierarchies
from stallwatch.probes.processes.table import Process
from stallwatch.samples import Crowd, MaskSource
from stallwatch.util.cpulist import format_mask

SOURCES_EVERY_TICKS = 10


class CrowdFinder:
    """Builds the `Crowd` records, and remembers for a few ticks where each mask comes from."""

    def __init__(self, host: Host, hierarchies: Hierarchies) -> None:
        self._host, self._hierarchies, self._ticks = host, hierarchies, 0
        self._sources: dict[tuple[Process, frozenset[int]], MaskSource] = {}

    def next_tick(self) -> None:
        self._ticks += 1
        if self._ticks % SOURCES_EVERY_TICKS == 0 or not self._host.live:
            self._sources = {}

    def find(
        self,
        processes: Mapping[int, Process],
        threads: Mapping[int, ThreadTime],
        masks: Mapping[int, frozenset[int]],
        blames: Mapping[int, Blame],
        least_wait_s: float,
    ) -> tuple[Crowd, ...]:
        """Returns the crowds among the threads that have waited behind their own job for `least_wait_s`."""
        groups: defaultdict[frozenset[int], list[int]] = defaultdict(list)
        for tid, mask in masks.items():
            if mask and blames[tid].own_s >= least_wait_s:
                groups[mask].append(tid)
        crowds = []
        for mask, tids in groups.items():
            if len(tids) < 2:
                continue
            process = processes[threads[max(tids, key=lambda tid: blames[tid].own_s)].pid]
            if (process, mask) not in self._sources:
                self._sources[process, mask] = mask_source(self._host, self._hierarchies, process, mask, processes)
            crowd = Crowd(
                cpus=format_mask(mask),
                threads=len(tids),
                pids=tuple(sorted({threads[tid].pid for tid in tids})),
                running_s=round(sum(threads[tid].running_s for tid in tids), 6),
                wait_s=round(sum(blames[tid].own_s for tid in tids), 6),
                mask_source=self._sources[process, mask],
            )
            crowds.append(crowd)
        return tuple(crowds)
