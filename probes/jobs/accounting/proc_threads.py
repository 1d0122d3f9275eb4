"""Measures thread times without BPF, from `/proc/PID/task/TID/{schedstat,stat}`."""

from collections.abc import Collection, Container, Mapping, Sequence

from stallwatch.probes.jobs.accounting.sleep_sampler import SleepSampler
from stallwatch.probes.jobs.activity import Activity, ThreadTime
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.table import Process, ProcessTable, parse_stat

TICKS_PER_S = 100  # USER_HZ
# An idle process is read again after this many reads, or at once when a job's thread has waited for a CPU for longer
# than NOTABLE_WAIT_S.
IDLE_EVERY_READS = 3
NOTABLE_WAIT_S = 0.02


class ProcThreads:
    """Implements `ThreadSource` with `/proc`.

    Only the threads of jobs are measured one by one, and what they sleep on is only sampled.
    """

    source = "/proc/PID/schedstat"
    dropped = 0

    def __init__(self, context: Context, table: ProcessTable) -> None:
        self._context, self._table = context, table
        self._followed: dict[int, dict[int, tuple[int, int]]] = {}
        self._cpu_ticks: dict[int, tuple[int, int]] = {}
        self._busy: set[int] = set()
        self._reads = 0
        self._sleep_sampler = SleepSampler(context.host)

    def read(self) -> Activity:
        host, table = self._context.host, self._table
        self._reads += 1
        for pid in sorted(table.scan(host)):
            process = table.by_pid[pid]
            if process.alive and process.parent and process.parent.pid in self._followed:
                self._followed[pid] = {}  # born since the last read, so all its time is new
        activity = Activity(measured=set(self._followed))
        for pid, before in self._followed.items():
            now = self._followed[pid] = self._schedstats(pid)
            if not now:
                table.refresh(host, pid)
            for tid, (running_ns, wait_ns) in now.items():
                ran_ns, waited_ns = before.get(tid, (0, 0))
                if running_ns >= ran_ns and wait_ns >= waited_ns and running_ns + wait_ns > ran_ns + waited_ns:
                    stat = parse_stat(host.text(f"/proc/{pid}/task/{tid}/stat"))
                    times = (running_ns - ran_ns) / 1e9, (wait_ns - waited_ns) / 1e9
                    activity.threads[tid] = ThreadTime(pid, stat.cpu if stat else None, *times)
        waiting = any(thread.cpu_wait_s > NOTABLE_WAIT_S for thread in activity.threads.values())
        self._read_others(activity, everyone=waiting or self._reads <= 2 or not host.live)
        return activity

    def explain(self, activity: Activity, jobs: Sequence[Mapping[int, Process]], span_s: float) -> None:
        alive = {pid: process for processes in jobs for pid, process in processes.items() if process.alive}
        live = self._context.host.live
        self._follow(alive if live else list(self._table.by_pid))  # in a tree, any may be a job in the next snapshot
        if live:
            self._sleep_sampler.explain(activity, alive, span_s)

    def _follow(self, pids: Collection[int]) -> None:
        followed = {pid: self._followed.get(pid) or self._schedstats(pid) for pid in pids}
        self._followed = {pid: threads for pid, threads in followed.items() if threads}

    def off_cpu_stacks(self, described: Container[int]) -> None:
        return None

    def close(self) -> None:
        self._sleep_sampler.close()

    def _schedstats(self, pid: int) -> dict[int, tuple[int, int]]:
        """Returns the nanoseconds that each thread of a process has run and has waited for a CPU."""
        host = self._context.host
        paths = {tid: f"/proc/{pid}/task/{tid}/schedstat" for tid in host.numbered(f"/proc/{pid}/task")}
        rows = {
            tid: (host.text(path) or "").split() for tid, path in (paths or {pid: f"/proc/{pid}/schedstat"}).items()
        }
        times = {
            tid: (int(row[0]), int(row[1])) for tid, row in rows.items() if len(row) > 1 and "".join(row).isdecimal()
        }
        return times if any(map(any, times.values())) else {}  # a kernel that does not count prints zeros

    def _read_others(self, activity: Activity, *, everyone: bool) -> None:
        """Adds the CPU time of processes outside of jobs: enough to find the busiest, and who holds a CPU."""
        last, busy = self._cpu_ticks, set()
        self._cpu_ticks = {}
        for pid in self._table.by_pid.keys() - self._followed.keys():
            if pid in last and not (everyone or pid in self._busy or (pid + self._reads) % IDLE_EVERY_READS == 0):
                self._cpu_ticks[pid] = last[pid]
            elif (process := self._table.refresh(self._context.host, pid)) and process.alive:
                stat = process.stat
                self._cpu_ticks[pid] = (self._reads, stat.cpu_ticks)
                if pid not in last:
                    busy.add(pid)
                elif (ticks := stat.cpu_ticks - last[pid][1]) > 0:
                    busy.add(pid)
                    running_s = ticks / TICKS_PER_S / (self._reads - last[pid][0])
                    activity.threads[pid] = ThreadTime(pid, stat.cpu, running_s)
        self._busy = busy
