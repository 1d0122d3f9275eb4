"""Reads the maps of `ledger.bpf.c`. A new thread in them is also how we learn of a new process."""

import time
from collections.abc import Collection

from stallwatch.cpulist import parse_cpulist
from stallwatch.probes.bpf.loader import load_with_btf
from stallwatch.probes.bpf.program import c_text
from stallwatch.probes.host import to_int
from stallwatch.probes.jobs.activity import Activity, ThreadTime
from stallwatch.probes.jobs.processes import ProcessTable, Stat, read_stat
from stallwatch.probes.probe import Context

ASLEEP, DEAD = 5, 6
MIN_THREADS = 16384
MAX_CPUS = 1023
# An event can be booked a little after the time that it carries.
LATE_NS = 20_000_000


class BpfThreads:
    source = "sched_switch"
    dropped = 0

    def __init__(self, context: Context, table: ProcessTable) -> None:
        self._host, self._table = context.host, table
        threads_now = to_int((self._host.text("/proc/loadavg") or "").partition("/")[2]) or 0
        cpus = 1 + max(parse_cpulist(self._host.text("/sys/devices/system/cpu/possible") or ""), default=MAX_CPUS)
        sizes = {"threads": max(MIN_THREADS, 256 * cpus, 2 * threads_now), "held": max(4096, 128 * cpus), "cpus": cpus}
        self._program = load_with_btf(context, "ledger", sizes)
        self._threads = self._program.map("threads", "I", "QII5QQII16s24x")
        self._held = self._program.map("held", "II", "Q")
        for function in ("on_switch", "on_runtime", "on_wakeup", "on_first_wakeup", "on_exec"):
            self._program.attach(function)
        self._program.iterate("seed")
        table.scan(self._host)
        self._totals: dict[int, tuple[int, list[int]]] = {}
        self._read_ns = 0

    def read(self) -> Activity:
        previous_ns, now_ns = self._read_ns, time.monotonic_ns()
        self._read_ns = now_ns
        activity = Activity()
        changed: dict[int, Stat] = {}
        for (tid,), entry in self._threads.items():
            if entry[1] == ASLEEP and entry[0] < previous_ns - LATE_NS:
                continue
            since_ns, state, pid, *totals, first_seen_ns, cpu, parent, comm = entry
            if state < ASLEEP:
                totals[state] += max(0, now_ns - since_ns)
            seen_ns, before = self._totals.get(tid, (0, []))
            is_new = seen_ns != first_seen_ns
            if is_new:
                before = [0] * ASLEEP
            # A wait that was counted while it lasted may be booked under another state when it ends.
            totals = list(map(max, totals, before))
            self._totals[tid] = (first_seen_ns, totals)
            if totals != before:
                activity.threads[tid] = ThreadTime(
                    pid, cpu, *((a - b) / 1e9 for a, b in zip(totals, before, strict=True))
                )
            if state == DEAD:
                self._threads.delete(tid)
                del self._totals[tid]
            news = (is_new and tid == pid) or state == DEAD or pid not in self._table.by_pid
            if news and (tid == pid or pid not in changed):
                changed[pid] = Stat(c_text(comm), parent, exited=True)
        self._learn(changed)
        for (waiter, holder), (wait_ns,) in self._held.items(drain=True):
            activity.held.setdefault(waiter, {})[holder] = wait_ns / 1e9
        dropped = self._program.dropped()
        if dropped != self.dropped:
            self.dropped = dropped
            self._table.scan(self._host)
        return activity

    def _learn(self, changed: dict[int, Stat]) -> None:
        """`changed` holds what BPF knows of each process, which serves for one that is already gone."""
        stats = {}
        for pid, traced in changed.items():
            stat, known = read_stat(self._host, pid), self._table.by_pid.get(pid)
            if stat:
                stats[pid] = stat._replace(parent=traced.parent)  # it may have been orphaned since
            else:
                stats[pid] = known.stat._replace(exited=True) if known else traced
        self._table.add(stats)

    def follow(self, pids: Collection[int]) -> None:
        """Every thread is followed."""

    def close(self) -> None:
        self._program.close()
