"""Serves the requests of one client, including those that take several ticks and those that stream."""

import itertools
import os
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from contextlib import suppress
from typing import TypeAlias, TypeVar

from stallwatch import wire
from stallwatch.analyzers.answer.builder import AnswerBuilder, concerns
from stallwatch.analyzers.case import CannotTell, lacks
from stallwatch.analyzers.cluster.stragglers import find_job
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.analyzers.window import KEEP_S
from stallwatch.daemon.accounts import MAX_JOBS
from stallwatch.daemon.history import pins
from stallwatch.daemon.history.store import Store
from stallwatch.daemon.node import Node
from stallwatch.daemon.server import Connection
from stallwatch.daemon.stacks import job_stacks
from stallwatch.daemon.step_reports import StepReports
from stallwatch.errors import StallwatchError
from stallwatch.probes.hangs.exits import ExitState
from stallwatch.probes.processes.targets import Target, belongs_to, resolve_targets
from stallwatch.probes.symbols.cache import SymbolCache
from stallwatch.samples import Jobs, Profile, Spied
from stallwatch.schema.status import Status
from stallwatch.schema.verdicts import Pin, Verdict, iso_time, worst_first
from stallwatch.util.profiles import NO_WAITS, Folded, fold_jobs
from stallwatch.version import VERSION

MAX_TARGETS, MAX_TARGETS_OF_USER = 64, 256
MAX_JOBS_ASKED = 256
DRIVER_RELEASE_TIMEOUT_S = 10.0
GPU_TIMEOUT_S = 20.0
MAX_FLAME_S = 600.0
# On a busy node it takes a while to tell that a program is a Python, and samples lack its frames until then.
MAX_FRAMES_FOR_PYTHON = 5
# Reported steps miss the tick that is under way, and every tick if their probe is off.
MAX_FRAMES_FOR_STEPS = 2
# A crash may need a second tick to tell that the whole job was not cancelled.
MAX_FRAMES_FOR_CRASH = 2
# An answer with no duration sums its signals over this period.
SIGNAL_S = 5.0
# The loop blocks on the store for the first of these, and then polls once a tick until the second has passed.
STORE_BLOCK_S, STORE_TIMEOUT_S = 0.02, 10.0
# The loop blocks longer for a job's history, since a Slurm epilog may not have the time to wait for the next tick.
HISTORY_BLOCK_S = 0.2

T = TypeVar("T")

Task: TypeAlias = Generator[None, None, wire.Message | None]
"""A request that takes time. It yields to wait for the next frame, and returns its reply."""


def _wait_for(future: futures.Future[T], block_s: float, timeout_message: str) -> Generator[None, None, None]:
    """Waits for a future: blocks the loop for `block_s`, and then polls once a tick."""
    deadline = time.monotonic() + STORE_TIMEOUT_S
    futures.wait([future], block_s)
    while not future.done():
        if time.monotonic() > deadline:
            raise StallwatchError(f"{timeout_message} in {STORE_TIMEOUT_S:.0f} s")
        yield


