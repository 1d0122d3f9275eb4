"""Measures each thread's time by state, from the scheduler tracepoints that `ledger.bpf.c` follows.

A new thread in its map is also how we learn of a new process.
"""

import os
import time
from collections.abc import Container, Mapping, Sequence
from operator import sub

from stallwatch.probes.bpf import kernel, maps
from stallwatch.probes.bpf.loader import load_with_btf
from stallwatch.probes.bpf.perf import interruptible_cpus
from stallwatch.probes.bpf.program import c_text
from stallwatch.probes.host import to_int
from stallwatch.probes.jobs.accounting.bpf_slots import ThreadSlots
from stallwatch.probes.jobs.accounting.bpf_waits import ASLEEP, ON_DISK, BpfWaits, Sleeper
from stallwatch.probes.jobs.activity import Activity, ThreadTime
from stallwatch.probes.probe import Context, Unavailable
from stallwatch.probes.processes.table import Process, ProcessTable, Stat, read_stat
from stallwatch.samples import Stack
from stallwatch.util.cpulist import parse_cpulist

DEAD = 6
# A read goes through all of a map, however empty, so maps are sized by the node. For each map, these are the entries
# per CPU, the minimum and the maximum.
SIZES = {"threads": (256, 8192, 32768), "held": (64, 2048, 16384), "waits": (128, 2048, 8192), "links": (16, 256, 1024)}
MAX_CPUS = 1023
# An event can reach the map this long after its timestamp.
LATE_NS = 20_000_000
# A thread that has slept for IDLE_AFTER_NS belongs to an idle pool, and is evicted from the map until it wakes. Main
# threads, and threads that have woken another, stay. If more than MAX_DORMANT threads have slept for DORMANT_NS, that
# shorter time is enough.
IDLE_AFTER_NS, DORMANT_NS, MAX_DORMANT = 60 * 10**9, 3 * 10**9, 256
# After a missed context switch, and at the start, each read first checks who runs on each CPU, for this long.
CPU_CHECK_NS, FIRST_CPU_CHECK_NS = 600 * 10**9, 60 * 10**9
# After a job has been throttled, `on_wakeup` stays attached for this long.
THROTTLE_CHECK_NS = 600 * 10**9
# A process whose last context switch was missed seems to sleep for ever. `/proc` is checked for those this often.
EXIT_CHECK_NS = 60 * 10**9
_NO_TIME = (0, 0, 0, 0, 0)
_UNSEEN = (0, _NO_TIME)


