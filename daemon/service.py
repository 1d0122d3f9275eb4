"""Runs the daemon's loop. One thread polls the scheduler, steps the engine and serves clients, so they need no lock."""

import resource
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stallwatch.daemon.node import Node
from stallwatch.daemon.sampling.scheduler import Scheduler
from stallwatch.daemon.server import Server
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
    """Joins the scheduler, the node and the socket server. With no `listener`, it is embedded in a command."""

    def __init__(
        self, context: Context, *, listener: socket.socket | None = None, store: Path | None = None, prune: bool = False
    ) -> None:
        self.node = Node(context, store, prune=prune, embedded=listener is None)
        self.sampling = True
        self._server = Server(lambda connection: Session(connection, self.node, self._status), listener)
        self._scheduler = Scheduler(PROBES, context, self._server.wake)
        self._stopping = False
        self._export: Callable[[Frame | None], None] = lambda _: None
        self.connect = self._server.connect

    def export(self, endpoint: "Endpoint") -> None:
        from stallwatch.daemon.metrics.exporter import Exporter

        self._export = Exporter(endpoint, self.node.engine, self._scheduler.runners, self._status).step
        endpoint.start(self._server.wake)

    def run(self, on_frame: Callable[[Sequence[Verdict]], None] | None = None) -> None:
        """Runs until `stop`. After every tick, `on_frame` gets the verdicts that changed, one for each fault."""
        try:
            while not self._stopping:
                if frame := self._scheduler.poll() if self.sampling else None:
                    self._dispatch(frame, on_frame)
                with self.node.guard("serving the metrics"):
                    self._export(frame)
                with self.node.guard("setting the pace"):
                    self._set_tick(has_ticked=frame is not None)
                self._server.serve(self._wait_s() if self.sampling else 1.0)
        finally:
            self._server.close()
            self.node.close()
            self._scheduler.close()
            self.node.context.close()

    def stop(self) -> None:
        """Makes `run` return. Any thread or signal handler may call it."""
        self._stopping = True
        self._server.wake()

    def _dispatch(self, frame: Frame, on_frame: Callable[[Sequence[Verdict]], None] | None) -> None:
        """Hands a frame to each of its consumers. The failure of one does not stop the others."""
        changes: list[Verdict] = []
        news: list[Verdict] = []
        guard = self.node.guard
        with guard("judging a tick"):
            changes = news = self.node.step(frame)
            news = self.node.news_among(changes)
        with guard("setting the pace"):
            dropped = sum(runner.dropped for runner in self._scheduler.runners)
            self.node.rate.after_tick(frame.clock, self.node.engine, changes, dropped)
        if on_frame:
            with guard("writing the journal and the health file"):
                on_frame(news)
        for connection in list(self._server.connections):  # serving one may close it
            with guard("serving a client"):
                connection.handler.on_frame(changes, news)

    def _wait_s(self) -> float:
        """Returns the time until the next tick or quick check. A tick that is as good as due makes the check itself."""
        until_tick_s, until_check_s = self._scheduler.wait_s(), self.node.rate.next_quick_check - time.monotonic()
        margin_s = self.node.context.config.interval_s / 2
        return until_check_s if 0 < until_check_s < until_tick_s - margin_s else until_tick_s

    def _set_tick(self, *, has_ticked: bool) -> None:
        rate, connections = self.node.rate, self._server.connections
        rate.check_quickly(has_clients=bool(connections), has_ticked=has_ticked)
        is_awaited = any(one.handler.awaits_ticks for one in connections)
        self._scheduler.set_tick(rate.choose_tick_s(has_clients=bool(connections), is_awaited=is_awaited))
        if store := self.node.store:
            store.flush_before(time.monotonic() + self._scheduler.wait_s(), self.node.engine.tracker.entries())

    def _status(self) -> Status:
        return self.node.status(self._scheduler.runners, len(self._server.connections))


@contextmanager
def embedded(context: Context, record: Path | None = None, *, prune: bool = False) -> Iterator[Service]:
    """Runs a daemon in a thread, for a command that has none to ask."""
    raise_file_limit()
    service = Service(context, store=record, prune=prune)
    thread = threading.Thread(target=service.run, name="daemon", daemon=True)
    thread.start()
    try:
        yield service
    finally:
        service.stop()
        thread.join()
