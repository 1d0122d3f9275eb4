"""Reads the maps of `ledger.bpf.c`. A new thread in them is also how we learn of a new process."""

import struct
import time
from collections.abc import Mapping, Sequence
from typing import Any

from stallwatch.cpulist import parse_cpulist
from stallwatch.probes.bpf.loader import load_with_btf
from stallwatch.probes.bpf.program import c_text
from stallwatch.probes.host import to_int
from stallwatch.probes.jobs.activity import Activity, ThreadTime
from stallwatch.probes.jobs.bpf_waits import ASLEEP, ON_DISK, BpfWaits, Sleeper, Spot
from stallwatch.probes.jobs.processes import Process, ProcessTable, Stat, read_stat
from stallwatch.probes.probe import Context, Unavailable

DEAD = 6
MIN_THREADS = 16384
MAX_CPUS = 1023
# An event can be booked a little after the time that it carries.
LATE_NS = 20_000_000
# A thread that has slept for longer is one of an idle pool, unless it is a main thread.
IDLE_AFTER_NS = 60 * 10**9
_SPOT = struct.Struct("=5Q")


class BpfThreads:
    source = "sched_switch"
    dropped = 0
    limit: Unavailable | None = None

    def __init__(self, context: Context, table: ProcessTable) -> None:
        self._host, self._table = context.host, table
        threads_now = to_int((self._host.text("/proc/loadavg") or "").partition("/")[2]) or 0
        cpus = 1 + max(parse_cpulist(self._host.text("/sys/devices/system/cpu/possible") or ""), default=MAX_CPUS)
        sizes = {"threads": max(MIN_THREADS, 256 * cpus, 2 * threads_now), "held": max(4096, 128 * cpus), "cpus": cpus}
        self._program = load_with_btf(context, "ledger", sizes)
        self._threads = self._program.map("threads", "I", "QII5QQIIQ16s24x40s40x")
        self._held = self._program.map("held", "II", "Q")
        for function in ("on_switch", "on_runtime", "on_wakeup", "on_first_wakeup", "on_exec"):
            self._program.attach(function)
        self._waits: BpfWaits | None = None
        try:
            self._waits = BpfWaits(context, self._program, table)
            self._program.attach("on_waking")
            self._program.attach("on_tcp_read")
        except Unavailable as why:
            self._waits, self.limit = None, Unavailable(f"waits are not followed: {why.reason}", why.enable)
        self._sleepers: list[tuple[int, tuple[Any, ...]]] = []
        self._program.iterate("seed")
        table.scan(self._host)
        self._totals: dict[int, tuple[int, list[int]]] = {}
        self._previous_ns = self._read_ns = self._events_dropped = 0

    def read(self) -> Activity:
        previous_ns, now_ns = self._read_ns, time.monotonic_ns()
        self._previous_ns, self._read_ns = previous_ns, now_ns
        if self._waits:
            self._waits.begin(now_ns)
        activity, self._sleepers = Activity(), []
        changed: dict[int, Stat] = {}
        for (tid,), entry in self._threads.items():
            if ON_DISK <= entry[1] <= ASLEEP and (entry[0] > now_ns - IDLE_AFTER_NS or tid == entry[2]):
                self._sleepers.append((tid, entry))
            if entry[1] == ASLEEP and entry[0] < previous_ns - LATE_NS:
                continue
            since_ns, state, pid, *totals, first_seen_ns, cpu, parent, exec_ns, comm, _ = entry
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
            news = (
                (is_new and tid == pid)
                or state == DEAD
                or exec_ns > previous_ns - LATE_NS
                or pid not in self._table.by_pid
            )
            if news and (tid == pid or pid not in changed):
                changed[pid] = Stat(c_text(comm), parent, exited=True)
        self._learn(changed)
        for (waiter, holder), (wait_ns,) in self._held.items(drain=True):
            activity.held.setdefault(waiter, {})[holder] = wait_ns / 1e9
        dropped = self._program.dropped()
        if dropped != self._events_dropped:
            self._events_dropped = dropped
            self._table.scan(self._host)
        self.dropped = dropped + (self._waits.dropped if self._waits else 0)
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

    def explain(self, activity: Activity, jobs: Sequence[Mapping[int, Process]], span_s: float) -> None:
        if self._waits is None:
            return
        self._waits.follow()
        pids = {pid for processes in jobs for pid in processes}
        sleepers = {
            tid: Sleeper(pid, state, Spot(*_SPOT.unpack(spot)), self._read_ns - max(since_ns, self._previous_ns))
            for tid, (since_ns, state, pid, *_, spot) in self._sleepers
            if pid in pids and since_ns < self._read_ns and span_s
        }
        self._waits.read(activity, sleepers, pids)

    def close(self) -> None:
        self._program.close()
