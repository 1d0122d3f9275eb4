"""Takes a snapshot of a job's ranks: every Python thread, the processes below each rank, and what they have used.

It only reads `/proc`, and neither stops nor signals the job. A read may block for ever, so it runs on its own thread.
"""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from stallwatch.probes.hangs.python_threads import LineTables, Memory, PythonStack, PythonThreads
from stallwatch.probes.hangs.waits import Wait, WaitReader, asleep_s, parse_call
from stallwatch.probes.host import to_int
from stallwatch.probes.jobs.environment.process import RankProcess
from stallwatch.probes.pacing import spread
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.cgroups import Hierarchies
from stallwatch.probes.processes.table import Image, Stat, is_dumping_core, parse_stat, read_stat, status_field
from stallwatch.probes.sandbox.isolation import leave_descriptors
from stallwatch.probes.symbols.cache import SymbolCache
from stallwatch.probes.symbols.interpreters import Layout
from stallwatch.samples import Rank, RankSnapshot, ThreadState

MAX_PROCESSES, MAX_HELPERS, MAX_THREADS, MAX_PYTHON_THREADS = 2048, 64, 1024, 64
PLAIN_THREADS_READ = 32
TICKS_PER_S = 100
GLOO_WORKER = "pt_gloo_runloop"
NO_ACCESS = "its threads may not be read, which takes root or kernel.yama.ptrace_scope = 0"
_NO_STACK = PythonStack((), None)
_EXITING = re.compile(r"_shutdown \([^/]*/threading\.py:|_exit_function \(multiprocessing/util\.py:")
_THREADING = re.compile(r"/(threading|thread)\.py:")


class Snapshot(NamedTuple):
    """Holds one look at a job."""

    ranks: tuple[RankSnapshot, ...]
    span_s: float | None
    spans_nodes: bool | None
    reason: str | None


@dataclass
class _Process:
    """Holds what was read of one process."""

    threads: list[ThreadState] = field(default_factory=list)
    native_threads: int = 0
    in_gloo: bool = False
    native_s: float = 0.0
    reaped_s: float = 0.0
    io_bytes: int = 0
    grown_bytes: int = 0


def _state(stat_text: str) -> str:
    return stat_text.rpartition(")")[2][1:2]


def _thread_name(name: str, process_name: str, frames: Sequence[str], *, is_main: bool) -> str:
    """Names a thread. Before Python 3.14 the kernel does not know its name, so the function that it runs stands in."""
    if is_main or name != process_name:
        return name
    return next((frame.partition(" (")[0] for frame in frames if not _THREADING.search(frame)), name)


def _is_exiting(thread: ThreadState) -> bool:
    return thread.tid == thread.pid and any(map(_EXITING.match, thread.frames))


def _training_thread(pid: int, stacks: Mapping[int, PythonStack]) -> int:
    """Returns the main thread, unless that runs none of the job's own code and another does, as under Ray."""
    with_own_code = [tid for tid, stack in stacks.items() if stack.own is not None]
    return pid if pid in with_own_code or len(with_own_code) != 1 else with_own_code[0]