class Session:
    """Handles one connection's requests, one at a time, and tracks the jobs that its client has named."""

    def __init__(self, connection: Connection, node: Node, status: Callable[[], Status]) -> None:
        self._connection, self._node, self._status = connection, node, status
        self.greeted = False
        self._targets: list[Target] = []
        self._task: Task | None = None
        self._stream: wire.Watch | wire.Follow | None = None
        self._period: AnswerBuilder | None = None
        self._reports = StepReports(node.context)
        self._asked_in_frame = node.frames

    @property
    def awaits_ticks(self) -> bool:
        """Whether the client has just asked, or takes figures from each tick. A watcher of verdicts does not."""
        has_just_asked = self._asked_in_frame == self._node.frames
        return has_just_asked or bool(self._task or self._period) or isinstance(self._stream, wire.Follow)

    def handle(self, request: wire.Request) -> None:
        self._asked_in_frame = self._node.frames
        if self.greeted:
            if self._task or self._stream:
                self._connection.refuse("this connection is busy with an earlier request")
            else:
                self._task = self._serve(request)
                self._advance()
        elif not isinstance(request, wire.Hello) or request.protocol < 1:
            self._connection.refuse(f"the first message must be a hello, with protocol {wire.PROTOCOL}")
        else:
            self.greeted = True
            self._connection.send(wire.Hello(min(request.protocol, wire.PROTOCOL), VERSION))

    def on_frame(self, changes: Sequence[Verdict], news: Sequence[Verdict]) -> None:
        """Takes a tick's changes. The `news` have each fault once, for a client that watches the whole node."""
        with self._connection.guarded():
            if self._period:
                self._period.add(self._node.engine)
            if self._task:
                self._advance()
            elif isinstance(stream := self._stream, wire.Watch):
                self._send_changes(changes if stream.jobs else news, stream.jobs)
            elif stream and not self._connection.unread_bytes:  # a slow reader skips answers
                self._connection.send_in_turn(lambda: wire.Answered(self._node.answer(stream.jobs, 0)))

    def end(self) -> None:
        self._node.untrack(self._targets)
        self._reports.close()

    def _advance(self) -> None:
        try:
            next(self._task or iter(()))
        except StopIteration as done:
            self._task = None
            if done.value:
                self._connection.send(done.value)
        except StallwatchError as error:
            self._task = None
            self._connection.send(wire.Refused(str(error)))

    def _serve(self, request: wire.Request) -> Task:
        node = self._node
        if len(getattr(request, "jobs", ())) > MAX_JOBS_ASKED:
            raise StallwatchError(f"a request may ask about at most {MAX_JOBS_ASKED} jobs")
        match request:
            case wire.Track():
                return self._track(request)
            case wire.ReportSteps():
                return (yield from self._report_steps(request))
            case wire.Begin():
                self._period = AnswerBuilder(request.jobs, whole=True).add(node.engine)
                return None
            case wire.End() if self._period:
                yield from self._await_crashes()
                period, self._period = self._period, None
                return wire.Answered(node.answer_of(period.end(), KEEP_S))
            case wire.AddSilence():
                self._require_root("silence")
                silence = node.silences.add(request)
                yield  # verdicts are marked on a tick, and the caller's next check must show it
                return wire.Silences((silence,))
            case wire.RemoveSilence():
                self._require_root("remove a silence")
                node.silences.remove(request.id)
                yield
                return wire.Silences(node.silences.active())
            case wire.Pause():
                return (yield from self._pause(request))
            case wire.AddPin() | wire.RemovePin() | wire.ListPins():
                return wire.Pins((yield from self._pins(request)))
            case wire.GetAccount():
                return (yield from self._account(request.job))
            case wire.ListSilences():
                return wire.Silences(node.silences.active())
        while not node.frames:
            yield
        match request:
            case wire.Check():
                return (yield from self._check(request))
            case wire.Flame():
                return (yield from self._flame(request))
            case wire.GetStacks():
                return (yield from self._stacks(request))
            case wire.Flush():
                return wire.Flushed(str(self._store().path), (yield from self._flush_store()))
            case wire.GetStatus():
                return wire.StatusReport(self._status())
            case wire.Watch():
                self._stream = request
                shown = (one for one in node.engine.open_verdicts() if request.jobs or not node.news.is_held(one))
                self._send_changes(worst_first(shown), request.jobs)
                return None
            case wire.Follow():
                self._stream = request
                return wire.Answered(node.answer(request.jobs, 0))
        raise StallwatchError(f"{type(request).__name__.lower()} is out of place here")

    def _send_changes(self, verdicts: Sequence[Verdict], jobs: tuple[str, ...]) -> None:
        for verdict in verdicts:
            if concerns(verdict, jobs):
                self._connection.send(wire.Changed(verdict))

    def _is_root(self) -> bool:
        """Returns whether the client is root, or the daemon's own user, who could stop the daemon anyway."""
        return self._connection.uid in (0, os.geteuid())

    def _require_root(self, action: str) -> None:
        if not self._is_root():
            raise StallwatchError(f"only root may {action}")

    def _track(self, request: wire.Track) -> wire.Tracking:
        more = len(request.pids) + len(request.cgroups)
        if len(self._targets) + more > MAX_TARGETS:
            raise StallwatchError(f"one client may name at most {MAX_TARGETS} jobs")
        named = sum(len(one._targets) for one in self._connection.of_same_user() if isinstance(one, Session))
        if named + more > MAX_TARGETS_OF_USER:
            raise StallwatchError(f"one user may name at most {MAX_TARGETS_OF_USER} jobs")
        host = self._node.context.host
        targets = resolve_targets(host, request.pids, request.cgroups)
        for target in targets:
            if not self._is_root() and not belongs_to(host, target, self._connection.uid):
                raise StallwatchError(f"{target.id} is not yours; only root may name another user's job")
        self._targets += targets
        self._node.track(targets)
        return wire.Tracking(tuple(target.id for target in targets))

    def _report_steps(self, request: wire.ReportSteps) -> Task:
        inbox = self._reports.add(request, self._targets)
        for _ in range(MAX_FRAMES_FOR_STEPS if request.wait else 0):
            yield
            if inbox.taken == inbox.reports:
                break
        return wire.Reported()

    def _await_crashes(self) -> Generator[None, None, None]:
        """Waits until the ticks have seen a rank that has just failed. The last word on a job must not miss it."""
        for _ in range(MAX_FRAMES_FOR_CRASH):
            if not self._node.context.shared(ExitState).has_news():
                break
            yield

    def _await_python(self) -> Generator[None, None, None]:
        for _ in range(MAX_FRAMES_FOR_PYTHON):
            if not (symbols := self._node.context.shared_if_made(SymbolCache)) or symbols.settled:
                break
            yield

    def _stacks(self, request: wire.GetStacks) -> Task:
        node = self._node
        is_new = node.context.shared_if_made(SymbolCache) is None
        node.context.shared(SymbolCache)
        for _ in range(max(2 * is_new, node.frames_to_settle(request.jobs))):
            yield
        yield from self._await_python()
        jobs = [job for job in current_jobs(node.engine.window) if job.ranks and job.id in (request.jobs or [job.id])]
        if request.name:
            found = find_job(node.answer(request.jobs, 0), request.name)
            jobs = [job for job in jobs if found and job.id == found.id]
        real = [job for job in jobs if job.origin != "busiest"]
        readings = node.stacks.start(real or jobs)
        with suppress(StallwatchError):
            for _, reading in readings:
                yield from _wait_for(reading, HISTORY_BLOCK_S, "")
        return wire.RankStacks(tuple(job_stacks(*one, node.engine.window) for one in readings))

    def _store(self) -> Store:
        if not self._node.store:
            raise StallwatchError("this daemon keeps no history")
        return self._node.store

    def _in_store(self, request: Callable[[sqlite3.Connection], T]) -> Generator[None, None, T]:
        store = self._store()
        store.flush(self._node.engine.tracker.entries())
        future = store.ask(request)
        yield from _wait_for(future, STORE_BLOCK_S, f"the disk of {store.path} has not answered")
        return future.result()

    def _flush_store(self) -> Generator[None, None, str | None]:
        """Writes all samples to the store. Returns the reason if that fails."""
        store = self._store()
        try:
            yield from self._in_store(lambda _: None)
        except StallwatchError as failure:
            return store.error or str(failure)
        return store.error

    def _account(self, job: str) -> Task:
        node = self._node
        yield from self._await_crashes()
        if reading := node.accounts.load_history(node.engine):
            yield from _wait_for(reading, HISTORY_BLOCK_S, "the history from before the restart has not been read")
        if answer := node.accounts.answer(node.engine, job):
            return wire.Answered(answer)
        raise StallwatchError(f"{job} has not been watched on this node, or is not among its last {MAX_JOBS} jobs")

    def _pins(self, request: wire.AddPin | wire.RemovePin | wire.ListPins) -> Generator[None, None, tuple[Pin, ...]]:
        if isinstance(request, wire.ListPins):
            return (yield from self._in_store(pins.list_pins))
        self._require_root("pin or unpin")
        if isinstance(request, wire.RemovePin):
            return (yield from self._in_store(lambda database: pins.remove_pin(database, request.id)))
        store, budget = self._store(), self._node.context.config.store
        if error := (yield from self._flush_store()):  # the pin would lack the minutes that are only in memory
            raise StallwatchError(f"cannot pin while {store.path} cannot be written: {error}")
        return (yield from self._in_store(lambda database: pins.add_pin(database, request, budget)))

    def _pause(self, request: wire.Pause) -> Task:
        self._require_root("pause a probe")
        if request.probe != "gpu":
            raise StallwatchError("only the gpu probe can be paused")
        gpu, now = self._node.gpu, time.monotonic()
        self._node.pause_gpus(request.duration_s)
        if not request.duration_s:
            return wire.Paused(request.probe, None)
        until = iso_time(time.time() + request.duration_s)
        if child := gpu.child:
            child.kill()  # at once, however seldom the probe is read
        for frames in itertools.count():
            if frames > 1 and (child is None or child.poll() is not None) and gpu.child in (child, None):
                break
            if frames > 1 and time.monotonic() > now + DRIVER_RELEASE_TIMEOUT_S:
                raise StallwatchError("paused, but our process is stuck in the driver and still holds it; reboot")
            child = gpu.child or child
            yield
        return wire.Paused(request.probe, until)

    def _deadline(self, duration_s: float) -> float:
        return time.monotonic() + duration_s - self._node.context.config.interval_s / 2

    def _check(self, request: wire.Check) -> Task:
        node, deadline = self._node, self._deadline(request.duration_s)
        settled = node.frames + node.frames_to_settle(request.jobs)
        builder = AnswerBuilder(request.jobs).add(node.engine)
        while node.frames < settled or time.monotonic() < deadline + (GPU_TIMEOUT_S if node.awaits_gpus() else 0):
            yield
            builder.add(node.engine)
        signal_s = request.duration_s or SIGNAL_S
        self._connection.send_in_turn(lambda: wire.Answered(node.answer_of(builder, signal_s)))
        return None

    def _flame(self, request: wire.Flame) -> Task:
        window = self._node.engine.window
        if request.duration_s > MAX_FLAME_S:
            raise StallwatchError(f"a flame graph samples for at most {MAX_FLAME_S:.0f} s")
        jobs, why = window.latest(Jobs), lacks(window, Profile) if window.missing(Profile) else None
        if request.off_cpu and (jobs is None or jobs.waiting is None):
            raise StallwatchError(f"no off-CPU profile: {NO_WAITS}")
        failure = why if isinstance(why, CannotTell) and not request.off_cpu else None
        folded = {} if failure and not window.latest(Spied) else (yield from self._fold(request))
        if failure and not folded:
            advice = f"; {failure.enable}" if failure.enable else ""
            raise StallwatchError(f"no kernel profile: {failure.reason}{advice}")
        return wire.Stacks(folded)

    def _fold(self, request: wire.Flame) -> Generator[None, None, Folded]:
        node, window, kinds = self._node, self._node.engine.window, (Jobs, Profile, Spied)
        for _ in range(node.frames_to_settle(request.jobs) - window.confirm_intervals):
            yield  # until there is a profile, and the jobs' processes are known
        if not request.duration_s:
            kept = [sample for kind in kinds for sample in window.series(kind)]
            return fold_jobs(kept, request.jobs, off_cpu=request.off_cpu)
        yield from self._await_python()
        node.rate.burst(request.duration_s)
        deadline, last = self._deadline(request.duration_s), [window.latest(kind) for kind in kinds]
        folded: Counter[str] = Counter()
        while True:
            yield
            before, last = last, [window.latest(kind) for kind in kinds]
            fresh = [sample for sample, old in zip(last, before, strict=True) if sample and sample is not old]
            folded.update(fold_jobs(fresh, request.jobs, off_cpu=request.off_cpu))
            if time.monotonic() >= deadline:
                return dict(folded)
