"""Builds the `Rank` record of one thread of a job: its ledger, who held its CPU, and what it waited for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

from msgspec.structs import replace

from stallwatch.probes.host import Host, KeptFile
from stallwatch.probes.jobs.accounting.affinity import allowed_cpus
from stallwatch.probes.jobs.accounting.blame import HIDDEN, Blame
from stallwatch.probes.jobs.accounting.chains import WaitChains, WaitRoots
from stallwatch.probes.jobs.accounting.sleep_sampler import sample_sleep
from stallwatch.probes.jobs.accounting.waits import describe_waits, fit_waits
from stallwatch.probes.jobs.activity import Activity, ThreadTime
from stallwatch.probes.jobs.discovery.programs import COLLECTIVE_THREADS, ProgramCache
from stallwatch.probes.processes.table import EXITED_NAME, Process, ProcessTable, Stat, parse_stat
from stallwatch.samples import Holder, Ledger, Loader, Rank, Wait
from stallwatch.util.cpulist import format_mask

MAX_HOLDERS = 8
MAX_LOADERS = 32
# A process that holds a thread's CPU for this share of the tick may be named in a verdict.
NAMED_HOLDER_SHARE = 0.01
# A data loader that is waited for less than this share of the tick is left out.
MIN_WAITED_SHARE = 0.001


@lru_cache(maxsize=1)
def _has_psi(host: Host) -> bool:
    """Returns whether the kernel has PSI, without which it marks no wait as one for memory."""
    return bool(host.text("/proc/pressure/memory"))


@dataclass
class ThreadStats:
    """Keeps the `stat` of each critical thread from one tick to the next.

    It reads the thread's own file, since the kernel goes through all threads to make that of the process.
    """

    _before: dict[int, Stat] = field(default_factory=dict)
    _now: dict[int, Stat] = field(default_factory=dict)
    _files: dict[tuple[int, int], KeptFile] = field(default_factory=dict)

    def next_tick(self) -> None:
        if len(self._files) > len(self._now):
            self._files = {ids: file for ids, file in self._files.items() if ids[1] in self._now}
        self._before, self._now = self._now, {}

    def read(self, host: Host, pid: int, tid: int) -> tuple[Stat | None, Stat | None]:
        """Returns a thread's `stat` of the last tick, and its current one."""
        if (file := self._files.get((pid, tid))) is None:
            file = self._files[pid, tid] = KeptFile(host, f"/proc/{pid}/task/{tid}/stat")
        if stat := parse_stat(file.text()):
            self._now[tid] = stat
        return self._before.get(tid), stat


def difference(before: int | None, now: int | None) -> int | None:
    return None if before is None or now is None else now - before


def with_growth(rank: Rank, before: Stat | None, now: Stat | None) -> Rank:
    """Returns the rank with its page faults and its growth in memory between two readings."""
    if not (before and now):
        return rank
    return replace(
        rank, faults=difference(before.faults, now.faults), grown_pages=difference(before.rss_pages, now.rss_pages)
    )


def _kernel_share(before: Stat | None, now: Stat) -> float:
    """Returns the share of running time that was spent in the kernel, as the kernel's timer ticks tell it."""
    before = before or Stat("")
    return min(1.0, max(0, now.kernel_ticks - before.kernel_ticks) / max(1, now.cpu_ticks - before.cpu_ticks))