class BpfThreads:
    """Implements `ThreadSource` with BPF, which sees every thread on the node."""

    source = "sched_switch"
    dropped = 0
    limit: Unavailable | None = None

    def __init__(self, context: Context, table: ProcessTable) -> None:
        self._host, self._table = context.host, table
        threads_now = to_int((self._host.text("/proc/loadavg") or "").partition("/")[2]) or 0
        cpus = 1 + max(parse_cpulist(self._host.text("/sys/devices/system/cpu/possible") or ""), default=MAX_CPUS)
        sizes = {name: min(most, max(fewest, each * cpus)) for name, (each, fewest, most) in SIZES.items()}
        slots = max(sizes["threads"], 2 * threads_now)
        sizes |= {"threads": slots, "slots": slots, "free_slots": slots, "cpus": cpus}
        self._program = load_with_btf(context, "ledger", sizes)
        self._threads, self._held = ThreadSlots(self._program, slots), self._program.map(maps.HELD)
        for function in ("on_switch", "on_waking", "on_first_wakeup", "on_exec"):
            self._program.attach(function)
        self._waits: BpfWaits | None = None
        try:
            self._waits = BpfWaits(context, self._program, table)
            self._program.attach("on_tcp_read")
        except Unavailable as error:
            self._waits, self.limit = None, Unavailable(f"waits are not followed: {error.reason}", error.enable)
        self._sleepers: list[Sleeper] = []
        self._program.iterate("seed")
        self._has_queue_times = bool(self._program.map(maps.HAS_QUEUE_TIMES).get(0))
        self._program.set_attached("on_wakeup", not self._has_queue_times)
        table.scan(self._host)
        self._totals: dict[int, tuple[int, tuple[int, ...]]] = {}
        """For each thread: when BPF first saw it, and its total time in each state."""
        self._read_ns = self._events_dropped = self._throttle_check_until_ns = self._exits_checked_ns = 0
        self._missed_at = self._program.map(maps.MISSED_AT)
        self._cpu_check_until_ns = time.monotonic_ns() + FIRST_CPU_CHECK_NS
        self._cpus = [cpu for cpu in interruptible_cpus(context) if cpu < os.sysconf("SC_NPROCESSORS_CONF")]

    def read(self) -> Activity:
        self._repair_missed_switches()
        previous_ns, now_ns = self._read_ns, time.monotonic_ns()
        self._read_ns, late_ns, dormant_ns = now_ns, previous_ns - LATE_NS, now_ns - DORMANT_NS
        if self._waits:
            self._waits.begin(now_ns)
        activity, self._sleepers, dormant = Activity(), [], []
        changed: dict[int, Stat] = {}
        entries = self._threads.read()
        if now_ns - self._exits_checked_ns > EXIT_CHECK_NS:
            entries = self._without_missed_exits(entries)
        for entry in entries:
            tid, since_ns, state, pid = entry.tid, entry.since_ns, entry.state, entry.tgid
            if ON_DISK <= state <= ASLEEP:
                if since_ns < now_ns:
                    wait_ns = now_ns - (since_ns if since_ns > previous_ns else previous_ns)  # faster than max()
                    self._sleepers.append((tid, pid, state, entry.spot, wait_ns))
                if state == ASLEEP and since_ns < late_ns:
                    if since_ns < dormant_ns and tid != pid:
                        dormant.append((tid, since_ns))
                    continue
            is_new = self._add_times(tid, entry, activity)
            if state == DEAD:
                self._forget(tid)
            has_changed = (is_new and tid == pid) or state == DEAD or entry.exec_ns > late_ns
            if (has_changed or pid not in self._table.by_pid) and (tid == pid or pid not in changed):
                changed[pid] = Stat(c_text(entry.comm), entry.parent_tgid, exited=True)
        self._update_table(changed)
        self._evict_idle(dormant)
        for pair, wait_ns in self._held.items(drain=True):
            activity.held.setdefault(pair.waiter_tid, {})[pair.holder_tgid] = wait_ns / 1e9
        dropped = self._program.dropped()
        if dropped != self._events_dropped:
            self._events_dropped = dropped
            self._table.scan(self._host)
        self.dropped = dropped + (self._waits.dropped if self._waits else 0)
        return activity

    def _repair_missed_switches(self) -> None:
        if missed_ns := self._missed_at.get(0):
            self._cpu_check_until_ns = missed_ns + CPU_CHECK_NS
        if time.monotonic_ns() < self._cpu_check_until_ns:
            kernel.run_on_cpus(self._program.functions["check_cpu"], self._cpus)

    def _without_missed_exits(self, entries: list[maps.Thread]) -> list[maps.Thread]:
        """Forgets the threads that still seem asleep though their process is gone, and returns the others."""
        self._exits_checked_ns = self._read_ns
        present, kept = set(self._host.numbered("/proc")), []
        for entry in entries:
            if entry.state == ASLEEP and entry.tgid not in present and entry.since_ns < self._read_ns - DORMANT_NS:
                self._forget(entry.tid)
                self._table.mark_dead(entry.tgid)
            else:
                kept.append(entry)
        return kept

    def _add_times(self, tid: int, entry: maps.Thread, activity: Activity) -> bool:
        """Adds what a thread did since the last read to `activity`, and returns whether the thread is new."""
        totals = [entry.running_ns, entry.queued_ns, entry.throttled_ns, entry.on_disk_ns, entry.on_memory_ns]
        if entry.state < ASLEEP and entry.since_ns < self._read_ns:
            totals[entry.state] += self._read_ns - entry.since_ns
        first_seen_ns, before = self._totals.get(tid, _UNSEEN)
        if is_new := first_seen_ns != entry.first_seen_ns:
            before = _NO_TIME
        # A wait that was counted while it lasted may fall under another state when it ends.
        after = tuple(map(max, totals, before))
        self._totals[tid] = entry.first_seen_ns, after
        if after != before:
            ran, queued, throttled, on_disk, on_memory = map(sub, after, before)
            activity.threads[tid] = ThreadTime(
                entry.tgid, entry.cpu, ran / 1e9, queued / 1e9, throttled / 1e9, on_disk / 1e9, on_memory / 1e9
            )
        return is_new

    def _evict_idle(self, dormant: list[tuple[int, int]]) -> None:
        """Evicts the threads of idle pools from the map. `dormant` has thread ids, and when each fell asleep."""
        before_ns = self._read_ns - (DORMANT_NS if len(dormant) > MAX_DORMANT else IDLE_AFTER_NS)
        idle = [(tid, since_ns) for tid, since_ns in dormant if since_ns < before_ns]
        wakers = self._waits.wakers() if idle and self._waits else ()
        for tid, since_ns in idle:
            if tid not in wakers and self._threads.get(tid).since_ns == since_ns:
                self._forget(tid)

    def _forget(self, tid: int) -> None:
        self._threads.delete(tid)
        self._totals.pop(tid, None)
        if self._waits:
            self._waits.forget(tid)

    def _update_table(self, changed: dict[int, Stat]) -> None:
        """Updates the process table. `changed` holds what BPF knows of each process, for one that is already gone."""
        stats = {}
        for pid, traced in changed.items():
            stat, known = read_stat(self._host, pid), self._table.by_pid.get(pid)
            if stat:
                stats[pid] = stat._replace(parent=traced.parent)  # it may have been orphaned since
            else:
                stats[pid] = known.stat._replace(exited=True) if known else traced
        self._table.add(stats)

    def explain(self, activity: Activity, jobs: Sequence[Mapping[int, Process]], span_s: float) -> None:
        pids = {pid for processes in jobs for pid in processes}
        if self._has_queue_times:
            if any(thread.quota_s and thread.pid in pids for thread in activity.threads.values()):
                self._throttle_check_until_ns = self._read_ns + THROTTLE_CHECK_NS
            self._program.set_attached("on_wakeup", self._read_ns < self._throttle_check_until_ns)
        if self._waits:
            self._waits.read(activity, self._sleepers if span_s else (), pids)

    def off_cpu_stacks(self, described: Container[int]) -> tuple[Stack, ...] | None:
        return self._waits.stacks(described) if self._waits else None

    def close(self) -> None:
        self._threads.close()
        self._program.close()
