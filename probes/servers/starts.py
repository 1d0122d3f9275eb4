"""Follows young jobs through `/proc/PID/io` and their listening sockets, and gives `Starts` samples of the servers.

Only its first request shows that a job is a server. So every job is followed, ever less often, until it makes training
steps or is an hour old.
"""

import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

from msgspec.structs import replace

from stallwatch.probes.jobs.discovery.programs import SHELLS
from stallwatch.probes.probe import Absent, ChangeFilter, Context, Probe, Unavailable
from stallwatch.probes.processes.listeners import MAX_PIDS, listeners_of
from stallwatch.probes.processes.table import read_stat
from stallwatch.probes.servers.loading import Look, Place, is_over, start_of
from stallwatch.samples import Disks, IoLimits, Job, Jobs, Raid, Rank, Steps
from stallwatch.samples.requests import JobRequests, JobStart, ReadSource, Requests, Starts

MAX_AGE_S = 3600.0
LOOK_EVERY_SHARE = 0.05
"""The time between two looks at a job, as a share of its age."""
# The CPU time that all looks take beyond the first figure is kept to a share of a core, by pauses of up to a share of
# the age.
CHEAP_LOOKS_S, CPU_SHARE, LONGEST_LOOK_SHARE = 0.003, 0.0005, 0.12
MAX_FOLLOWED = 16
# A parent that is older than its child by more is a supervisor or a notebook, and no part of the start.
MAX_LEAD_S = 300.0
AT_LIMIT_SHARE = 0.7
MIN_DISK_BYTES = 64 << 10