@dataclass
class ThreadSampleBuilder:
    """Builds the records of one job's threads for one tick."""

    host: Host
    table: ProcessTable
    programs: ProgramCache
    activity: Activity
    blames: Mapping[int, Blame]
    chains: WaitChains
    stats: ThreadStats
    span_s: float
    """The length of the tick, or 0 if the threads' times are unknown."""
    _refreshed: set[int] = field(default_factory=set)

    def rank(self, process: Process, tid: int) -> Rank:
        """Returns the record of a rank's critical thread, with the data loaders that it waited for."""
        # A thread that has slept since before tracing began has had no event.
        unseen = self.host.live and self.span_s and tid not in self.activity.threads and tid not in self.activity.waits
        if unseen and (cause := sample_sleep(self.host, process.pid, tid)):
            self.activity.add_wait(tid, cause, self.span_s)
        roots = self.chains.follow(process, tid)
        before, now = self.stats.read(self.host, process.pid, tid)
        rank = with_growth(self._thread(process, tid, roots), before, now)
        if rank.ledger is None:
            return rank
        kernel_s = round(_kernel_share(before, now) * rank.ledger.running_s, 6) if now else None
        scale = min(1.0, rank.ledger.other_s / (roots.total_s or 1.0))
        longest = sorted(roots.loaders, key=lambda loader: -roots.loaders[loader])[:MAX_LOADERS]
        # A wait on a lock may as well be for a collective or for OpenMP as for a data loader.
        on_lock_s = sum(one.wait_s for cause, one in self.activity.waits.get(tid, {}).items() if cause.on_lock)
        loaders = tuple(
            Loader(
                thread=self._thread(owner, loader, None),
                waited_s=round(scale * roots.loaders[loader], 6),
                busy_s=round(self.chains.busy_s(loader), 6),
                handovers=round(roots.handovers[loader]),
                guessed=not self.activity.traced and (owner is process or 2 * on_lock_s > roots.total_s),
            )
            for loader in longest
            if roots.loaders[loader] >= MIN_WAITED_SHARE * self.span_s and (owner := self.chains.owners.get(loader))
        )
        return replace(rank, ledger=replace(rank.ledger, kernel_s=kernel_s), loaders=loaders)

    def _thread(self, process: Process, tid: int, roots: WaitRoots | None) -> Rank:
        pid, measured = process.pid, self.activity.measured
        thread, blame = self.activity.threads.get(tid) or ThreadTime(pid, None), self.blames.get(tid)
        ledger = self._ledger(tid, thread) if self.span_s and (measured is None or pid in measured) else None
        waits = describe_waits(self.host, self.table, self.chains, pid, tid, roots)
        if tid in self.activity.links:
            waits = [self._mark_rank_connection(process, tid, wait) for wait in waits]
        return Rank(
            pid=pid,
            name=self.programs.of(process).name,
            tid=tid,
            ledger=ledger,
            holders=self._holders_of(blame) if blame else (),
            own_wait_s=round(blame.own_s, 6) if blame else 0.0,
            cpu=thread.cpu,
            allowed_cpus=format_mask(allowed_cpus(self.host, pid, tid)),
            waits=fit_waits(waits, ledger.other_s) if ledger else (),
            behind_loaders=self._loaders_ahead(blame) if blame else (),
        )

    def _mark_rank_connection(self, process: Process, tid: int, wait: Wait) -> Wait:
        """Marks a wait whose connection leads to another rank: that of a collective's thread, or of the rendezvous."""
        if wait.connection is None:
            return wait
        port = self.programs.of(process).variables.get("MASTER_PORT")
        name = self.host.text(f"/proc/{process.pid}/task/{tid}/comm") or ""
        if wait.whom.endswith(f":{port}") or name.startswith(COLLECTIVE_THREADS):
            return replace(wait, connection=replace(wait.connection, to_rank=True))
        return wait

    def _loaders_ahead(self, blame: Blame) -> tuple[Holder, ...]:
        """Returns the processes below the job's ranks that ran while a thread waited for its CPU."""
        if blame.own_s < MIN_WAITED_SHARE * self.span_s:
            return ()
        each_s = blame.own_s / (sum(blame.own_weights.values()) or 1.0)
        holders = (
            Holder(pid=pid, name=self.programs.of(process).name, wait_s=round(each_s * weight, 6))
            for pid, weight in sorted(blame.own_weights.items(), key=lambda item: -item[1])
            if each_s * weight >= MIN_WAITED_SHARE * self.span_s and (process := self.chains.below_a_rank(pid))
        )
        return tuple(islice(holders, MAX_LOADERS))

    def _ledger(self, tid: int, thread: ThreadTime) -> Ledger:
        _, _, running_s, cpu_wait_s, quota_s, disk_s, memory_s = thread
        # A wait can be counted in the tick in which it ends, so the parts can add up to a little over the whole.
        scale = self.span_s / max(self.span_s, running_s + cpu_wait_s + quota_s + disk_s + memory_s)
        # The kernel counts a wait for a file server's pages as one for a disk.
        for cause, waited in self.activity.waits.get(tid, {}).items():
            if cause.blocked and cause.reason == "file system":
                disk_s = max(0.0, disk_s - waited.wait_s)
        traced = self.activity.traced
        return Ledger(
            wall_s=self.span_s,
            running_s=round(running_s * scale, 6),
            cpu_wait_s=round(cpu_wait_s * scale, 6),
            quota_s=quota_s and round(quota_s * scale, 6),
            disk_s=round(disk_s * scale, 6) if traced else None,
            memory_s=(memory_s and round(memory_s * scale, 6)) if traced and _has_psi(self.host) else None,
        )

    def _holders_of(self, blame: Blame) -> tuple[Holder, ...]:
        worst = sorted(blame.others_s.items(), key=lambda item: -item[1])
        holders = [self._holder(holder, wait_s) for holder, wait_s in worst[:MAX_HOLDERS] if wait_s >= 1e-4]
        if rest := worst[MAX_HOLDERS:]:
            holders.append(Holder(pid=None, name="other processes", wait_s=round(sum(s for _, s in rest), 6)))
        return tuple(holders)

    def _holder(self, pid: int, wait_s: float) -> Holder:
        if pid == HIDDEN:
            return Holder(pid=None, name="processes hidden from this user", wait_s=round(wait_s, 6), guessed=True)
        process = self.table.by_pid.get(pid)
        # A process may have renamed itself since it was last read.
        if pid not in self._refreshed and (process is None or wait_s >= NAMED_HOLDER_SHARE * self.span_s):
            self._refreshed.add(pid)
            process = self.table.refresh(self.host, pid)
        name, in_kernel = (process.name, process.in_kernel) if process else (EXITED_NAME, False)
        return Holder(pid=pid, name=name, wait_s=round(wait_s, 6), in_kernel=in_kernel)
