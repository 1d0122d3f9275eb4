"""Samples `/proc/PID/task/TID/{wchan,syscall}` to tell what threads sleep on where there is no BPF.

It also guesses which thread they wait for, which `/proc` does not tell.
"""

import random
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Mapping

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.activity import Activity, WaitCause, WaitTotal
from stallwatch.probes.jobs.reasons import classify_wait
from stallwatch.probes.processes.table import Process, with_descendants

SAMPLES_PER_S = 40
MAX_WATCHED = 16
AWAKE_SHARE = 0.97  # a thread that is runnable for more of the tick is not sampled
WRITER_READS = 10  # a process counts as a writer for this many reads after its last write
# A data loader that a training loop waits for is never ahead, so it is runnable for at least this share of the time.
SATURATED_SHARE = 0.75
_POLLING = ("poll", "select")


def sample_sleep(host: Host, pid: int, tid: int) -> WaitCause | None:
    """Returns what a thread sleeps on right now, or None if it runs or the kernel does not tell."""
    wchan = host.text(f"/proc/{pid}/task/{tid}/wchan")
    if not wchan or wchan == "0":
        return None
    if any(word in wchan for word in _POLLING):
        # Older Pythons sleep in a select() with no descriptors.
        call = (host.text(f"/proc/{pid}/task/{tid}/syscall") or "").split()
        return WaitCause("sleep" if call[1:2] == ["0x0"] else "thread")
    found = classify_wait((wchan,))
    return WaitCause(found.reason, system=found.system, on_lock="futex" in wchan)


class SleepSampler:
    """Samples the main threads of jobs many times a second, on a thread of its own."""

    def __init__(self, host: Host) -> None:
        self._host, self._lock, self._closed = host, threading.Lock(), threading.Event()
        self._watched: list[int] = []
        self._writes: dict[int, tuple[int, int]] = {}
        self._seen: defaultdict[int, Counter[WaitCause]] = defaultdict(Counter)
        self._thread: threading.Thread | None = None

    def explain(self, activity: Activity, processes: Mapping[int, Process], span_s: float) -> None:
        """Splits the time that each main thread slept by its samples, and chooses the threads to sample next."""
        with self._lock:
            seen, self._seen = self._seen, defaultdict(Counter)
        working = {thread.pid for thread in activity.threads.values()} & processes.keys()
        writers = self._writers(working if seen else ())
        for pid in seen.keys() & processes.keys():
            thread, causes = activity.threads.get(pid), seen[pid]
            asleep_s = max(0.0, span_s - (thread.runnable_s if thread else 0.0))
            for cause, times in causes.items():
                activity.add_wait(pid, cause, asleep_s * times / causes.total(), times if thread else 0)
            _guess_wakers(activity, processes[pid], writers, span_s)
        above = {parent.pid for pid in working for parent in processes[pid].ancestors()} & processes.keys()
        awake = {tid for tid, thread in activity.threads.items() if thread.runnable_s > AWAKE_SHARE * span_s}
        self._watch(sorted((working | above or processes.keys()) - awake)[:MAX_WATCHED])

    def _writers(self, pids: Collection[int]) -> set[int]:
        """Returns the processes that have written lately, as a data loader does to hand over a batch."""
        before, self._writes = self._writes, {}
        for pid in pids:
            calls = self._host.table(f"/proc/{pid}/io").get("syscw", 0)
            last_calls, quiet_reads = before.get(pid, (0, WRITER_READS))
            if calls == last_calls:
                self._writes[pid] = calls, quiet_reads + 1
            else:  # on the first read, the writes may be old
                self._writes[pid] = calls, 0 if pid in before else WRITER_READS - 1
        return {pid for pid, (_, quiet_reads) in self._writes.items() if quiet_reads < WRITER_READS}

    def _watch(self, pids: list[int]) -> None:
        with self._lock:
            self._watched = pids
            if pids and self._thread is None:
                self._thread = threading.Thread(target=self._work, name="sleep sampler", daemon=True)
                self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def _work(self) -> None:
        # The pauses are random, so that the samples do not fall into step with a loop.
        while not self._closed.wait(random.uniform(0.5, 1.5) / SAMPLES_PER_S):
            causes = [(pid, sample_sleep(self._host, pid, pid)) for pid in self._watched]
            with self._lock:
                if not self._watched:
                    self._thread = None
                    return
                for tid, cause in causes:
                    if cause:
                        self._seen[tid][cause] += 1


def _guess_wakers(activity: Activity, process: Process, writers: Container[int], span_s: float) -> None:
    """Attributes a main thread's waits for another thread to the saturated threads of its process or descendants."""
    tid = process.pid
    waits = activity.waits.get(tid, {})
    below = with_descendants([process])
    others = {other: one for other, one in activity.threads.items() if one.pid in below and other != tid}
    busy = [other for other, one in others.items() if one.runnable_s >= SATURATED_SHARE * span_s]
    chosen = [other for other in busy if others[other].pid != process.pid and others[other].pid in writers]
    chosen = chosen or [other for other in busy if others[other].pid == process.pid]
    # It also waits for threads of its own process that work only at times, as PyTorch's backward pass does.
    siblings_s = sum(one.running_s for other, one in others.items() if one.pid == process.pid and other not in busy)
    for cause in [cause for cause in waits if chosen and cause.reason == "thread"]:
        waited = waits[cause]
        waits[cause] = WaitTotal(min(siblings_s, waited.wait_s) if cause.on_lock else 0.0)
        part = WaitTotal((waited.wait_s - waits[cause].wait_s) / len(chosen), waited.ended)
        for other in chosen:
            activity.add_wait(tid, cause._replace(waker_pid=others[other].pid, waker_tid=other), *part)
