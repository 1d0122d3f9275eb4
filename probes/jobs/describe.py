"""Makes the sample of one job from its processes and what their threads did."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from stallwatch.cpulist import format_cpulist
from stallwatch.probes.host import Host
from stallwatch.probes.jobs.activity import Activity, ThreadTime
from stallwatch.probes.jobs.affinity import allowed_cpus, mask_source
from stallwatch.probes.jobs.blame import HIDDEN, Blame, share_waits
from stallwatch.probes.jobs.cgroups import Hierarchies
from stallwatch.probes.jobs.discovery import Members, environment_value
from stallwatch.probes.jobs.holdings import Holdings
from stallwatch.probes.jobs.processes import Process, ProcessTable, Stat
from stallwatch.probes.jobs.quotas import Quotas, split_quota_waits
from stallwatch.probes.jobs.ranks import critical_thread, find_ranks
from stallwatch.samples import Crowd, Holder, Job, Ledger, Quota, Rank

BUSY_SHARE = 0.1
# A thread that waited for less than this share of the time is not looked into.
WAITING_SHARE = 0.01
MAX_HOLDERS = 8
RANK_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


@dataclass
class _Memory:
    """What is remembered of a rank from one tick to the next."""

    stat: Stat
    io_bytes: int | None = None
    distributed: bool | None = None


@dataclass
class Describer:
    table: ProcessTable
    holdings: Holdings
    hierarchies: Hierarchies
    quotas: Quotas = field(default_factory=Quotas)
    _before: dict[Process, _Memory] = field(default_factory=dict)
    _now: dict[Process, _Memory] = field(default_factory=dict)

    @cached_property
    def _has_psi(self) -> bool:
        """Without it the kernel marks no wait as one for memory."""
        return bool(self._host.text("/proc/pressure/memory"))

    def describe(self, host: Host, jobs: list[Members], activity: Activity, span_s: float | None) -> tuple[Job, ...]:
        self._host, self._activity, self._span_s = host, activity, span_s or 0.0
        self._threads = activity.by_process()
        self._before, self._now = self._now, {}
        self.quotas.next_tick()
        if not host.live:  # there is no next tick in which to catch up with a job that is found late
            everyone = (self.hierarchies.of_process(host, pid, "cpu") for pid in self.table.by_pid)
            self.quotas.above(host, filter(None, everyone))
        return tuple(map(self._job, jobs))

    def _job(self, members: Members) -> Job:
        processes, span_s = members.processes, self._span_s
        active = {pid: self._threads[pid] for pid in processes.keys() & self._threads.keys()}
        work_s = {pid: sum(thread.work_s for thread in threads.values()) for pid, threads in active.items()}
        ranks = find_ranks(processes, self.holdings.held, work_s, span_s)
        threads = {tid: thread for of_process in active.values() for tid, thread in of_process.items()}
        busy = [thread for thread in threads.values() if span_s and thread.runnable_s >= BUSY_SHARE * span_s]
        busy_cpus = {thread.cpu for thread in busy if thread.cpu is not None}
        quotas = self._quotas(members, ranks)
        timed, activity = bool(span_s), self._activity
        if self._activity.measured is not None:
            waits_s = {tid: thread.cpu_wait_s for tid, thread in threads.items()}
            quota_s = split_quota_waits(waits_s, len(busy_cpus), quotas or ())
            timed &= quota_s is not None
            for tid, part_s in (quota_s or {}).items():
                threads[tid] = threads[tid]._replace(cpu_wait_s=waits_s[tid] - part_s, quota_s=part_s)
            activity = Activity(activity.threads | threads, activity.held)
        masks = {
            tid: allowed_cpus(self._host, thread.pid, tid)
            for tid, thread in threads.items()
            if timed and thread.cpu_wait_s >= WAITING_SHARE * span_s
        }
        # The idle task holds a CPU only while it wakes up; `status` reports our own cost.
        ignored = {0, os.getpid()} if self._host.live else {0}
        blames = share_waits(activity, masks, processes, ignored, span_s)
        described = tuple(self._rank(rank, threads, blames, timed) for rank in ranks)
        first = min(ranks or processes.values(), key=lambda process: process.pid, default=None)
        return Job(
            id=members.id,
            name=first.name if first else "",
            origin=members.origin,
            pids=tuple(sorted(processes)),
            ranks=described,
            lockstep=self._in_lockstep(members, ranks),
            busy_threads=len(busy),
            busy_cpus=format_cpulist(busy_cpus),
            crowds=self._crowds(processes, threads, masks, blames),
            worst_held_s=round(max((sum(blame.others_s.values()) for blame in blames.values()), default=0.0), 6),
            quotas=quotas,
            io_bytes=None
            if self._activity.measured is None
            else self._io_bytes([processes[pid] for pid in sorted({*active, *(rank.pid for rank in ranks)})]),
        )

    def _quotas(self, members: Members, ranks: list[Process]) -> tuple[Quota, ...] | None:
        found = [members.cgroup, *(self.hierarchies.of_process(self._host, rank.pid, "cpu") for rank in ranks)]
        cgroups = [cgroup for cgroup in found if cgroup]
        return self.quotas.above(self._host, cgroups) if cgroups else None

    def _remember(self, process: Process) -> tuple[_Memory | None, _Memory]:
        before = self._before.get(process)
        if process not in self._now:
            self.table.refresh(self._host, process.pid)
            self._now[process] = _Memory(process.stat, distributed=before.distributed if before else None)
        return before, self._now[process]

    def _rank(
        self, process: Process, threads: Mapping[int, ThreadTime], blames: Mapping[int, Blame], timed: bool
    ) -> Rank:
        pid, measured = process.pid, self._activity.measured
        accelerators = self.holdings.accelerators(process)
        tid = critical_thread(pid, self._threads.get(pid, {}), self._span_s, on_accelerator=bool(accelerators))
        thread, blame = threads.get(tid, ThreadTime(pid, None)), blames.get(tid, Blame())
        before, now = self._remember(process)
        worst = sorted(blame.others_s.items(), key=lambda item: -item[1])
        holders = [self._holder(holder, wait_s) for holder, wait_s in worst[:MAX_HOLDERS] if wait_s >= 1e-4]
        if rest := worst[MAX_HOLDERS:]:
            holders.append(Holder(pid=None, name="other processes", wait_s=round(sum(s for _, s in rest), 6)))
        return Rank(
            pid=pid,
            name=process.name,
            tid=tid,
            ledger=self._ledger(thread) if timed and (measured is None or pid in measured) else None,
            holders=tuple(holders),
            own_wait_s=round(blame.own_s, 6),
            cpu=thread.cpu,
            allowed_cpus=format_cpulist(allowed_cpus(self._host, pid, tid)),
            accelerators=accelerators,
            faults=_change(before.stat.faults, now.stat.faults) if before else None,
            grown_pages=_change(before.stat.rss_pages, now.stat.rss_pages) if before else None,
        )

    def _ledger(self, thread: ThreadTime) -> Ledger:
        # A wait can be booked in the interval in which it ends, so the parts can add up to a little over the whole.
        wall_s = max(self._span_s, sum(thread[2:]))
        running_s, cpu_wait_s, quota_s, disk_s, memory_s = (round(s * self._span_s / wall_s, 6) for s in thread[2:])
        return Ledger(
            wall_s=self._span_s,
            running_s=running_s,
            cpu_wait_s=cpu_wait_s,
            quota_s=quota_s,
            disk_s=disk_s if self._activity.measured is None else None,
            memory_s=memory_s if self._activity.measured is None and self._has_psi else None,
        )

    def _holder(self, pid: int, wait_s: float) -> Holder:
        if pid == HIDDEN:
            return Holder(pid=None, name="processes hidden from this user", wait_s=round(wait_s, 6), guessed=True)
        process = self.table.refresh(self._host, pid)
        name, in_kernel = (process.name, process.in_kernel) if process else ("an exited process", False)
        return Holder(pid=pid, name=name, wait_s=round(wait_s, 6), in_kernel=in_kernel)

    def _crowds(
        self,
        processes: Mapping[int, Process],
        threads: Mapping[int, ThreadTime],
        masks: Mapping[int, frozenset[int]],
        blames: Mapping[int, Blame],
    ) -> tuple[Crowd, ...]:
        groups: defaultdict[frozenset[int], list[int]] = defaultdict(list)
        for tid, mask in masks.items():
            if mask and blames[tid].own_s >= WAITING_SHARE * self._span_s:
                groups[mask].append(tid)
        crowds = []
        for mask, tids in groups.items():
            process = processes[threads[max(tids, key=lambda tid: blames[tid].own_s)].pid]
            if len(tids) > 1:
                crowds.append(
                    Crowd(
                        cpus=format_cpulist(mask),
                        threads=len(tids),
                        pids=tuple(sorted({threads[tid].pid for tid in tids})),
                        running_s=round(sum(threads[tid].running_s for tid in tids), 6),
                        wait_s=round(sum(blames[tid].own_s for tid in tids), 6),
                        mask_source=mask_source(self._host, self.hierarchies, process, mask, processes),
                    )
                )
        return tuple(crowds)

    def _in_lockstep(self, members: Members, ranks: list[Process]) -> bool:
        """Ranks of one program that hold accelerators, or that a distributed launcher numbered."""
        if len(ranks) < 2 or len({rank.name for rank in ranks}) > 1 or members.origin == "busiest":
            return False
        if all(rank in self.holdings.held for rank in ranks):
            return True
        for rank in ranks:
            memory = self._remember(rank)[1]
            if memory.distributed is None:
                memory.distributed = int(environment_value(self._host, rank.pid, *RANK_VARIABLES) or 1) > 1
        return all(self._now[rank].distributed for rank in ranks)

    def _io_bytes(self, processes: list[Process]) -> int | None:
        changes = []
        for process in processes:
            before, now = self._remember(process)
            if counts := self._host.table(f"/proc/{process.pid}/io"):
                now.io_bytes = counts.get("read_bytes", 0) + counts.get("write_bytes", 0)
            changes.append(_change(before.io_bytes, now.io_bytes) if before else None)
        known = [change for change in changes if change is not None]
        return sum(known) if known else None


def _change(before: int | None, now: int | None) -> int | None:
    return None if before is None or now is None else now - before