class JobReader:
    """Takes successive snapshots of one job, and turns the counters in them into differences."""

    def __init__(self, context: Context, *, of_server: bool = False, reads_all_threads: bool = True) -> None:
        """Any thread of a server may be its engine, so each one in its own code is asked how long it has slept.

        A job with no known steps or collectives is looked at for as long as it runs. Without `reads_all_threads`, later
        snapshots take turns among the native threads that showed nothing.
        """
        self._of_server, self._reads_all_threads = of_server, reads_all_threads
        self._plain: set[int] = set()
        """The native threads that were neither gloo's nor blocked in the kernel, when they were last read."""
        self._plain_before: set[int] = set()
        self._snapshots = 0
        self._host, self._symbols = context.host, context.shared(SymbolCache)
        self._before: dict[object, float] = {}
        self._now: dict[object, float] = {}
        self._taken_at: float | None = None
        self._layouts: Mapping[Image, tuple[int, ...]] = {}
        self._steppers: Mapping[int, int] = {}
        self._reason: str | None = None

    def start(self, ranks: Sequence[Rank], pids: Sequence[int], steppers: Mapping[int, int]) -> Future[Snapshot]:
        """Starts to take a snapshot. `pids` are the job's processes, and `steppers` has a thread for each rank."""
        future: Future[Snapshot] = Future()
        self._steppers = dict(steppers)

        def work() -> None:
            leave_descriptors()
            try:
                future.set_result(self._take(ranks, pids))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, name="snapshot", daemon=True).start()
        return future

    def _take(self, ranks: Sequence[Rank], pids: Sequence[int]) -> Snapshot:
        now, host, self._tables = time.monotonic(), self._host, LineTables()
        self._hierarchies = Hierarchies(host)
        self._plain_before, self._plain, self._snapshots = self._plain, set(), self._snapshots + 1
        self._before, self._now, self._layouts, self._reason = self._now, {}, self._symbols.layouts, None
        span_s, self._taken_at = None if self._taken_at is None else round(now - self._taken_at, 3), now
        of_ranks = {rank.pid for rank in ranks}
        stats = {pid: stat for pid in (*of_ranks, *pids[:MAX_PROCESSES]) if (stat := read_stat(host, pid))}
        children: defaultdict[int, list[int]] = defaultdict(list)
        for pid in sorted(stats.keys() - of_ranks):
            children[stats[pid].parent].append(pid)
        alive = [rank for rank in ranks if rank.pid in stats and not stats[rank.pid].exited]
        taken = tuple(filter(None, (self._rank(rank, stats, children) for rank in alive)))
        spans_nodes = RankProcess(host, alive[-1].pid).nodes(len(alive))[0] if alive else None
        return Snapshot(taken, span_s, spans_nodes, self._reason)

    def _rank(self, rank: Rank, stats: Mapping[int, Stat], children: Mapping[int, list[int]]) -> RankSnapshot | None:
        own, below = (
            self._process(rank.pid, stats[rank.pid], self._steppers.get(rank.pid, rank.pid)),
            list(children.get(rank.pid, ())),
        )
        if not own.threads:
            return None
        for pid in below:
            below += children.get(pid, ()) if len(below) < MAX_HELPERS else ()
        helpers = [self._process(pid, stats[pid], None) for pid in below[:MAX_HELPERS]]
        return RankSnapshot(
            pid=rank.pid,
            rank=rank.rank,
            threads=(
                *own.threads,
                *(thread for helper in helpers for thread in helper.threads),
                *self._zombies(rank.pid, stats),
            ),
            native_threads=own.native_threads,
            in_gloo=own.in_gloo,
            is_exiting=self._steppers.get(rank.pid) == rank.pid and any(map(_is_exiting, own.threads)),
            has_accelerator=bool(rank.accelerators),
            native_s=round(own.native_s, 3),
            helpers_s=round(own.reaped_s + sum(helper.native_s + helper.reaped_s for helper in helpers), 3),
            io_bytes=sum(one.io_bytes for one in (own, *helpers)),
            grown_bytes=sum(one.grown_bytes for one in (own, *helpers)),
        )

    def _zombies(self, pid: int, known: Mapping[int, Stat]) -> list[ThreadState]:
        """Returns a rank's children that have died and were not waited for. They no longer count as part of its job."""
        listed = (self._host.text(f"/proc/{pid}/task/{pid}/children") or "").split()[:MAX_HELPERS]
        stats = ((child, read_stat(self._host, child)) for child in map(int, listed) if child not in known)
        return [
            ThreadState(pid=one, tid=one, name=stat.name, doing="dead") for one, stat in stats if stat and stat.exited
        ]

    def _change(self, key: object, value: float) -> float:
        """Returns how much a counter has risen. One that is new began at 0, unless this is the first snapshot."""
        self._now[key] = value
        return max(0.0, value - self._before.get(key, 0.0)) if self._before else 0.0

    def _io_bytes(self, folder: str) -> int:
        counts = self._host.numbers(f"{folder}/io", "rchar", "wchar")
        return int(self._change((folder, "io"), counts.get("rchar", 0) + counts.get("wchar", 0)))

    def _process(self, pid: int, stat: Stat, driver: int | None) -> _Process:
        """Reads a rank, whose `driver` thread makes its steps, or else only the main thread of a helper."""
        folder, found = f"/proc/{pid}", _Process()
        if stat.exited:
            return _Process([ThreadState(pid=pid, tid=pid, name=stat.name, doing="dead")])
        status = self._host.text(f"{folder}/status")
        if is_dumping_core(status):  # what it writes is no progress
            return _Process([ThreadState(pid=pid, tid=pid, name=stat.name, doing="dead", target="its core dump")])
        try:
            with closing(Memory(pid)) as memory:
                self._read_threads(found, pid, stat, status, driver, memory)
        except PermissionError:
            self._reason = NO_ACCESS
        except OSError:  # it has ended
            return found
        reaped = (self._host.text(f"{folder}/stat") or "").rpartition(")")[2].split()[13:15]
        found.reaped_s = self._change((pid, "reaped"), sum(map(int, reaped)) / TICKS_PER_S)
        whole_s = self._change((pid, "cpu"), stat.cpu_ticks / TICKS_PER_S)
        found.native_s = max(0.0, whole_s - sum(thread.running_s for thread in found.threads if thread.frames))
        found.io_bytes = self._io_bytes(folder)
        found.grown_bytes = int(self._change((pid, "rss"), (stat.rss_pages or 0) * self._host.page_bytes()))
        return found

    def _read_threads(
        self, found: _Process, pid: int, stat: Stat, status: str | None, driver: int | None, memory: Memory
    ) -> None:
        host, task = self._host, f"/proc/{pid}/task"
        runtime, *layout = (self._layouts.get(stat.image) if stat.image else None) or (0,)
        python = PythonThreads(memory, runtime, Layout(*layout), self._tables, only_main=not driver) if layout else None
        tids = host.numbered(task)[:MAX_THREADS] if driver else [pid]
        is_contained = len(status_field(status, "NSpid").split()) > 1
        outer = {self._inner_tid(f"{task}/{tid}") if is_contained else tid: tid for tid in tids}
        stacks = {outer[tid]: stack for tid, stack in python.stacks.items() if tid in outer} if python else {}
        first = driver if driver in stacks and driver != pid else _training_thread(pid, stacks) if driver else pid
        waits, is_frozen = WaitReader(host, pid, memory), bool(driver) and self._is_frozen(pid)
        skipped = self._skipped([tid for tid in tids if tid != first and tid not in stacks])
        found.native_threads += len(skipped)
        for tid in sorted((tid for tid in tids if tid not in skipped), key=lambda tid: tid != first):
            folder, stack = f"{task}/{tid}", stacks.get(tid, _NO_STACK)
            text = host.text(f"{folder}/stat") or ""
            if not (own := parse_stat(text)):
                continue
            state = _state(text)
            is_shown = tid == first or ((stack.frames or state == "D") and len(found.threads) < MAX_PYTHON_THREADS)
            call = parse_call(host.text(f"{folder}/syscall")) if is_shown or own.name == GLOO_WORKER else None
            # A worker of gloo waits for work with no timeout, and for its peers with one.
            found.in_gloo |= own.name == GLOO_WORKER and bool(call and call.has_timeout)
            if not is_shown:
                found.native_threads += 1
                if own.name != GLOO_WORKER:
                    self._plain.add(tid)
                continue
            if is_frozen or state in "Tt":
                wait = Wait("debugger") if state == "t" else Wait("stopped", "frozen by its cgroup" * is_frozen)
            elif call is None:
                wait = Wait("running" if state == "R" else "unknown")
            elif python and python.is_gil(call.futex):
                wait = Wait("gil", holder=outer.get(python.gil_holder))
            else:
                wait = waits.explain(call, stack.frames, is_uninterruptible=state == "D")
            is_timed = stack.own is not None if self._of_server else tid == first
            running_ns, _, turns = map(int, (host.text(f"{folder}/schedstat") or "0 0 0").split())
            found.threads.append(
                ThreadState(
                    pid=pid,
                    tid=tid,
                    name=_thread_name(own.name, stat.name, stack.frames, is_main=tid == pid),
                    **wait._asdict(),
                    kernel=(host.text(f"{folder}/wchan") or "").strip("0") if state == "D" else "",
                    frames=stack.frames,
                    own=stack.own,
                    asleep_s=asleep_s(host, folder, own.cpu or 0) if driver and is_timed and call else None,
                    running_s=round(self._change((tid, "running"), running_ns / 1e9), 4),
                    wakeups=int(self._change((tid, "turns"), turns)),
                    io_bytes=self._io_bytes(folder) if tid == first else 0,
                )
            )

    def _skipped(self, native_tids: Sequence[int]) -> set[int]:
        """Returns the native threads whose turn it is not."""
        plain = [tid for tid in native_tids if tid in self._plain_before]
        if self._reads_all_threads or len(plain) <= PLAIN_THREADS_READ:
            return set()
        skipped = set(plain).difference(spread(plain, PLAIN_THREADS_READ, self._snapshots))
        self._plain |= skipped
        return skipped

    def _inner_tid(self, folder: str) -> int | None:
        """Returns a thread's id in its own PID namespace."""
        return to_int(status_field(self._host.text(f"{folder}/status"), "NSpid").rpartition("\t")[2])

    def _is_frozen(self, pid: int) -> bool:
        cgroup = self._hierarchies.of_process(self._host, pid, "freezer")
        folder = cgroup.folder if cgroup else ""
        is_frozen_v1 = self._host.text(f"{folder}/freezer.state") in ("FROZEN", "FREEZING")
        return bool(cgroup) and (is_frozen_v1 or bool(self._host.table(f"{folder}/cgroup.events").get("frozen")))
