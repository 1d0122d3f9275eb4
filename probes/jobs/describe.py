"""Builds the `Job` sample of each job from its processes and what their threads did."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from msgspec import structs

from stallwatch.probes.jobs.accounting.affinity import allowed_cpus
from stallwatch.probes.jobs.accounting.blame import share_waits
from stallwatch.probes.jobs.accounting.chains import WaitChains
from stallwatch.probes.jobs.accounting.crowds import CrowdFinder
from stallwatch.probes.jobs.accounting.pools import Pools, RecentWork, fold
from stallwatch.probes.jobs.accounting.quotas import QuotaReader, split_quota_waits
from stallwatch.probes.jobs.accounting.thread_samples import ThreadSampleBuilder, ThreadStats, difference, with_growth
from stallwatch.probes.jobs.accounting.writes import WriteCounter
from stallwatch.probes.jobs.activity import Activity, ThreadTime
from stallwatch.probes.jobs.discovery.gpu_users import GpuUsers
from stallwatch.probes.jobs.discovery.launch_cache import LaunchCache
from stallwatch.probes.jobs.discovery.launches import RankNumber
from stallwatch.probes.jobs.discovery.locator import JobMembers
from stallwatch.probes.jobs.discovery.programs import WORLD_VARIABLES, ProgramCache
from stallwatch.probes.jobs.discovery.ranks import critical_thread, drives_others, find_ranks, holds_by_itself
from stallwatch.probes.jobs.discovery.servers import name_of_server
from stallwatch.probes.probe import Context
from stallwatch.probes.process_io import ProcessIo
from stallwatch.probes.processes.cgroups import Hierarchies
from stallwatch.probes.processes.table import PF_FORKNOEXEC, Process, ProcessTable, Stat
from stallwatch.samples import DATA_WORKER, Job, Quota, Rank
from stallwatch.util.cpulist import format_cpulist

BUSY_SHARE = 0.1
# A thread that waited for less than this share of the tick is not examined.
WAITING_SHARE = 0.01
# A process counts as a training loop for LOOP_TICKS after it last drove data loaders, and is checked again after
# LOOP_RECHECK_TICKS.
LOOP_TICKS, LOOP_RECHECK_TICKS = 60, 10
MAX_CHILDREN_READ = 2
SIZES_EVERY_TICKS, MAX_SIZES_READ = 10, 64
QUOTAS_EVERY_TICKS = 10


@dataclass
class _ProcessCounters:
    """Holds the counters of a process that are kept from one tick to the next."""

    stat: Stat
    io_bytes: int | None = None


@dataclass
class JobSampleBuilder:
    """Builds the `Job` samples of each tick, and keeps what is needed to compare it with the last."""

    context: Context
    table: ProcessTable
    gpu_users: GpuUsers
    hierarchies: Hierarchies
    programs: ProgramCache
    quotas: QuotaReader = field(default_factory=QuotaReader)
    stats: ThreadStats = field(default_factory=ThreadStats)
    _ticks: int = 0
    _loops: dict[Process, int] = field(default_factory=dict)
    """The tick on which each process was last seen to drive data loaders."""
    _before: dict[Process, _ProcessCounters] = field(default_factory=dict)
    _now: dict[Process, _ProcessCounters] = field(default_factory=dict)
    _unlimited: dict[str, int] = field(default_factory=dict)
    """The tick on which each job was last found to have no quota."""
    _servers: dict[str, RecentWork] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._io, self._crowds = self.context.shared(ProcessIo), CrowdFinder(self.context.host, self.hierarchies)
        self._launches, self._writes = LaunchCache(self.programs), WriteCounter(self._io)

    def describe(self, jobs: list[JobMembers], activity: Activity, span_s: float | None) -> tuple[Job, ...]:
        """Returns the samples of one tick. `span_s` is None on the first, which has no times yet."""
        self._host, self._activity, self._span_s = self.context.host, activity, span_s or 0.0
        self._threads = activity.by_process()
        self._before, self._now = self._now, {}
        self._ticks += 1
        self._loops = {one: tick for one, tick in self._loops.items() if one.alive and tick > self._ticks - LOOP_TICKS}
        self._unlimited = {job: at for job, at in self._unlimited.items() if at > self._ticks - QUOTAS_EVERY_TICKS}
        self._servers = {job.id: self._servers.get(job.id) or RecentWork() for job in jobs if job.serves and span_s}
        self._crowds.next_tick()
        self.quotas.next_tick()
        self.stats.next_tick()
        self._launches.next_tick()
        self._writes.next_tick()
        if not self._host.live:  # there is no next tick in which to catch up with a job that is found late
            everyone = (self.hierarchies.of_process(self._host, pid, "cpu") for pid in self.table.by_pid)
            self.quotas.above(self._host, filter(None, everyone))
        return tuple(map(self._job, jobs))

    def _job(self, members: JobMembers) -> Job:
        processes, span_s, held = members.processes, self._span_s, self.gpu_users.held
        active = {pid: self._threads[pid] for pid in processes.keys() & self._threads.keys()}
        starts = self._launches.starts(members, held)
        threads = {tid: thread for of_process in active.values() for tid, thread in of_process.items()}
        if server := self._servers.get(members.id):
            server.add(threads, span_s)
            ranks = server.ranks(processes, [one for one in processes.values() if holds_by_itself(one, held)])
        else:
            ranks = self._find_ranks(members, active, starts)
        busy_s = BUSY_SHARE * span_s
        busy = [one for one in threads.values() if one.running_s + one.cpu_wait_s + one.quota_s >= busy_s > 0]
        busy_pids = [thread.pid for thread in busy]
        busy_cpus = {thread.cpu for thread in busy if thread.cpu is not None}
        throttled = {thread.pid for thread in threads.values() if thread.quota_s}
        quotas = self._quotas(members, ranks, throttled)
        timed, activity = bool(span_s), self._activity
        if not self._activity.traced:
            waits_s = {tid: thread.cpu_wait_s for tid, thread in threads.items()}
            quota_s = split_quota_waits(waits_s, len(busy_cpus), quotas or ())
            timed &= quota_s is not None
            for tid, part_s in (quota_s or {}).items():
                threads[tid] = threads[tid]._replace(cpu_wait_s=waits_s[tid] - part_s, quota_s=part_s)
            activity = replace(activity, threads=activity.threads | threads)
        # A server may be busy for a small part of the tick, and its threads may have ended with their requests.
        least_s = WAITING_SHARE * (max((one.runnable_s for one in threads.values()), default=0) if server else span_s)
        masks = {
            tid: allowed_cpus(self._host, thread.pid, thread.pid if server else tid)
            for tid, thread in threads.items()
            if timed and thread.cpu_wait_s >= least_s > 0
        }
        # The idle task holds a CPU only while it wakes up, and `status` reports our own overhead.
        ignored = {0, os.getpid(), *self.context.helpers} if self._host.live else {0}
        blames = share_waits(activity, masks, processes, ignored, span_s)
        tids = {rank.pid: server.busiest(rank.pid) if server else self._critical_thread(rank) for rank in ranks}
        pools = fold(activity, blames, active, tids, span_s) if server else Pools(activity, blames)
        chains = WaitChains(pools.activity, processes, [] if server else ranks, span_s)
        sources = self._host, self.table, self.programs, pools.activity, pools.blames, chains, self.stats
        builder = ThreadSampleBuilder(*sources, span_s if timed else 0.0)
        numbers = self._launches.numbers(members, ranks) if members.origin != "busiest" else {}
        described = tuple(
            self._rank(
                rank, tids[rank.pid], builder, numbers.get(rank, RankNumber(None)), pools, busy_pids.count(rank.pid)
            )
            for rank in ranks
        )
        described = self._writes.with_writes(described, span_s)
        first = min(ranks or processes.values(), key=lambda process: process.pid, default=None)
        lockstep, collective = (False, False) if server else self._coupling(members, ranks, described)
        name = self.programs.of(first).name if first else ""
        if len(ranks) > 1 and not (starts or lockstep):  # unrelated processes have no rank numbers
            described = tuple(structs.replace(rank, rank=None) for rank in described)
        scheduled, io_pids = members.scheduled, {*active, *(rank.pid for rank in ranks)}
        return Job(
            id=members.id,
            name=name_of_server(self.programs, first, processes) if server and first else name,
            user=self.programs.user_name(first) if first else None,
            origin=members.origin,
            part_of=scheduled.id if scheduled and scheduled.id != members.id else None,
            namespace=scheduled.namespace if scheduled else None,
            pod=scheduled.pod if scheduled else None,
            running_s=round(sum(thread.running_s for thread in threads.values()), 3) if span_s else None,
            resident_bytes=self._resident_bytes(processes, active.keys() - {rank.pid for rank in ranks}),
            has_framework=any(self.programs.of(rank).has_framework for rank in ranks),
            world_size=self.programs.of(ranks[-1]).first_of(WORLD_VARIABLES) if ranks else None,
            serves=members.serves,
            pids=tuple(sorted(processes)),
            ranks=described,
            lockstep=lockstep,
            collective=collective,
            busy_threads=len(busy),
            busy_cpus=format_cpulist(busy_cpus),
            crowds=self._crowds.find(processes, threads, masks, blames, WAITING_SHARE * span_s),
            worst_held_s=round(max((sum(blame.others_s.values()) for blame in blames.values()), default=0.0), 6),
            quotas=quotas,
            io_bytes=None if activity.traced else self._io_bytes([processes[pid] for pid in sorted(io_pids)]),
        )

    def _resident_bytes(self, processes: Mapping[int, Process], working: set[int]) -> int | None:
        """Estimates a job's resident memory in whole MiB, taking a fork to share its parent's pages.

        Exact shares would take a walk through the job's page tables.
        """
        for pid in islice(working, MAX_SIZES_READ) if self._ticks % SIZES_EVERY_TICKS == 2 else ():
            self.table.refresh(self._host, pid)
        pages = 0
        for one in (process for process in processes.values() if process.alive):
            shared = one.parent.stat.rss_pages if one.parent and one.stat.flags & PF_FORKNOEXEC else None
            pages += max(0, (one.stat.rss_pages or 0) - (shared or 0))
        return pages * self._host.page_bytes() >> 20 << 20 or None

    def _find_ranks(
        self, members: JobMembers, active: Mapping[int, Mapping[int, ThreadTime]], launched: Collection[Process]
    ) -> list[Process]:
        """Notes which processes are training loops, and returns the job's ranks."""
        processes = members.processes
        for process in (processes[pid] for pid in active.keys() & self._activity.waits.keys()):
            if launched and process not in launched and process not in self.gpu_users.held:
                continue  # it cannot be a rank
            has_helpers = process.children or len(active[process.pid]) > 1
            is_known = self._loops.get(process, -LOOP_TICKS) > self._ticks - LOOP_RECHECK_TICKS
            drives = (
                has_helpers and not is_known and drives_others(self._activity, active, process, processes, self._span_s)
            )
            if drives and not self._is_launcher(process):
                self._loops[process] = self._ticks
        work_s = {pid: sum(thread.work_s for thread in threads.values()) for pid, threads in active.items()}
        return find_ranks(processes, self.gpu_users.held, work_s, self._span_s, self._loops, launched)

    def _is_launcher(self, process: Process) -> bool:
        """Returns whether a process is a launcher. One relays its ranks' output, which looks like being fed data."""

        def is_rank(one: Process) -> bool:
            program = self.programs.of(one)
            return one in self.gpu_users.held or program.has_peers or program.in_group

        return not is_rank(process) and any(map(is_rank, islice(process.children.values(), MAX_CHILDREN_READ)))

    def _quotas(self, members: JobMembers, ranks: list[Process], throttled: set[int]) -> tuple[Quota, ...] | None:
        """Returns the quotas above a job, or None if its cgroups are unknown. A job with none is read less often."""
        if members.id in self._unlimited and self._activity.traced and not throttled:
            return ()
        pids = sorted({*(rank.pid for rank in ranks), *islice(throttled, MAX_CHILDREN_READ)})
        found = [members.cgroup, *(self.hierarchies.of_process(self._host, pid, "cpu") for pid in pids)]
        cgroups = [cgroup for cgroup in found if cgroup]
        quotas = self.quotas.above(self._host, cgroups) if cgroups else None
        if quotas == ():
            self._unlimited[members.id] = self._ticks
        else:
            self._unlimited.pop(members.id, None)
        return quotas

    def _counters(self, process: Process) -> tuple[_ProcessCounters | None, _ProcessCounters]:
        """Returns a process's counters of the last tick and of this one."""
        before = self._before.get(process)
        if process not in self._now:
            if not (before and self._activity.traced and self._ticks % SIZES_EVERY_TICKS != 2):
                self.table.refresh(self._host, process.pid)
            self._now[process] = _ProcessCounters(process.stat)
        return before, self._now[process]

    def _critical_thread(self, process: Process) -> int:
        if process in self._loops:
            return process.pid
        threads, accelerators = self._threads.get(process.pid, {}), self.gpu_users.accelerators(process)
        return critical_thread(process.pid, threads, self._span_s, on_accelerator=bool(accelerators))

    def _rank(
        self,
        process: Process,
        tid: int,
        builder: ThreadSampleBuilder,
        number: RankNumber,
        pools: Pools,
        busy_threads: int,
    ) -> Rank:
        before, now = self._counters(process)
        rank = structs.replace(
            builder.rank(process, tid),
            pool=pools.by_pid.get(process.pid),
            accelerators=self.gpu_users.accelerators(process),
            rank=number.rank,
            launcher=number.launcher,
            workers=self._workers_of(process),
            busy_threads=busy_threads,
        )
        return rank if self._activity.traced else with_growth(rank, before.stat if before else None, now.stat)

    def _workers_of(self, rank: Process) -> int:
        """Counts the DataLoader workers that ran below a rank. Lightning's first rank has the others' below it too."""
        workers, todo = 0, list(rank.children.values())
        while todo:
            process = todo.pop()
            workers += process.name == DATA_WORKER and process.alive and process.pid in self._threads
            todo += process.children.values() if self.programs.of(process).is_forkserver else ()
        return workers

    def _coupling(self, members: JobMembers, ranks: list[Process], described: tuple[Rank, ...]) -> tuple[bool, bool]:
        """Returns whether the ranks run in lockstep, and whether they are seen to be one collective.

        Ranks of one program are in lockstep if they are a collective, or if each has an accelerator.
        """
        launches = {(rank.launcher, rank.name) for rank in described}
        if len(ranks) <= len(launches) or len(launches) > len({rank.launcher for rank in described}):
            return False, False
        waited_s = sum(wait.wait_s for rank in described for wait in rank.waits if wait.kind == "rank")
        programs = [self.programs.of(rank) for rank in ranks]
        in_one_group = all(one.has_peers or one.in_group for one in programs)
        collective = waited_s >= WAITING_SHARE * self._span_s > 0 or in_one_group
        return collective or all(rank in self.gpu_users.held for rank in ranks), collective

    def _io_bytes(self, processes: list[Process]) -> int | None:
        """Returns the bytes that these processes read and wrote in this tick, from `/proc/PID/io`."""
        changes = []
        for process in processes:
            before, now = self._counters(process)
            if counts := self._io.of(process.pid):
                now.io_bytes = counts.get("read_bytes", 0) + counts.get("write_bytes", 0)
            changes.append(difference(before.io_bytes, now.io_bytes) if before else None)
        known = [one for one in changes if one is not None]
        return sum(known) if known else None
