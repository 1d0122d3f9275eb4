"""Reads `/proc/vmstat`, `/proc/meminfo` and the memory files of the jobs' cgroups, and gives `Memory` samples."""

import re
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from stallwatch.probes.counters import Counters
from stallwatch.probes.host import selected_choice, to_int
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.probes.processes.cgroups import Cgroup, Hierarchies
from stallwatch.samples import Job, Jobs, Memory, MemoryLimit, Ram

RECLAIM = ("pgscan", "allocstall", "workingset_refault", "pswpin", "pswpout", "compact_stall")
FULL_SHARE = 0.9
NO_LIMIT = 1 << 60
SETTING_EVERY_READS = 5
_COUNTER = re.compile(
    r"\n(pgscan(?=_anon|_file)|allocstall|workingset_refault|pswpin|pswpout|compact_stall|pgfault|pgmajfault"
    r"|numa_hint_faults(?!_)|numa_pte_updates|numa_pages_migrated)\w*[ \t]+(\d{1,20})"
)
_SIZE = re.compile(r"Mem(Total|Available):\s*(\d{1,18})")
_USAGE_FILE_BY_LIMIT = {
    "memory.max": "memory.current",
    "memory.high": "memory.current",
    "memory.limit_in_bytes": "memory.usage_in_bytes",
}


class MemoryProbe(Probe):
    """Reports the node's reclaim, compaction, swap and NUMA hinting, and the memory limits that jobs have reached."""

    name = "memory"
    yields = Memory
    needs = (Jobs,)
    loader = "procfs"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hierarchies = Hierarchies(self.host)
        self._events: Counters[str] = Counters()
        self._cgroups: dict[Cgroup, Counters[str]] = {}
        self._balancing: int | None = None
        self._ram: Ram | None = None
        self._reads = 0

    def read(self, span_s: float | None) -> Memory:
        host, totals = self.host, Counter[str]()
        for name, total in _COUNTER.findall("\n" + (host.text("/proc/vmstat", hot=True) or "")):
            totals[name] += int(total)
        if not totals:
            raise Unavailable("no counters in /proc/vmstat", "mount or copy /proc/vmstat")
        rises = self._events.advance(totals)
        if self._reads % SETTING_EVERY_READS == 0 or rises.get("numa_hint_faults") or not host.live:
            self._balancing = host.number("/proc/sys/kernel/numa_balancing")
        if self._reads % SETTING_EVERY_READS == 0 or not host.live:
            kib = dict(_SIZE.findall(host.text("/proc/meminfo", hot=True) or ""))
            sizes = [int(kib[name]) >> 10 << 20 for name in ("Total", "Available") if name in kib]
            self._ram = Ram(total_bytes=sizes[0], available_bytes=sizes[1]) if len(sizes) == 2 else None
        self._reads += 1
        events = {name: rise for name, rise in rises.items() if rise} if rises else None
        sample = Memory(
            source="/proc/vmstat",
            ram=self._ram,
            events=events,
            page_bytes=host.page_bytes(),
            numa_balancing=self._balancing,
        )
        # memory.stat makes the kernel gather every CPU's counts, so cgroups are read only under memory pressure.
        if host.live and not any(map(rises.get, RECLAIM)) and not any(map(_may_be_throttled, self.jobs)):
            self._cgroups = {}
            return sample
        available_kib = host.numbers("/proc/meminfo", "MemAvailable").get("MemAvailable")
        return replace(
            sample,
            available_bytes=None if available_kib is None else available_kib << 10,
            huge_page_defrag=selected_choice(host.text("/sys/kernel/mm/transparent_hugepage/defrag")),
            limits=tuple(self._limits()),
        )

    def _limits(self) -> Iterator[MemoryLimit]:
        """Yields the tightest limit of each cgroup above a job, if it is nearly used up."""
        host, earlier, self._cgroups = self.host, self._cgroups, {}
        rises: dict[Cgroup, dict[str, int]] = {}
        for job in self.jobs:
            for cgroup in self._hierarchies.above(host, {one.pid for one in job.threads}, "memory"):
                limits = ((host.number(f"{cgroup.folder}/{file}") or NO_LIMIT, file) for file in _USAGE_FILE_BY_LIMIT)
                limit, file = min(limits, key=lambda pair: pair[0])
                if limit >= NO_LIMIT:
                    continue
                used = host.number(f"{cgroup.folder}/{_USAGE_FILE_BY_LIMIT[file]}") or 0
                if used < FULL_SHARE * limit and host.live:
                    continue
                if cgroup not in rises:
                    self._cgroups[cgroup] = earlier.get(cgroup) or Counters()
                    rises[cgroup] = self._cgroups[cgroup].advance(self._totals(cgroup))
                refaults, stalled_us = rises[cgroup].get("refaults"), rises[cgroup].get("stalled_us")
                if used >= FULL_SHARE * limit:
                    yield MemoryLimit(
                        job=job.id,
                        cgroup=cgroup.path,
                        limit_file=f"{cgroup.folder}/{file}",
                        limit_bytes=limit,
                        used_bytes=used,
                        refault_bytes=None if refaults is None else refaults * host.page_bytes(),
                        stalled_s=None if stalled_us is None else stalled_us / 1e6,
                    )

    def _totals(self, cgroup: Cgroup) -> dict[str, int | None]:
        stat = self.host.table(f"{cgroup.folder}/memory.stat")
        # Under cgroup v1, the counts that include the descendants are called total_NAME.
        prefixes = ("total_workingset_refault", "workingset_refault")
        refaults = [[pages for name, pages in stat.items() if name.startswith(prefix)] for prefix in prefixes]
        pressure = self.host.text(f"{cgroup.folder}/memory.pressure") or ""
        return {
            "refaults": next((sum(pages) for pages in refaults if pages), None),
            "stalled_us": to_int(pressure.partition("total=")[2]),
        }


def _may_be_throttled(job: Job) -> bool:
    """Returns whether a thread of the job stalls on memory or, where that cannot be seen, mostly waits unexplained.

    A job that is over `memory.high` with nothing to reclaim is put to sleep, and no counter of the node moves.
    """
    ledgers = [one.ledger for one in job.threads if one.ledger]
    return any(one.memory_s or (one.memory_s is None and one.other_s > one.wall_s / 2) for one in ledgers)
