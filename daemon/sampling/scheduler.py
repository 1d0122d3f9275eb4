"""Runs the probes that are due on each tick, and holds each to its deadline.

One worker thread runs them in turn, which costs less than a thread each. When a probe overruns, the worker is left
to it and a new one takes over the rest. So a read that never returns costs one probe and one thread.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable
from queue import SimpleQueue

from stallwatch.daemon.sampling.probe_runner import ProbeRunner
from stallwatch.probes.probe import Context, Probe
from stallwatch.probes.system.identity import boot_id
from stallwatch.samples import AnySample, Frame

# Loading BPF and the kernel's symbols takes long on a busy node.
OPEN_DEADLINE_S = 20.0


class Scheduler:
    """Starts a round of the probes on each tick, and collects their samples into a `Frame`."""

    def __init__(self, kinds: Iterable[type[Probe]], context: Context, wake: Callable[[], None]) -> None:
        """`wake` is called, from another thread, when `poll` has something to do."""
        self.runners = [ProbeRunner(kind, context) for kind in kinds]
        self._interval_s = self._tick_s = self._longest_s = context.config.interval_s
        self._boot_id = boot_id(context.host)
        self._wake = wake
        self._lock = threading.Lock()
        self._todo: SimpleQueue[ProbeRunner | None] = SimpleQueue()
        self._worker: threading.Thread | None = None
        self._current: tuple[ProbeRunner, float] | None = None
        self._samples: list[AnySample] = []
        self._pending: int | None = None
        self._opening = True
        self._started_at = -math.inf
        """When the last round was due, or when it began if that was much later."""
        self._long_tick_s: float | None = None

    @property
    def _next_tick(self) -> float:
        return self._started_at + self._tick_s

    def set_tick(self, tick_s: float) -> None:
        """Sets the length of a tick, starting with the one that is under way."""
        self._tick_s, self._longest_s = tick_s, max(tick_s, self._longest_s)

    def wait_s(self) -> float:
        """Returns how long `poll` can be put off, unless `wake` is called."""
        if self._pending is not None:
            return min(runner.deadline_s for runner in self.runners) / 2
        return max(0.0, self._next_tick - time.monotonic())

    def poll(self) -> Frame | None:
        """Returns a tick's frame once each of its probes has answered or overrun, and else None. Never blocks."""
        now = time.monotonic()
        with self._lock:
            if self._pending is None and now >= self._next_tick:
                self._start_round(now)
            if self._current:
                runner, began = self._current
                deadline_s = OPEN_DEADLINE_S if self._opening else runner.deadline_s
                if now - began > deadline_s and self._pending:
                    self._samples.append(runner.overran(now, deadline_s))
                    self._current, self._pending = None, self._pending - 1
                    self._start_worker()
            if self._pending != 0:
                return None
            self._pending = None
            if self._opening:  # all are open before any is read, so that no interval includes our own start-up
                self._opening, self._started_at = False, -math.inf
                return None
            samples, self._samples = tuple(self._samples), []
        wall, clock = round(time.time(), 3), round(now, 6)
        return Frame(time=wall, clock=clock, samples=samples, boot_id=self._boot_id, tick_s=self._long_tick_s)

    def close(self) -> None:
        with self._lock:
            worker, self._worker = self._worker, None
        self._todo.put(None)
        if worker:
            worker.join(1.0)
        for runner in self.runners:
            if not runner.running:
                runner.close()

    def _start_round(self, now: float) -> None:
        on_time = now - self._next_tick < self._interval_s / 4
        before, self._started_at = self._started_at, self._next_tick if on_time else now
        planned_s, self._longest_s = self._longest_s, self._interval_s
        self._long_tick_s = round(min(planned_s, now - before), 2) if planned_s > self._interval_s else None
        due = [runner for runner in self.runners if not runner.running and runner.due <= now + self._interval_s * 0.9]
        self._pending = len(due)
        for runner in due:
            self._todo.put(runner)
        if self._worker is None:
            self._start_worker()

    def _start_worker(self) -> None:
        self._worker = threading.Thread(target=self._work, name="probes", daemon=True)
        self._worker.start()

    def _work(self) -> None:
        this_thread = threading.current_thread()
        while runner := self._todo.get():
            now = time.monotonic()
            with self._lock:
                if self._worker is not this_thread:
                    return
                runner.running, self._current, opening = True, (runner, now), self._opening
            sample = runner.run(now, read=not opening)
            with self._lock:
                runner.running = False
                if sample:
                    self._samples.append(sample)
                if self._worker is not this_thread or not self._pending:
                    return
                self._current, self._pending = None, self._pending - 1
                if not self._pending:
                    self._wake()
