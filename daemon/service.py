"""The daemon's loop. One thread polls the scheduler, steps the engine and serves the clients, so they share no lock."""

import resource
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stallwatch.daemon.node import Node
from stallwatch.daemon.sampling.budget import CpuBudget, own_cpu_s
from stallwatch.daemon.sampling.interval import AdaptiveInterval
from stallwatch.daemon.sampling.scheduler import Scheduler
from stallwatch.daemon.server import Connection, Server
from stallwatch.daemon.session import Session
from stallwatch.probes.probe import Context
from stallwatch.probes.registry import PROBES
from stallwatch.samples import Frame
from stallwatch.schema.status import Status
from stallwatch.schema.verdicts import Verdict

if TYPE_CHECKING:
    from stallwatch.daemon.metrics.endpoint import Endpoint

# A wide node has several perf events and kept-open files for each CPU.
OPEN_FILES = 16384


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(OPEN_FILES, hard)), hard))


class Service:
    def __init__(
        self, context: Context, *, listener: socket.socket | None = None, store: Path | None = None, prune: bool = False
    ) -> None:
        self.node = Node(context, store, prune=prune)
        self.sampling = True
        self._sessions: dict[Connection, Session] = {}
        self._server = Server(self._open_session, listener)
        self._scheduler = Scheduler(PROBES, context, self._server.wake)
        # An embedded one shares its process with a command, so its own cost cannot be told.
        self._budget = CpuBudget(context.config.budget, context.config.interval_s) if listener else None
        self._pace = AdaptiveInterval(context.config)
        self._stopping = False
        self._export: Callable[[Frame | None], None] = lambda _: None
        self.connect = self._server.connect

    def export(self, endpoint: "Endpoint") -> None:
        from stallwatch.daemon.metrics.exporter import Exporter

        self._export = Exporter(endpoint, self.node.engine, self._scheduler.slots, self._status).step
        endpoint.start(self._server.wake)

    def run(self, on_frame: Callable[[Sequence[Verdict]], None] | None = None) -> None:
        """Until `stop`. `on_frame` gets the verdicts that changed, one for each fault, after every tick."""
        try:
            while not self._stopping:
                if frame := self._scheduler.poll() if self.sampling else None:
                    self._take(frame, on_frame)
                with self.node.guard("serving the metrics"):
                    self._export(frame)
                with self.node.guard("setting the pace"):
                    self._set_pace()
                self._server.serve(self._scheduler.wait_s() if self.sampling else 1.0)
        finally:
            self._server.close()
            self.node.close()
            self._scheduler.close()
            self.node.context.close()

    def stop(self) -> None:
        """Any thread or signal handler may call it."""
        self._stopping = True
        self._server.wake()

    def _take(self, frame: Frame, on_frame: Callable[[Sequence[Verdict]], None] | None) -> None:
        """Hands a frame to each of its consumers. One that fails costs the others nothing."""
        changes: list[Verdict] = []
        news: list[Verdict] = []
        guard = self.node.guard
        with guard("judging a tick"):
            changes = news = self.node.step(frame)
            news = self.node.news_among(changes)
        with guard("setting the pace"):
            self._keep_to_budget(frame.clock)
            self._pace.review(self.node.engine, changes, sum(slot.dropped for slot in self._scheduler.slots))
        if on_frame:
            with guard("writing the journal and the health file"):
                on_frame(news)
        self._sessions = {link: session for link, session in self._sessions.items() if not link.closed}
        for session in self._sessions.values():
            with guard("serving a client"):
                session.on_frame(changes, news)

    def _keep_to_budget(self, clock: float) -> None:
        if (budget := self._budget) and budget.is_due(clock):
            context = self.node.context
            budget.review(time.monotonic(), own_cpu_s(context.helpers))
            context.fewer_stacks, self.node.shedding = budget.fewer_stacks, budget.shedding

    def _set_pace(self) -> None:
        if self._budget is None or self._server.connections:  # an embedded one is always watched
            self._pace.speed_up()
        tick_s = self.node.context.tick_s = max(self._pace.tick_s, self._budget.tick_s if self._budget else 0.0)
        self._scheduler.set_tick(tick_s)
        if store := self.node.store:
            store.flush_before(time.monotonic() + self._scheduler.wait_s(), self.node.engine.tracker.entries())

    def _open_session(self, connection: Connection) -> Session:
        session = self._sessions[connection] = Session(connection, self.node, self._status)
        return session

    def _status(self) -> Status:
        return self.node.status(self._scheduler.slots, len(self._server.connections))


@contextmanager
def embedded(context: Context, record: Path | None = None, *, prune: bool = False) -> Iterator[Service]:
    """A daemon in a thread, for a command that has none to ask."""
    raise_file_limit()
    service = Service(context, store=record, prune=prune)
    thread = threading.Thread(target=service.run, name="daemon", daemon=True)
    thread.start()
    try:
        yield service
    finally:
        service.stop()
        thread.join()