@dataclass
class _Followed:
    """Holds what has been seen of one job's start."""

    pids: tuple[int, ...]
    first: tuple[int, int]
    """The PID of its oldest process, and that one's start in clock ticks since the boot."""
    rank: int = 0
    """The process from which `first` was last looked for."""
    looks: list[Look] = field(default_factory=list)
    pending: Look = field(default_factory=Look)
    """Gathers its waits until the next look."""
    look_cpu_s: float = 0.0
    is_done: bool = False
    start: JobStart | None = None

    @property
    def age_s(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.first[1] / os.sysconf("SC_CLK_TCK")


def _storage_waits(thread: Rank) -> dict[Place, float]:
    waits_s: dict[Place, float] = {("disk", ""): (thread.ledger and thread.ledger.disk_s) or 0.0}
    for wait in thread.waits:
        if wait.kind == "disk" or (wait.kind == "file system" and wait.system):
            place: Place = ("disk", "") if wait.kind == "disk" else (cast(ReadSource, wait.system), wait.whom)
            waits_s[place] = waits_s.get(place, 0.0) + wait.wait_s
    return {place: wait_s for place, wait_s in waits_s.items() if wait_s}


class StartsProbe(Probe):
    """Reports how long each server took to start, and from where and how fast it read meanwhile."""

    name = "starts"
    yields = Starts
    needs = (Jobs, Disks, Steps, IoLimits, Raid, Requests)
    loader = "procfs"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if not self.host.live:
            raise Absent("a copied tree shows no start")
        self._followed: dict[str, _Followed] = {}
        self._least_pause_s = 0.0
        self._filter = ChangeFilter(self.host)

    def read(self, span_s: float | None) -> Starts | None:
        requests, steps = self.latest(Requests), self.latest(Steps)
        self.limit = None if requests else Unavailable("servers are not found without the requests probe")
        jobs = {job.id: job for job in self.jobs if job.pids and requests}
        servers = {server.id: server for server in requests.jobs} if requests else {}
        trainers = {one.id for one in steps.jobs if any(rank.runs for rank in one.ranks)} if steps else set()
        for job in jobs.values():
            self._follow(job, jobs)
        looks_cpu_s = sum(one.look_cpu_s for one in self._followed.values() if not one.is_done)
        self._least_pause_s = (looks_cpu_s - CHEAP_LOOKS_S) / CPU_SHARE
        for name, followed in list(self._followed.items()):
            if not followed.is_done:
                self._advance(name, followed, jobs.get(name), servers.get(name), span_s or 0.0)
                followed.is_done |= name in trainers and name not in servers
            if followed.is_done and name not in jobs and not self._is_alive(followed):
                del self._followed[name]
        self._forget_some(jobs)
        starts = tuple(one.start for name, one in self._followed.items() if one.start and name in servers)
        return Starts(jobs=starts) if self._filter.changed(starts) else None

    def _forget_some(self, jobs: dict[str, Job]) -> None:
        """Drops the oldest of the processes that are no longer jobs. An idle server may be among them for a while."""
        for name in [name for name in self._followed if name not in jobs][:-MAX_FOLLOWED]:
            del self._followed[name]

    def _is_alive(self, followed: _Followed) -> bool:
        stat = read_stat(self.host, followed.first[0])
        return bool(stat and stat.started == followed.first[1] and not stat.exited)

    def _follow(self, job: Job, jobs: dict[str, Job]) -> None:
        """Begins to follow a job that is new or was restarted, or goes on with one that has got another id."""
        known, rank = self._followed.get(job.id), job.ranks[0].pid if job.ranks else job.pids[0]
        is_there = known is not None and known.first[0] in job.pids
        first = None if known and is_there and known.rank == rank else self._first_process(job, rank)
        if known and is_there and (first is None or first[1] <= known.first[1]):
            known.pids, known.rank = job.pids, rank
        elif first:
            gone = (name for name, one in self._followed.items() if one.first == first and name not in jobs)
            followed = self._followed.pop(next(gone, ""), None) or _Followed(job.pids, first, rank)
            young = [one for name, one in self._followed.items() if name in jobs and one.age_s < MAX_AGE_S]
            followed.is_done |= sum(not one.is_done for one in young) >= MAX_FOLLOWED
            followed.start = followed.start and replace(followed.start, id=job.id)
            self._followed[job.id] = followed

    def _first_process(self, job: Job, pid: int) -> tuple[int, int] | None:
        """Returns the process whose start is the job's: the top one above a rank, short of shells and supervisors."""
        first = None
        while pid in job.pids and (stat := read_stat(self.host, pid)):
            if first and (stat.name in SHELLS or first[1] - stat.started > MAX_LEAD_S * os.sysconf("SC_CLK_TCK")):
                break
            pid, first = stat.parent, (pid, stat.started)
        return first

    def _advance(
        self, name: str, followed: _Followed, job: Job | None, server: JobRequests | None, span_s: float
    ) -> None:
        looks, age_s = followed.looks, followed.age_s
        if job and looks:
            self._add_waits(job, followed.pending, span_s)
        pause_s = min(max(LOOK_EVERY_SHARE * age_s, self._least_pause_s), LONGEST_LOOK_SHARE * age_s)
        is_due = age_s <= MAX_AGE_S and (not looks or age_s - looks[-1].age_s >= pause_s)
        if not (server or is_due):
            return
        if not self._is_alive(followed):
            followed.is_done = True
            return
        if is_due or (looks and age_s <= MAX_AGE_S):
            looks.append(self._look(followed, age_s, served=bool(server and (server.count or server.reason))))
        if server and (age_s > MAX_AGE_S or is_over(looks)):
            followed.start, followed.is_done = start_of(name, looks, server.ports), True
            followed.looks = []

    def _look(self, followed: _Followed, age_s: float, *, served: bool) -> Look:
        """Completes the pending look with the job's totals. A process's count goes to its parent when it ends."""
        look, followed.pending, began = followed.pending, Look(), time.thread_time()
        for pid in followed.pids[:MAX_PIDS]:
            io, memory = self.host.table(f"/proc/{pid}/io"), self.host.table(f"/proc/{pid}/status")
            look.storage_bytes += io.get("read_bytes", 0)
            look.file_bytes += io.get("rchar", 0) + (memory.get("RssFile", 0) << 10)
            look.resident_bytes += memory.get("VmRSS", 0) << 10
        if followed.looks:
            look.storage_bytes = max(look.storage_bytes, followed.looks[-1].storage_bytes)
            look.file_bytes = max(look.file_bytes, followed.looks[-1].file_bytes)
        look.age_s, look.served = age_s, served
        look.ports = frozenset(one.port for one in listeners_of(self.host, followed.pids))
        followed.look_cpu_s = time.thread_time() - began
        return look

    def _add_waits(self, job: Job, look: Look, span_s: float) -> None:
        """Adds one tick's waits of the thread that waited longest for storage, and the disks that served the job."""
        threads = list(job.threads)
        look.is_traced |= any(one.ledger and one.ledger.disk_s is not None for one in threads)
        waiting = (one for one in threads if one.waits or (one.ledger and one.ledger.disk_s))
        waits_s = max(map(_storage_waits, waiting), key=lambda one: sum(one.values()), default={})
        for place, wait_s in waits_s.items():
            look.waits_s[place] = look.waits_s.get(place, 0.0) + wait_s
        limits = self.latest(IoLimits)
        own = [one for one in limits.limits if one.job == job.id and one.unit[0] == "r" and one.used] if limits else []
        if any((one.used or 0) >= AT_LIMIT_SHARE * one.per_s * span_s for one in own):
            look.throttled_s += span_s
        # The kernel issues throttled requests in its own name, so the limit's count comes first.
        limited = Counter({one.device: one.used or 0 for one in own if one.unit == "rbps"})
        look.disk_bytes += limited or Counter(dict(self._disks_read(job, is_waiting=("disk", "") in waits_s)))

    def _disks_read(self, job: Job, *, is_waiting: bool) -> Iterator[tuple[str, int]]:
        """Yields the disks, or their RAID arrays, that the job has read, with the bytes.

        Where the kernel has issued a waiting job's requests for it, or issuers are unknown, that is the only one that
        was read at all.
        """
        sample, raid = self.latest(Disks), self.latest(Raid)
        if not (sample and any(disk.reads.size_bytes for disk in sample.disks)):
            return
        arrays = {disk: array.name for array in raid.arrays for disk in array.disks} if raid else {}
        issued, read = Counter[str](), Counter[str]()
        for disk in sample.disks:
            name = arrays.get(disk.name, disk.name)
            own_bytes = sum(issuer.size_bytes for issuer in disk.issuers if issuer.pid in job.pids)
            issued[name] += min(disk.reads.size_bytes, own_bytes)
            read[name] += disk.reads.size_bytes
        for counts in (issued, read):
            found = [(name, size) for name, size in counts.items() if size >= MIN_DISK_BYTES]
            if found and (counts is issued or (is_waiting and len(found) == 1)):
                yield from found
                return
