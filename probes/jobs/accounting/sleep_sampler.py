"""Without BPF: looks at where sleeping threads are, many times a second, and guesses whom they wait for."""

import random
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Mapping

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.activity import Activity, Cause, Waited
from stallwatch.probes.jobs.reasons import why
from stallwatch.probes.processes.table import Process, with_descendants

PEEKS_PER_S = 40
MAX_WATCHED = 16
AWAKE_SHARE = 0.97
WRITER_READS = 10
# A loader that a loop waits for is never ahead, so it is ready to run for at least this share of the time.
SATURATED_SHARE = 0.75
_POLLING = ("poll", "select")


def peek(host: Host, pid: int, tid: int) -> Cause | None:
    """None while it runs, or if the kernel does not tell."""
    place = host.text(f"/proc/{pid}/task/{tid}/wchan")
    if not place or place == "0":
        return None
    if any(word in place for word in _POLLING):
        # With no descriptor to watch, it is how older Pythons sleep.
        call = (host.text(f"/proc/{pid}/task/{tid}/syscall") or "").split()
        return Cause("sleep" if call[1:2] == ["0x0"] else "thread")
    found = why((place,))
    return Cause(found.reason, system=found.system, on_lock="futex" in place)


class SleepSampler:
    def __init__(self, host: Host) -> None:
        self._host, self._lock, self._over = host, threading.Lock(), threading.Event()
        self._watched: list[int] = []
        self._writes: dict[int, tuple[int, int]] = {}
        self._seen: defaultdict[int, Counter[Cause]] = defaultdict(Counter)
        self._thread: threading.Thread | None = None

    def explain(self, activity: Activity, processes: Mapping[int, Process], span_s: float) -> None:
        """Splits the time that each main thread slept by where it was seen, and chooses whom to watch next."""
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
        """Those that have written to a descriptor lately, as a loader does to hand a batch over."""
        before, self._writes = self._writes, {}
        for pid in pids:
            calls = self._host.table(f"/proc/{pid}/io").get("syscw", 0)
            last_calls, quiet_reads = before.get(pid, (0, WRITER_READS))
            self._writes[pid] = (
                calls,
                quiet_reads + 1 if calls == last_calls else 0 if pid in before else WRITER_READS - 1,
            )
        return {pid for pid, (_, quiet_reads) in self._writes.items() if quiet_reads < WRITER_READS}

    def _watch(self, pids: list[int]) -> None:
        with self._lock:
            self._watched = pids
            if pids and self._thread is None:
                self._thread = threading.Thread(target=self._work, name="peeks", daemon=True)
                self._thread.start()

    def close(self) -> None:
        self._over.set()

    def _work(self) -> None:
        # At uneven moments, so as not to keep step with a loop.
        while not self._over.wait(random.uniform(0.5, 1.5) / PEEKS_PER_S):
            causes = [(pid, peek(self._host, pid, pid)) for pid in self._watched]
            with self._lock:
                if not self._watched:
                    self._thread = None
                    return
                for tid, cause in causes:
                    if cause:
                        self._seen[tid][cause] += 1


def _guess_wakers(activity: Activity, process: Process, writers: Container[int], span_s: float) -> None:
    """Gives a main thread's waits for another to the saturated threads below it."""
    tid = process.pid
    waits = activity.waits.get(tid, {})
    below = with_descendants([process])
    others = {other: one for other, one in activity.threads.items() if one.pid in below and other != tid}
    busy = [other for other, one in others.items() if one.runnable_s >= SATURATED_SHARE * span_s]
    chosen = [other for other in busy if others[other].pid != process.pid and others[other].pid in writers]
    chosen = chosen or [other for other in busy if others[other].pid == process.pid]
    # A thread beside it that works only at times, as PyTorch's backward pass does, is waited for too.
    beside_s = sum(one.running_s for other, one in others.items() if one.pid == process.pid and other not in busy)
    for cause in [cause for cause in waits if chosen and cause.reason == "thread"]:
        waited = waits[cause]
        waits[cause] = Waited(min(beside_s, waited.wait_s) if cause.on_lock else 0.0)
        part = Waited((waited.wait_s - waits[cause].wait_s) / len(chosen), waited.ended)
        for other in chosen:
            activity.add_wait(tid, cause._replace(waker_pid=others[other].pid, waker_tid=other), *part)
